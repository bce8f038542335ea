"""Brings the model that Vertex AI gives a container to this machine."""

from pathlib import Path

from maskline.modules.cache import cached_folder
from maskline.modules.errors import InputError


def fetched(address: str) -> Path:
    if not address.startswith("gs://"):
        return Path(address.removeprefix("file://"))
    from google.cloud import storage

    bucket, _, prefix = address.removeprefix("gs://").rstrip("/").partition("/")
    prefix += "/" * bool(prefix)
    files = {blob.name.removeprefix(prefix): blob for blob in storage.Client().list_blobs(bucket, prefix=prefix)}
    files = {name: blob for name, blob in files.items() if not {"", ".."} & set(name.split("/"))}
    if not files:
        raise InputError(f"{address} holds no files.\nSet AIP_STORAGE_URI to the folder of one version.")

    def fill(folder: Path) -> None:
        for name, blob in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            blob.download_to_filename(folder / name)

    return cached_folder("models", repr((address, [(name, blob.generation) for name, blob in files.items()])), fill)
