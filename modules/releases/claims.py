"""Publishing where there is no lock and no atomic rename of a folder, as in a bucket.

A model is staged whole, and then claims the next version by creating one file that only one writer can create. From
then on it is certain: its owner, or whoever comes next, puts it into place. On a shared disk that is one rename.
In a bucket it is copied, `saved_model.pb` last.
"""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maskline.modules.mounts import bucket_driver
from maskline.modules.releases.serving_folder import CLAIMS, GRAPH_FILE, live_version

_STAGED = ".staged"
_ABANDONED = 60  # seconds


def use_claims(serving: Path) -> None:
    (serving / CLAIMS).mkdir(parents=True, exist_ok=True)
    (serving / CLAIMS / "keep").touch()  # a bucket has no empty folders


def uses_claims(serving: Path) -> bool:
    return (serving / CLAIMS).is_dir()


@contextmanager
def staging(serving: Path) -> Iterator[Path]:
    finish_pending(serving)
    scratch = serving / _STAGED / secrets.token_hex(8)
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        pending = _pending(serving)
        if not (pending and pending[1].is_relative_to(scratch)):
            shutil.rmtree(scratch, ignore_errors=True)


def claim(serving: Path, staged: Path, version: int) -> bool:
    """False if another model was quicker."""
    ticket, path = staged.with_name(".claim"), serving / CLAIMS / str(version)
    ticket.write_text(staged.relative_to(serving).as_posix())
    with suppress(FileNotFoundError):
        if not path.stat().st_size and time.time() - path.stat().st_mtime > _ABANDONED:
            path.unlink()  # its writer died before it could say what it claimed
    try:
        try:
            os.link(ticket, path)  # so that it appears with its content
        except FileExistsError:
            raise
        except OSError:  # a bucket has no links
            with path.open("x") as file:
                file.write(ticket.read_text())
    except OSError:
        if not path.exists():
            raise
    finish_pending(serving)
    return path.read_text() == ticket.read_text()


def _pending(serving: Path) -> tuple[Path, Path] | None:
    version = str((live_version(serving) or 0) + 1)
    with suppress(FileNotFoundError):
        if place := (serving / CLAIMS / version).read_text():
            return serving / version, serving / place
    return None


def finish_pending(serving: Path) -> None:
    if not (pending := _pending(serving)):
        return
    folder, staged = pending
    # A staged model is cleared only once it is in place. So if it is in neither, someone has deleted the version.
    if not ((staged / GRAPH_FILE).exists() or (folder / GRAPH_FILE).exists()):
        (serving / CLAIMS / folder.name).unlink(missing_ok=True)
        return
    if not bucket_driver(serving):  # some drivers do rename a folder, but file by file and in any order
        with suppress(OSError):
            staged.rename(folder)
            return
    files = sorted(path for path in staged.rglob("*") if path.is_file() and path.name != GRAPH_FILE)
    try:
        for file in (*files, staged / GRAPH_FILE):
            copy = folder / file.relative_to(staged)
            copy.parent.mkdir(parents=True, exist_ok=True)
            partial = staged.with_name(f".{secrets.token_hex(8)}")  # where a kill leaves nothing in the version
            shutil.copyfile(file, partial)
            partial.replace(copy)
    except FileNotFoundError:
        if not (folder / GRAPH_FILE).exists():  # or its owner has finished, and has cleared its staging folder
            raise
