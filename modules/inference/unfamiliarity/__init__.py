"""Tells when images are unlike those that a model was trained on. The model's own confidence can't."""
