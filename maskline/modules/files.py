"""Writes a file so that a reader, or a kill, never leaves half of it."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskline.modules.errors import InputError


def require_writable(folder: Path) -> None:
    """Before the work whose results go there. It makes nothing."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        finding = f"{nearest} is a file" if nearest.is_file() else error.strerror
        raise InputError(f"Nothing can be written in {folder}: {finding}.\nChoose another --out.") from error


@contextmanager
def whole_or_not_at_all(path: Path) -> Iterator[Path]:
    """Gives the path to write to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with whole_or_not_at_all(path) as partial:
        partial.write_text(text, "utf-8")
