"""Buckets, and Vertex AI's jobs, model registry and endpoints."""
