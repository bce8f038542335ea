"""The one way in which a model goes live: stage it, call it, and rename it. What a rollback withdrew stays out."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from filelock import FileLock

from maskline.modules.evaluation.gate.verdict import Decision
from maskline.modules.exports.export_file import (
    RELEASE_FILE,
    WEIGHTS_FILE,
    Damage,
    checksums_of,
    published_checksums,
    verify,
)
from maskline.modules.releases import serving_folder
from maskline.modules.releases.integrity import why_unusable
from maskline.modules.releases.serving_folder import Release, Withdrawal, live_release, note_last_release, releases_in
from maskline.modules.releases.training_record import Change, TrainingRecord
from maskline.modules.releases.upgrades import with_changes
from maskline.modules.wording import counted, listed

_FILES_NAMED = 10
_OVERRULE = "If the change was right after all, use `maskline promote`; later runs may then keep it too."


class RefusedError(Exception):
    """The model was not published, and the message says why."""

    def __init__(self, message: str, decision: Decision) -> None:
        super().__init__(message)
        self.decision = decision


class OvertakenError(RefusedError):
    """The model that was to be replaced is no longer live. The advice is for a run; a person's release needs other."""

    def __init__(self, version: int | None) -> None:
        now = f"Version {version} went live" if version else "The live model was removed"
        message = f"{now} in the meantime, and this model was not compared with that. Run the command again."
        super().__init__(message, "undecided")


@contextmanager
def holding(serving: Path) -> Iterator[Path]:
    """Keeps others from changing the serving folder. Gives an empty scratch folder on its file system."""
    serving.mkdir(parents=True, exist_ok=True)
    real = serving.resolve()
    # Beside it, where no server looks; but a mounted volume can take no rename from outside.
    home = real if os.path.ismount(real) else real.parent
    scratch = home / f".{real.name}.staging"
    with FileLock(home / f".{real.name}.lock"):
        shutil.rmtree(scratch, ignore_errors=True)  # what a kill left
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def publish(serving: Path, stage: Callable[[Path], Path], draft: Release) -> Release:
    """Makes a model live. `stage` copies it into the folder that it is given, and returns the copy's path."""
    shared = serving_folder.uses_claims(serving)
    with serving_folder.staging(serving) if shared else holding(serving) as scratch:
        if draft.action == "push" and draft.run_id:
            for release in releases_in(serving):
                if (release.action, release.run_id, release.fingerprint) == ("push", draft.run_id, draft.fingerprint):
                    return release  # a retried step
        live = live_release(serving)
        if (replaced := live.version if live else None) != draft.baseline:
            raise OvertakenError(replaced)
        staged = stage(scratch)
        release = _completed(draft, live and with_changes(live, serving), checksums_of(staged))
        if fault := why_unusable(staged):
            raise RefusedError(f"The model failed when a fresh process loaded and called it: {fault}", "below_floor")
        # Or the new checksums would vouch for a file that was changed before it was copied.
        if isinstance(damage := verify(staged, published_checksums(staged)), Damage):
            raise RefusedError(f"The model is damaged: its {damage.file.name} {damage.finding}.", "below_floor")
        (staged / RELEASE_FILE).write_text(release.model_dump_json(indent=2), "utf-8")
        for path in (staged, *staged.rglob("*")):
            _flush(path)  # or a power cut could leave a renamed folder of empty files
        if not shared:
            staged.rename(serving / str(release.version))
        elif not serving_folder.claim(serving, staged, release.version):
            raise OvertakenError(release.version)
        _flush(serving)
        note_last_release(serving, release)
    return release


def _completed(draft: Release, live: Release | None, checksums: dict[str, str]) -> Release:
    weights = checksums.get(WEIGHTS_FILE) if draft.action == "push" else None
    if live and draft.action != "promote" and (withdrawal := live.withdrawal_of(draft.fingerprint, weights)):
        raise RefusedError(withdrawal.explanation, "withdrawn")
    withdrawn = {item.fingerprint: item for item in (*(live.withdrawn if live else ()), *draft.withdrawn)}
    withdrawn.pop(draft.fingerprint, None)
    version = (draft.baseline or 0) + 1
    time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    held_to = {"reference": draft.reference or version, "references": draft.references or []}
    rest = {"version": version, "time": time, "checksums": checksums, "withdrawn": list(withdrawn.values())}
    return draft.model_copy(update=held_to | rest)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Objection:
    reason: str
    advice: str
    files: list[str] = field(default_factory=list)


def objection_to(
    candidate: TrainingRecord, files: list[str], live: Release, live_record: TrainingRecord | None
) -> Objection | None:
    """Objects to a candidate that repeats a withdrawn change, unless the live model has it too. `files` name its
    pairs."""
    for withdrawal in reversed(live.withdrawn):
        change = withdrawal.change
        if not (change and change.is_carried_by(candidate)):
            continue
        accepted = live.action == "promote" if change.recipe else live_record and change.is_carried_by(live_record)
        if not accepted:
            return _objection(withdrawal, change, candidate, files)
    return None


def _objection(withdrawal: Withdrawal, change: Change, candidate: TrainingRecord, files: list[str]) -> Objection:
    why = f" ({withdrawal.reason})" if withdrawal.reason else ""
    lead = f"A rollback withdrew version {withdrawal.version}{why}"
    if change.pairs:
        named = sorted(files[at] for at in change.pairs_in(candidate))
        mend = "Mend the labels of these pairs, or take them out" if change.pairs[0][1] else "Take these pairs out"
        return Objection(
            f"{lead}, which had added or relabelled {counted(len(change.pairs), 'pair')}. "
            f"The data still has {len(named):,} of them as they were: {listed(named, _FILES_NAMED)}.",
            f"{mend}, and run again. {_OVERRULE}",
            named,
        )
    if change.removed:
        return Objection(
            f"{lead}, which had lost {counted(len(change.removed), 'training pair')}. Most of them are still missing.",
            f"Put them back, and run again: `maskline lineage {withdrawal.version}` names them. {_OVERRULE}",
        )
    if kept := change.settings_in(candidate):
        settings = [f"{name} left out" if value is None else f"{name}={value}" for name, value in kept.items()]
        return Objection(
            f"{lead}, which had changed the settings. This run still has that change: {', '.join(settings)}.",
            f"Set them back, and run again. {_OVERRULE}",
        )
    return Objection(
        f"{lead}, and this run has the same training pairs and settings.",
        "Change the data or the settings, and run again. Or use `maskline promote`.",
    )
