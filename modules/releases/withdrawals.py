"""Keeps out what a rollback withdrew: the model, its weights, and whatever change made it."""

from dataclasses import dataclass, field
from pathlib import Path

from maskline.modules.exports.checksums import checksums_of
from maskline.modules.releases.changes import Change, change_between
from maskline.modules.releases.serving_folder import WEIGHTS_FILE, Release, Withdrawal, releases_in
from maskline.modules.releases.stored_runs import training_record
from maskline.modules.releases.training_record import TrainingRecord
from maskline.modules.wording import counted, listed

_FILES_NAMED = 10
_OVERRULE = "If the change was right after all, use `maskline promote`; later runs may then keep it too."


@dataclass(frozen=True)
class Objection:
    reason: str
    advice: str
    files: list[str] = field(default_factory=list)


def record_of(serving: Path, release: Release | Withdrawal) -> TrainingRecord | None:
    return training_record(serving.parent, serving / str(release.version), release.fingerprint)


def completed(withdrawal: Withdrawal, serving: Path) -> Withdrawal:
    """With its weights and its change, as far as they can be found. The first release stored neither."""
    if withdrawal.change is not None:
        return withdrawal
    releases = releases_in(serving)
    own = next((release for release in releases if release.version == withdrawal.version), None)
    first = own.restores if own and own.action == "rollback" and own.restores else withdrawal.version
    others = [release for release in releases if release.fingerprint != withdrawal.fingerprint]
    # The one that it replaced. If `clean` has left no earlier one, the rollback's copy of it is the next.
    replaced = next((release for release in reversed(others) if release.version < first), others[0] if others else None)
    before, after = replaced and record_of(serving, replaced), record_of(serving, withdrawal)
    checksums = (own and own.checksums) or checksums_of(serving / str(withdrawal.version))
    change = change_between(before, after) if before and after else Change()
    return withdrawal.model_copy(update={"change": change, "weights": checksums.get(WEIGHTS_FILE)})


def with_changes(live: Release, serving: Path) -> Release:
    checksums = live.checksums or checksums_of(serving / str(live.version))
    withdrawn = [completed(own, serving) for own in live.withdrawn]
    return live.model_copy(update={"withdrawn": withdrawn, "checksums": checksums})


def objection_to(
    candidate: TrainingRecord, files: list[str], live: Release, live_record: TrainingRecord | None
) -> Objection | None:
    """`files` name the candidate's pairs. A change that the live model has too was accepted, by a promotion."""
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
