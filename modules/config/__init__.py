"""Typed, frozen settings, and how they are read."""
