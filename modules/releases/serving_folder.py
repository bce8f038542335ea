"""The serving folder: numbered versions, of which the highest is live.

A bucket has no lock and no atomic rename of a folder. There, a staged model claims the next version by creating a file
that only one writer can create. Its owner, or whoever comes next, then copies it into place, `saved_model.pb` last.
"""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError
from maskline.modules.exports.card import read_card
from maskline.modules.exports.export_file import GRAPH_FILE, RELEASE_FILE, WEIGHTS_FILE
from maskline.modules.files import write_atomically
from maskline.modules.mounts import bucket_driver
from maskline.modules.releases.training_record import Change

CLAIMS = ".claims"  # in a serving folder that machines share
SEEN_FILE = "assets.extra/seen.txt"  # the digest of each picture that the model learned from
LAST_RELEASE_FILE = "last-release.json"  # beside the serving folder, so that it outlives a version's own

_STAGED = ".staged"
_ABANDONED = 60  # seconds


class Withdrawal(Stored):
    fingerprint: str
    version: int
    run_id: str | None
    reason: str | None
    weights: str | None = None  # their checksum
    change: Change | None = None  # None in what the first release stored

    @property
    def explanation(self) -> str:
        why = f" ({self.reason})" if self.reason else ""
        return (
            f"This model was version {self.version}, and a rollback withdrew it{why}. "
            f"It stays out until `maskline promote {self.run_id or self.version} --reason TEXT`."
        )


class Release(Stored):
    """The live one's holds all that the next release must know, so older versions may be removed."""

    fingerprint: str
    action: Literal["push", "rollback", "promote"] = "push"
    version: int = 0
    time: str = ""
    run_id: str | None = None  # of the run that trained the model
    baseline: int | None = None  # the version that it replaced
    restores: int | None = None  # the version that it is a copy of
    reason: str | None = None  # a person's: for a rollback, a promotion or a new start
    overruled: list[str] = []  # the gate's reasons against a promoted model
    reference: int | None = None  # the version that later models' mIoU is held to as well
    references: list[int] | None = None  # those that are better at some measure; None in the first release's
    withdrawn: list[Withdrawal] = []
    metrics: dict[str, Any] | None = None
    checksums: dict[str, str] = {}  # of the files that decide a mask

    def withdrawal_of(self, fingerprint: str, weights: str | None = None) -> Withdrawal | None:
        """Finds a model's withdrawal. The weights that this release serves have none, even if a withdrawn model shared
        them."""
        weights = weights if weights != self.checksums.get(WEIGHTS_FILE) else None
        found = (
            withdrawal
            for withdrawal in self.withdrawn
            if withdrawal.fingerprint == fingerprint or (weights and withdrawal.weights == weights)
        )
        return next(found, None)

    def brief(self) -> dict[str, Any]:
        """Gives its fields without the lists of pairs, which may be long."""
        return self.model_dump(exclude={"withdrawn": {"__all__": {"change"}}})


def versions(serving: Path) -> list[int]:
    names = os.listdir(serving) if serving.is_dir() else []
    numbers = [name for name in names if name.isascii() and name.isdigit() and (serving / name).is_dir()]
    arriving = [
        name for name in numbers if (serving / CLAIMS / name).exists() and not (serving / name / GRAPH_FILE).exists()
    ]
    return sorted(int(name) for name in numbers if name not in arriving)


def live_version(serving: Path) -> int | None:
    return max(versions(serving), default=None)


def file_states(folder: Path) -> list[tuple[Path, int, int, int]]:
    """Lists each file's size and times, which tell cheaply that its content may have changed."""
    with suppress(OSError):  # it is being written or removed
        found = ((path, path.stat()) for path in folder.rglob("*") if path.is_file())
        return sorted((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in found)
    return []


def read_release(model: Path, version: int) -> Release:
    """Reads a version's record. A model that someone copied in by hand has none, or that of another version."""
    path = model / RELEASE_FILE
    try:
        release = Release.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged.\nRestore it, or delete it to forget which models were withdrawn."
        ) from error
    return (release or Release(fingerprint=read_card(model).fingerprint)).model_copy(update={"version": version})


def last_release(serving: Path) -> Release | None:
    with suppress(OSError, ValidationError):  # it is only a second copy
        return Release.model_validate_json((serving.parent / LAST_RELEASE_FILE).read_bytes())
    return None


def note_last_release(serving: Path, release: Release) -> None:
    with suppress(OSError):
        write_atomically(serving.parent / LAST_RELEASE_FILE, release.model_dump_json())


def live_release(serving: Path) -> Release | None:
    """Reads the live version's record. What a deleted later version withdrew stays withdrawn, even this very model."""
    if not (version := live_version(serving)):
        return None
    last = last_release(serving)
    try:
        live = read_release(serving / str(version), version)
    except InputError:
        if last and last.version == version:
            return last
        raise
    if last and last.version > version:
        withdrawn = {withdrawal.fingerprint: withdrawal for withdrawal in (*live.withdrawn, *last.withdrawn)}
        return live.model_copy(update={"withdrawn": list(withdrawn.values())})
    return live


def releases_in(serving: Path) -> list[Release]:
    """Lists the releases, oldest first. It skips unreadable ones, which must not block a rollback to another."""
    found = []
    for version in versions(serving):
        try:
            found.append(read_release(serving / str(version), version))
        except (InputError, FileNotFoundError):
            continue
    return found


def read_seen(model: Path) -> frozenset[str]:
    path = model / SEEN_FILE
    return frozenset(path.read_text().split() if path.exists() else ())


def rollback_targets(releases: list[Release], live: Release) -> list[Release]:
    """Gives the versions that are neither the live model nor a withdrawn one, newest first."""
    others = [release for release in reversed(releases) if release.fingerprint != live.fingerprint]
    return [release for release in others if not live.withdrawal_of(release.fingerprint)]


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
    """Claims a version's number. Gives False if another model was quicker."""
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
