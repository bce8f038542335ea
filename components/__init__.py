"""The pipeline's steps: wiring and artifacts."""
