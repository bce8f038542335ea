"""Exporting and calling SavedModels."""
