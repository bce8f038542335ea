"""The serving folder: numbered versions, of which the highest is live, each with the record of its release."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from maskline.modules.config.gate import MOST_REFERENCES, GateConfig
from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError
from maskline.modules.exports.card import read_card
from maskline.modules.exports.checksums import GRAPH_FILE, RELEASE_FILE, WEIGHTS_FILE
from maskline.modules.files import write_atomically
from maskline.modules.releases.changes import Change

CLAIMS = ".claims"  # in a serving folder that machines share; see claims.py
SEEN_FILE = "assets.extra/seen.txt"  # the digest of each picture that the model learned from
LAST_RELEASE_FILE = "last-release.json"  # beside the serving folder, so that it outlives a version's own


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
        """The weights that this release serves are not withdrawn, even if a withdrawn model shared them."""
        weights = weights if weights != self.checksums.get(WEIGHTS_FILE) else None
        found = (
            own for own in self.withdrawn if own.fingerprint == fingerprint or (weights and own.weights == weights)
        )
        return next(found, None)

    def brief(self) -> dict[str, Any]:
        """Without the lists of pairs, which may be long."""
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
    """A model that someone copied in by hand has no record, or that of another version."""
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
    """If someone has deleted a later version, what that withdrew stays withdrawn. That may be this very model."""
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
        withdrawn = {own.fingerprint: own for own in (*live.withdrawn, *last.withdrawn)}
        return live.model_copy(update={"withdrawn": list(withdrawn.values())})
    return live


def releases_in(serving: Path) -> list[Release]:
    """Oldest first, without those that can't be read: one damaged version must not block a rollback to another."""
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


def reference_versions(serving: Path, live: Release, rules: GateConfig) -> list[int]:
    """The versions that a new model is held to, beside the live one."""
    known = versions(serving)
    if isinstance(rules.reference, int):
        if rules.reference not in known:
            raise InputError(
                f"gate.reference is {rules.reference}, but {serving} has no such version.\n"
                f"Choose from: {', '.join(map(str, known))}, best, none."
            )
        return [rules.reference] if rules.reference != live.version else []
    chosen = [] if rules.reference == "none" else references_of(live, serving)
    return [version for version in chosen if version in known]


def references_of(release: Release, serving: Path) -> list[int]:
    chosen = release.references
    if chosen is None:  # the first release tracked only mIoU, so any version since a person last chose may be a best
        earlier = [own for own in releases_in(serving) if own.version <= release.version]
        start = max((own.version for own in earlier if own.action != "push" or own.reason), default=0)
        chosen = [own.version for own in earlier if own.version >= start][-MOST_REFERENCES:]
    return sorted({*chosen, release.reference or release.version} - {release.version})


def rollback_targets(releases: list[Release], live: Release) -> list[Release]:
    """The versions that are neither the live model nor a withdrawn one, newest first."""
    others = [own for own in reversed(releases) if own.fingerprint != live.fingerprint]
    return [own for own in others if not live.withdrawal_of(own.fingerprint)]
