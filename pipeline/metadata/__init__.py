"""The history of runs and releases."""
