"""The graph on Kubeflow Pipelines and Vertex AI Pipelines."""
