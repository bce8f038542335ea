"""Vertex AI's jobs, model registry and endpoints, and Dataflow."""
