"""Vertex AI's jobs, model registry and endpoints, Dataflow, and models in buckets."""
