"""Buckets as folders. Vertex mounts every bucket under /gcs, and Kubeflow stages artifacts in the same way."""

import os

MOUNTS_VARIABLE = "MASKLINE_MOUNTS"
_FOLDERS = {"gs": "gcs", "s3": "s3", "minio": "minio"}


def _root() -> str:
    return os.environ.get(MOUNTS_VARIABLE, "").rstrip("/")


def is_bucket(path: str) -> bool:
    scheme, separator, _ = path.partition("://")
    return bool(separator) and scheme in _FOLDERS


def mounted(path: str) -> str:
    """Any other path stays as it is."""
    scheme, _, rest = path.partition("://")
    return f"{_root()}/{_FOLDERS[scheme]}/{rest.partition('?')[0]}" if is_bucket(path) else path


def as_uri(path: str) -> str:
    for scheme, folder in _FOLDERS.items():
        if path.startswith(prefix := f"{_root()}/{folder}/"):
            return f"{scheme}://{path.removeprefix(prefix)}"
    return path


def why_unmounted(path: str) -> str | None:
    if not is_bucket(path):
        return None
    scheme, _, rest = path.partition("://")
    folder = mounted(f"{scheme}://{rest.partition('/')[0]}")
    if os.path.isdir(folder):
        return None
    return (
        f"{path} is in a bucket that is not mounted at {folder}.\n"
        "Mount it there, as gcsfuse does, or set MASKLINE_MOUNTS to the folder that holds your gcs/ or s3/."
    )
