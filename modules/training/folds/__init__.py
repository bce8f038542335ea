"""Cross-validation: a model for each fold, which predicts the pairs that it never saw."""
