"""The history of runs and releases, in ML Metadata."""
