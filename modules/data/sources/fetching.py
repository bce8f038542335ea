"""Decides what kind of source a path is, and brings it to this machine."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from maskline.modules.cache import require_checksum
from maskline.modules.config.data import Source
from maskline.modules.data.sources.archives import is_archive, unpack
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.data.sources.tree import TEXT_EXTENSIONS, extension, is_image, is_litter
from maskline.modules.digests import file_digest
from maskline.modules.errors import InputError, one_line
from maskline.modules.events import Listener
from maskline.modules.files import require_reachable
from maskline.modules.mounts import is_remote, mounted, why_unmounted

TFDS_PREFIX = "tfds:"
# Each name's archives, with their SHA-256.
CATALOG: dict[str, dict[str, str | None]] = {
    "oxford-pets": {
        "https://thor.robots.ox.ac.uk/~vgg/data/pets/images.tar.gz": (
            "67195c5e1c01f1ab5f9b6a5d22b8c27a580d896ece458917e61d459337fa318d"
        ),
        "https://thor.robots.ox.ac.uk/~vgg/data/pets/annotations.tar.gz": (
            "52425fb6de5c424942b7626b428656fcbd798db970a937df61750c0f1d358e91"
        ),
    },
}


def _is_url(path: str) -> bool:
    return bool(re.match(r"https?://", path, re.IGNORECASE))


def _is_local(path: str) -> bool:
    """A folder that happens to have a catalog's name wins."""
    elsewhere = _is_url(path) or is_remote(path) or path.startswith(TFDS_PREFIX) or path in CATALOG
    return os.path.exists(path) or not elsewhere


def source_name(source: Source) -> str:
    path = urlsplit(source.path).path if _is_url(source.path) else absolute(source).path.rstrip("/")
    return source.name or os.path.basename(path)


def absolute(source: Source) -> Source:
    """The same source, for a process that runs in another folder."""
    if not _is_local(source.path):
        return source
    paths = {"path": os.path.abspath(os.path.expanduser(mounted(source.path)))}
    for key, given in (("images", source.images), ("masks", source.masks)):
        # A folder may be named from the current one; inside the source it is looked for first.
        if given and os.path.exists(given) and not os.path.exists(os.path.join(paths["path"], given)):
            paths[key] = os.path.abspath(given)
    return source.model_copy(update=paths)


def fetch(source: Source, listener: Listener) -> Path:
    """A folder, or a file that lists pairs."""
    if _is_local(source.path):
        return _from_disk(source, listener)
    if is_remote(source.path):
        return _from_disk(source.model_copy(update={"path": str(_from_bucket(source.path, listener))}), listener)
    if source.path.startswith(TFDS_PREFIX):
        from maskline.modules.data.sources.tfds import export_tfds

        return export_tfds(source.path.removeprefix(TFDS_PREFIX), source.images, source.masks, listener)
    from maskline.modules.data.sources.downloads import download  # only now: urllib is slow to import

    urls = CATALOG.get(source.path) or {source.path: source.sha256}
    return unpack([download(url, checksum, listener) for url, checksum in urls.items()], listener)


def _from_bucket(address: str, listener: Listener) -> Path:
    place = Mirror(address, listener)
    if not (kind := place.kind()):
        raise InputError(f"{place} does not exist, or is empty.\nCheck the bucket's name and the path.")
    if kind == "file" and extension(address) not in TEXT_EXTENSIONS:
        return place.pull_file()
    # A file that lists pairs needs the folder that it lies in.
    (place.parent if kind == "file" else place).pull(lambda path: not is_litter(path.name))
    return place.local


def _from_disk(source: Source, listener: Listener) -> Path:
    if fault := why_unmounted(source.path):
        raise InputError(fault)
    path = Path(mounted(source.path)).expanduser()
    require_reachable(path)
    if not path.exists():
        raise InputError(
            f"{one_line(source.path)} does not exist.\nGive --data a folder of images and masks, an archive, "
            f"an http(s) URL, a bucket's address, {', '.join(CATALOG)} or {TFDS_PREFIX}NAME."
        )
    if source.sha256:
        if path.is_dir():
            raise InputError(f"{path} is a folder, which has no checksum.\nRemove its sha256 setting.")
        require_checksum(str(path), file_digest(path), source.sha256)
    if path.is_file():
        if is_image(path.name):
            raise InputError(f"{path} is one image.\nGive --data the folder that holds the images and masks.")
        return unpack([path], listener) if is_archive(path) else path
    # A folder of nothing but archives, such as images.tar.gz and annotations.tar.gz.
    with os.scandir(path) as listing:
        inside = sorted(entry.path for entry in listing if not is_litter(entry.name))
    if inside and all(is_archive(Path(file)) for file in inside):
        return unpack([Path(file) for file in inside], listener)
    return path
