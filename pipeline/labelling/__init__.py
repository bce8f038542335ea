"""`suggest`, `audit` and `cross-validate`."""
