"""Checks paths before they are used, writes files so that a reader never sees half of one, and digests them."""

import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from maskline.modules.errors import InputError, one_line, path_fault

_PACKAGE = Path(__file__).parents[1]


def require_reachable(path: Path) -> None:
    """Refuses a path that the system can't follow, such as a link to itself. The path need not exist."""
    try:
        os.stat(path)
    except OSError as error:
        if found := re.match(r"([a-z][a-z0-9]+):/(.*)", str(path)):  # or it would make a folder called `s3:`
            raise InputError(
                f"{one_line(found[1])}://{one_line(found[2])} is an address, but here Maskline needs a path on this "
                "machine.\nGive such a path. To use a bucket, mount it."
            ) from None
        if fault := path_fault(error):
            raise InputError(fault) from error


def require_writable(folder: Path, option: str = "--out") -> None:
    """Refuses a folder that can't be written, before the work whose results go there. It makes nothing."""
    require_reachable(folder)
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        finding, fix = error.strerror, f"Make {one_line(nearest)} writable for your user, or choose another {option}."
        if not nearest.is_dir():
            finding = f"{one_line(nearest)} is {'a file' if nearest.exists() else 'a link to nothing'}"
            fix = f"Choose another {option}."
        raise InputError(f"Nothing can be written in {one_line(folder)}: {finding}.\n{fix}") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives the path to write to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Removes what killed writers left there. Another process may be at work, so recent files stay."""
    for partial in folder.glob(f".{'[0-9a-f]' * 12}.partial"):
        with suppress(OSError):
            if partial.stat().st_mtime < time.time() - 3600:
                partial.unlink()


def copy_folder(folder: Path, copy: Path) -> None:
    """Copies only the files' content, since a mounted bucket may refuse to set their modes and times."""
    for file in (entry for entry in folder.rglob("*") if entry.is_file()):
        (target := copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def write_atomically(path: Path | str, content: str | bytes) -> None:
    with atomic_write(Path(path)) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def code_version() -> dict[str, str | None]:
    """Describes the code, for the lineage. The digest tells an edited checkout from the release of the same number."""
    files = [*_PACKAGE.glob("*.py"), *_PACKAGE.glob("*/**/*.py")]  # `**` alone would not enter a checkout's links
    source = {file.relative_to(_PACKAGE).as_posix(): file.read_text("utf-8") for file in files}
    return {"maskline": _installed("maskline"), "digest": digest(source)} | {
        name: _installed(name) for name in ("tfx", "tensorflow")
    }


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
