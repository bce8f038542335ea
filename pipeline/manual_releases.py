"""Changes what is live at a person's word. Neither waits for a run: that run will find its baseline gone."""

import shutil
from pathlib import Path
from typing import Any

from maskline.modules.errors import InputError
from maskline.modules.files import copy_folder
from maskline.modules.releases.changes import Change
from maskline.modules.releases.claims import finish_pending
from maskline.modules.releases.integrity import damage_of, intact_copies
from maskline.modules.releases.publishing import RefusedError, publish
from maskline.modules.releases.serving_folder import (
    SEEN_FILE,
    Release,
    Withdrawal,
    live_release,
    references_of,
    releases_in,
    rollback_targets,
)
from maskline.modules.releases.training_record import TRAINING_FILE
from maskline.modules.releases.withdrawals import completed
from maskline.pipeline.metadata.history import History
from maskline.pipeline.workdir import Workdir


def roll_back(workdir: Workdir, version: int | None, reason: str | None) -> Release:
    """It needs no metadata store, which may be what is broken."""
    serving = workdir.serving
    finish_pending(serving)
    workdir.model_path(version)
    live = live_release(serving)
    assert live
    releases = [*(own for own in releases_in(serving) if own.version != live.version), live]
    is_damaged = bool(damage_of(serving / str(live.version), live))
    if version and version != live.version:
        targets = [own for own in releases if own.version == version]
    else:  # with nothing else to go back to, a damaged model is replaced by an intact copy of itself
        targets = [live] if version else [*rollback_targets(releases, live), *[live] * is_damaged]
    if not (targets or version):
        raise InputError(f"{serving} has no earlier model to go back to.\n`maskline lineage` shows the versions.")
    target, model = _first_intact(serving, targets, version or targets[0].version)
    if withdrawal := live.withdrawal_of(target.fingerprint):
        raise InputError(withdrawal.explanation)
    if target.fingerprint == live.fingerprint and not is_damaged:
        raise InputError(f"The model of version {version} is live already.\n`maskline lineage` shows the others.")

    # Not the live model alone: a job that trains one in between would undo the rollback too.
    later = [own for own in releases if own.version > target.version and own.fingerprint != target.fingerprint]
    withdrawn = []
    for own in (own for own in later if not live.withdrawal_of(own.fingerprint)):
        # That its files were damaged says nothing against its data or settings.
        change = Change() if is_damaged and own.version == live.version else None
        about = own.model_dump(include={"fingerprint", "version", "run_id"})
        withdrawn.append(completed(Withdrawal(reason=reason, change=change, **about), serving))
    draft = Release(
        action="rollback",
        baseline=live.version,
        reason=reason,
        withdrawn=withdrawn,
        references=references_of(target, serving),
        **_as_copy_of(target),
    )
    return _publish_copy(workdir, model, draft, serving / str(target.version))


def _first_intact(serving: Path, releases: list[Release], named: int) -> tuple[Release, Path]:
    for release in releases:
        if model := next(intact_copies(serving, release), None):
            return release, model
    raise InputError(
        f"Version {named} is damaged, and {serving.parent} has no intact copy of its model.\n"
        f"Restore {serving / str(named)} from a backup. Or move that folder elsewhere, and train again."
    )


def _as_copy_of(release: Release) -> dict[str, Any]:
    return {"restores": release.version, **release.model_dump(include={"fingerprint", "run_id", "metrics"})}


def promote(workdir: Workdir, run_id: str, reason: str, store: str | None = None) -> tuple[Release, bool]:
    """Gives the live release, and whether it is new. A version's number stands for the run that trained it."""
    finish_pending(workdir.serving)
    releases = releases_in(workdir.serving)
    run_id = next((own.run_id for own in releases if str(own.version) == run_id and own.run_id), run_id)
    record = History(workdir, store).run(run_id)
    if not record.fingerprint:
        raise InputError(
            f"Run {record.run_id} is {record.status}, and has no model that the gate has scored.\n"
            "Give `maskline run` the same settings first; it trains nothing twice."
        )
    live = live_release(workdir.serving)
    is_served = live and live.fingerprint == record.fingerprint and not live.withdrawal_of(live.fingerprint)
    if live and is_served and not damage_of(workdir.serving / str(live.version), live):
        return live, False

    draft = Release(
        fingerprint=record.fingerprint,
        action="promote",
        run_id=record.run_id,
        baseline=live.version if live else None,
        reason=reason,
        overruled=record.reasons if record.status == "rejected" else [],
        metrics=record.metrics,
    )
    # A run that trained nothing, as its model was withdrawn, stands for the run that did.
    copies = [own for own in releases if own.fingerprint == record.fingerprint]
    if served := [own for own in copies if own.run_id == record.run_id or not record.candidate]:
        draft = draft.model_copy(update={"restores": served[-1].version, "run_id": served[-1].run_id})
        _, model = _first_intact(workdir.serving, served[-1:], served[-1].version)
        return _publish_copy(workdir, model, draft, workdir.serving / str(served[-1].version)), True
    if not (record.candidate and record.candidate.is_dir()):
        raise InputError(
            f"The model of run {record.run_id} is no longer on the disk; `maskline clean` removes old ones.\n"
            "Train it again, and promote the new run."
        )
    return _publish_copy(workdir, record.candidate, draft, record.outputs["Gate", "blessing"]), True


def _publish_copy(workdir: Workdir, model: Path, draft: Release, records: Path) -> Release:
    """`records` is the folder that has the lists of the model's pairs."""

    def stage(scratch: Path) -> Path:
        copy_folder(model, scratch / "model")
        for name in (SEEN_FILE, TRAINING_FILE):
            if (records / name).exists():
                shutil.copyfile(records / name, scratch / "model" / name)
        return scratch / "model"

    try:
        return publish(workdir.serving, stage, draft)
    except RefusedError as error:
        raise InputError(f"{model} was not published. {error}") from error
