"""Brings a model, or the newest versions of a serving folder, from a bucket to this machine."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

from maskline.modules.cache import cached_folder
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.errors import InputError
from maskline.modules.exports.export_file import GRAPH_FILE
from maskline.modules.releases.serving_folder import LAST_RELEASE_FILE, live_version, versions


def serving_folder_at(place: Mirror) -> Mirror | None:
    """Finds the serving folder of a workdir, or the place itself if it is one. Otherwise it gives None."""
    names = place.names() if place.kind() == "directory" else set()
    return place / "serving" if "format.json" in names else place if versions_among(names) else None


def versions_among(names: set[str]) -> list[int]:
    """Lists the versions among these, newest first."""
    return sorted((int(name) for name in names if name.isascii() and name.isdigit()), reverse=True)


def fetch_model(address: str, version: int | None = None) -> Path:
    """Fetches the model at the address of a workdir, a serving folder, a model's folder or an exported file."""
    place = Mirror(address.removesuffix(f"/{GRAPH_FILE}"))
    if serving := serving_folder_at(place):
        if version is None:
            fetch_newest(serving, 1)
            if live := live_version(serving.local):
                return serving.local / str(live)
        elif GRAPH_FILE in (serving / str(version)).names():
            return (serving / str(version)).pull()
        known = ", ".join(map(str, reversed(versions_among(serving.names()))))
        finding = f"no version {version}" if version is not None else "no live model"
        fix = f"Choose from: {known}." if known else "`maskline run` trains one."
        raise InputError(f"{serving} has {finding}.\n{fix}")
    if place.kind() == "file":
        return place.pull_file()
    if GRAPH_FILE not in place.names():
        raise InputError(f"{place} holds no model.\nGive a workdir, its serving folder, or a model's folder or file.")
    return place.pull()


def fetch_newest(serving: Mirror, count: int) -> None:
    """Afterwards the copy holds only these versions. One that lacks its graph is still being published."""
    whole = (version for version in versions_among(serving.names()) if GRAPH_FILE in (serving / str(version)).names())
    chosen = set(map(str, itertools.islice(whole, count)))
    serving.pull(lambda path: path.parts[0] in chosen)
    for version in versions(serving.local):
        if str(version) not in chosen:
            shutil.rmtree(serving.local / str(version), ignore_errors=True)
    if serving.address.endswith("/serving") and not serving.address.endswith("://serving"):
        with suppress(InputError):  # it is only a second copy, and the rights may end at the serving folder
            serving.parent.pull(lambda path: path.name == LAST_RELEASE_FILE)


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
