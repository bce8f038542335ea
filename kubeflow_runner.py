"""Compiles the pipeline for a cluster: `python kubeflow_runner.py ARGS` is `maskline kubeflow ARGS`."""

from local_runner import start

if __name__ == "__main__":
    start("kubeflow")
