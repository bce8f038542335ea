"""Pretrained encoders: a file for each family, and how their weights are found."""
