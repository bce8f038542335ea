"""Exporting, publishing and calling models."""
