"""Scores checkpoints, and tunes thresholds, on the validation split."""
