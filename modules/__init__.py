"""The logic of every step. Nothing here imports TFX."""
