"""The rules that decide whether a model may replace another."""
