"""Where Maskline keeps what it can fetch or make again."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maskline.modules.errors import InputError

BUCKET_COPIES = "buckets"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maskline"
    return Path(os.environ.get("MASKLINE_CACHE") or default).absolute()


def cache_folder(kind: str, key: str) -> Path:
    """Gives a path for one thing of a kind. It is not created."""
    return cache_root() / kind / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]


def with_addresses(text: str) -> str:
    """Names files in buckets in place of their copies in the cache, which are not where a file is mended."""
    if f"/{BUCKET_COPIES}/" not in text:
        return text
    return re.sub(re.escape(f"{cache_root() / BUCKET_COPIES}/") + r"([^/]+)/(?:[0-9a-f]{8}@)?", r"\1://", text)


def address_of(path: Path) -> str:
    return with_addresses(str(path))


def plain_path(folder: Path) -> Path:
    """Gives a link to a folder whose path has special characters, since Beam and TensorFlow read paths as patterns."""
    if not re.search(r"[\[\]*?\\%#@]", str(folder)):
        return folder
    link = cache_folder("links", str(folder.absolute()))
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(folder.absolute())
    return link


def cached_folder(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Fills the folder once. It appears whole or not at all, whoever else is filling it."""
    folder = cache_folder(kind, key)
    if not folder.exists():
        with staged(folder) as staging:
            if not folder.exists():
                fill(staging)
                staging.rename(folder)
    return folder


def cached_data(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Fills a folder as `cached_folder` does, and fills it again if any file in it was edited or deleted since.

    Messages name these files, so people correct them there, and the copy would then pass for its source.
    """
    folder = cache_folder(kind, key)
    seal = folder.with_suffix(".seal")

    def is_intact() -> bool:
        return folder.exists() and seal.exists() and seal.read_text() == _state_of(folder)

    if not is_intact():
        with staged(folder) as staging:
            if not is_intact():
                fill(staging)
                seal.write_text(_state_of(staging))
                shutil.rmtree(folder, ignore_errors=True)
                staging.rename(folder)
    return folder


def _state_of(folder: Path) -> str:
    """Gives a digest of its files' names, sizes and times."""
    state = hashlib.sha256()
    for parent, folders, names in os.walk(folder):
        folders.sort()
        inside = os.path.relpath(parent, folder)
        for name in sorted(names):
            status = os.lstat(os.path.join(parent, name))
            state.update(ascii((inside, name, status.st_size, status.st_mtime_ns)).encode())
    return state.hexdigest()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty scratch folder beside this one, held by one process at a time."""
    from filelock import FileLock  # slow to import, and `predict` never needs it

    staging = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The cache {folder.parent} can't be written: {error.strerror}.\nSet MASKLINE_CACHE to another folder."
        ) from error
    with FileLock(folder.with_suffix(".lock")):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def cached_bytes(content: bytes, name: str) -> Path | None:
    """Gives a file with this content, or None if there is none to store."""
    if not content:
        return None

    def fill(folder: Path) -> None:
        (folder / name).write_bytes(content)

    return cached_data("embedded", hashlib.sha256(content).hexdigest() + name, fill) / name


def require_checksum(name: str, actual: str, expected: str | None) -> None:
    if expected and actual != expected.lower():
        raise InputError(
            f"{name} is not the file that was expected: it has the SHA-256 {actual}, not {expected}.\n"
            "It may be damaged, so get it again. If it was meant to change, update `sha256` in data.sources."
        )
