"""Counting, scoring and the gate's rules."""
