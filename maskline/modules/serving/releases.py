"""The serving folder: numbered versions, of which the highest is live, each with the record of its release."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError
from maskline.modules.serving.card import read_card

RELEASE_FILE = "assets.extra/release.json"
GRAPH_FILE = "saved_model.pb"
CLAIMS = ".claims"  # in a serving folder that machines share; see claims.py
SEEN_FILE = "assets.extra/seen.txt"  # the digest of each picture that the model learned from


class Withdrawal(Stored):
    fingerprint: str
    version: int
    run_id: str | None
    reason: str | None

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
    reference: int | None = None  # the version that later models are held to as well
    withdrawn: list[Withdrawal] = []
    metrics: dict[str, Any] | None = None

    def withdrawal_of(self, fingerprint: str) -> Withdrawal | None:
        return next((item for item in self.withdrawn if item.fingerprint == fingerprint), None)


def versions(serving: Path) -> list[int]:
    names = os.listdir(serving) if serving.is_dir() else []
    numbers = [name for name in names if name.isascii() and name.isdigit() and (serving / name).is_dir()]
    arriving = [
        name for name in numbers if (serving / CLAIMS / name).exists() and not (serving / name / GRAPH_FILE).exists()
    ]
    return sorted(int(name) for name in numbers if name not in arriving)


def live_version(serving: Path) -> int | None:
    return max(versions(serving), default=None)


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


def live_release(serving: Path) -> Release | None:
    version = live_version(serving)
    return read_release(serving / str(version), version) if version else None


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


def reference_version(serving: Path, live: Release, rules: GateConfig) -> int | None:
    """None if there is no other than the live model."""
    known = versions(serving)
    if isinstance(rules.reference, int) and rules.reference not in known:
        raise InputError(
            f"gate.reference is {rules.reference}, but {serving} has no such version.\n"
            f"Choose from: {', '.join(map(str, known))}, best, none."
        )
    chosen = (
        rules.reference if isinstance(rules.reference, int) else live.reference if rules.reference == "best" else None
    )
    return chosen if chosen in known and chosen != live.version else None


def rollback_target(releases: list[Release]) -> Release | None:
    """The newest version that is neither the live model nor a withdrawn one."""
    *earlier, live = releases
    sound = [own for own in earlier if own.fingerprint != live.fingerprint and not live.withdrawal_of(own.fingerprint)]
    return sound[-1] if sound else None
