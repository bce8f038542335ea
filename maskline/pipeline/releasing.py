"""Changes what is live at a person's word. Neither waits for a run: that run will find its baseline gone."""

import shutil
from pathlib import Path

from maskline.modules.errors import InputError
from maskline.modules.serving.claims import finish_pending
from maskline.modules.serving.publishing import RefusedError, publish
from maskline.modules.serving.releases import (
    SEEN_FILE,
    Release,
    Withdrawal,
    live_release,
    releases_in,
    rollback_target,
)
from maskline.pipeline.cluster.outcomes import read_record
from maskline.pipeline.history import History
from maskline.pipeline.workdir import Workdir


def roll_back(workdir: Workdir, version: int | None, reason: str | None) -> Release:
    """It needs no metadata store, which may be what is broken."""
    finish_pending(workdir.serving)
    workdir.model_path(version)
    live, releases = live_release(workdir.serving), releases_in(workdir.serving)
    assert live
    target = next((own for own in releases if own.version == version), None) if version else rollback_target(releases)
    if target is None:
        finding = (
            f"Version {version} is damaged" if version else f"{workdir.serving} has no earlier model to go back to"
        )
        raise InputError(f"{finding}.\n`maskline lineage` shows the versions.")
    if target.fingerprint == live.fingerprint:
        raise InputError(f"The model of version {version} is live already.\n`maskline lineage` shows the others.")
    if withdrawal := live.withdrawal_of(target.fingerprint):
        raise InputError(withdrawal.explanation)

    # Not the live model alone: a job that trains one in between would undo the rollback too.
    later = [own for own in releases if own.version > target.version and own.fingerprint != target.fingerprint]
    withdrawn = [
        Withdrawal(fingerprint=own.fingerprint, version=own.version, run_id=own.run_id, reason=reason)
        for own in later
        if not live.withdrawal_of(own.fingerprint)
    ]
    draft = Release(
        action="rollback",
        baseline=live.version,
        restores=target.version,
        reason=reason,
        withdrawn=withdrawn,
        **target.model_dump(include={"fingerprint", "run_id", "metrics"}),
    )
    return _publish_copy(workdir, workdir.serving / str(target.version), draft)


def promote(workdir: Workdir, run_id: str, reason: str, store: str | None = None) -> tuple[Release, bool]:
    """Gives the live release, and whether it is new. A version's number stands for the run that trained it."""
    finish_pending(workdir.serving)
    releases = releases_in(workdir.serving)
    run_id = next((own.run_id for own in releases if str(own.version) == run_id and own.run_id), run_id)
    record = read_record(workdir, run_id) if workdir.cloud() else History(workdir, store).run(run_id)
    if not record.fingerprint:
        raise InputError(
            f"Run {record.run_id} is {record.status}, and has no model that the gate has scored.\n"
            "Give `maskline run` the same settings first; it trains nothing twice."
        )
    live = live_release(workdir.serving)
    if live and live.fingerprint == record.fingerprint:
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
        return _publish_copy(workdir, workdir.serving / str(served[-1].version), draft), True
    if not (record.candidate and record.candidate.is_dir()):
        raise InputError(
            f"The model of run {record.run_id} is no longer on the disk; `maskline clean` removes old ones.\n"
            "Train it again, and promote the new run."
        )
    return _publish_copy(workdir, record.candidate, draft, record.outputs["Gate", "blessing"] / SEEN_FILE), True


def _publish_copy(workdir: Workdir, model: Path, draft: Release, seen: Path | None = None) -> Release:
    def stage(scratch: Path) -> Path:
        shutil.copytree(model, scratch / "model")
        if seen and seen.exists():
            shutil.copyfile(seen, scratch / "model" / SEEN_FILE)
        return scratch / "model"

    try:
        return publish(workdir.serving, stage, draft)
    except RefusedError as error:
        raise InputError(f"{model} was not published. {error}") from error
