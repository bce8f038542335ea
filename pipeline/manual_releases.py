"""Changes what is live at a person's word. Neither waits for a run: that run will find its baseline gone."""

import html
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskline.modules.errors import InputError
from maskline.modules.exports.export_file import ONNX_FILE, RELEASE_FILE, Damage, published_checksums, verify
from maskline.modules.files import copy_folder, write_atomically
from maskline.modules.releases.integrity import command_for, damage_of, intact_copies
from maskline.modules.releases.publishing import OvertakenError, RefusedError, publish
from maskline.modules.releases.serving_folder import (
    SEEN_FILE,
    Release,
    Withdrawal,
    finish_pending,
    live_release,
    live_version,
    releases_in,
    rollback_targets,
)
from maskline.modules.releases.training_record import TRAINING_FILE, Change
from maskline.modules.releases.upgrades import references_of, with_change
from maskline.modules.report import REPORT_FILE
from maskline.pipeline.metadata.history import History
from maskline.pipeline.workdir import Workdir

_NOTE = '<aside id="later">'


def roll_back(
    workdir: Workdir, version: int | None, reason: str | None, seen: int | None = None
) -> tuple[Release, bool]:
    """Publishes an earlier model again. Gives the live release, and whether it is new.

    `seen` is the version that was live when the person asked. It needs no metadata store, which may be what is broken.
    """
    serving = workdir.serving
    seen = seen or live_version(serving)  # first, since what is pending may be this same rollback, from a killed call
    finish_pending(serving)
    workdir.model_path(version)
    live, stored = live_release(serving), releases_in(serving)
    assert live
    if live.version != seen:  # the choice is made from what the person saw, and `publish` then refuses it
        live = next((release for release in stored if release.version == seen), live)
    releases = [*(release for release in stored if release.version < live.version), live]
    is_damaged = bool(damage_of(serving / str(live.version), live))
    if version and version != live.version:
        targets = [release for release in stored if release.version == version]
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
    later = [
        release
        for release in releases
        if release.version > target.version and release.fingerprint != target.fingerprint
    ]
    withdrawn = []
    for restored in (release for release in later if not live.withdrawal_of(release.fingerprint)):
        # That its files were damaged says nothing against its data or settings.
        change = Change() if is_damaged and restored.version == live.version else None
        about = restored.model_dump(include={"fingerprint", "version", "run_id"})
        withdrawn.append(with_change(Withdrawal(reason=reason, change=change, **about), serving))
    draft = Release(
        action="rollback",
        baseline=live.version,
        reason=reason,
        withdrawn=withdrawn,
        references=references_of(target, serving),
        **_as_copy_of(target),
    )
    try:
        return _publish_copy(workdir, model, draft, serving / str(target.version)), True
    except OvertakenError as error:
        return _rolled_back_by_another(serving, live, target, is_named=bool(version), cause=error), False


def _rolled_back_by_another(serving: Path, seen: Release, target: Release, is_named: bool, cause: Exception) -> Release:
    """Gives the live release, if it does what this rollback was for.

    It never says to run the command again. That would start from the new version, and withdraw another model.
    """
    live = live_release(serving)
    if live and (live.fingerprint == target.fingerprint or (not is_named and live.withdrawal_of(seen.fingerprint))):
        return live
    if not live or live.withdrawal_of(target.fingerprint):
        advice = f"Version {target.version} is out too. `maskline lineage` shows the versions."
    else:
        command = command_for(serving, f"rollback {target.version}")
        advice = f"To go back to version {target.version}, and withdraw version {live.version} too, run {command}."
    raise InputError(f"Nothing was rolled back. {_what_came_between(live)}\n{advice}") from cause


def _what_came_between(live: Release | None) -> str:
    if not live:
        return "The live model was removed in the meantime."
    how = {"push": "a run", "rollback": "a rollback", "promote": "a promotion"}[live.action]
    return f"In the meantime, {how} made version {live.version} live{f' ({live.reason})' if live.reason else ''}."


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
    run_id = next((release.run_id for release in releases if str(release.version) == run_id and release.run_id), run_id)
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
    copies = [release for release in releases if release.fingerprint == record.fingerprint]
    if served := [copy for copy in copies if copy.run_id == record.run_id or not record.candidate]:
        draft = draft.model_copy(update={"restores": served[-1].version, "run_id": served[-1].run_id})
        _, model = _first_intact(workdir.serving, served[-1:], served[-1].version)
        records = workdir.serving / str(served[-1].version)
    elif record.candidate and record.candidate.is_dir():
        model, records = record.candidate, record.outputs["Gate", "blessing"]
    else:
        raise InputError(
            f"The model of run {record.run_id} is no longer on the disk; `maskline clean` removes old ones.\n"
            "Train it again, and promote the new run."
        )
    try:
        return _publish_copy(workdir, model, draft, records), True
    except OvertakenError as error:
        live = live_release(workdir.serving)
        if live and live.fingerprint == draft.fingerprint:
            return live, False
        raise InputError(
            f"Nothing was promoted. {_what_came_between(live)}\n"
            "Look at `maskline lineage` first. Promote this model again only if it should replace that version."
        ) from error


def _publish_copy(workdir: Workdir, model: Path, draft: Release, records: Path) -> Release:
    """Publishes a copy of a model. `records` is the folder that has the lists of its pairs."""

    def stage(scratch: Path) -> Path:
        copy_folder(model, staged := scratch / "model")
        damage = verify(staged, published_checksums(staged))
        if isinstance(damage, Damage) and damage.file == staged / ONNX_FILE:  # TensorFlow can still run the model
            for name in (ONNX_FILE, RELEASE_FILE):
                (staged / name).unlink(missing_ok=True)
        for name in (SEEN_FILE, TRAINING_FILE):
            if (records / name).exists():
                shutil.copyfile(records / name, staged / name)
        return staged

    try:
        release = publish(workdir.serving, stage, draft)
    except OvertakenError:
        raise
    except RefusedError as error:
        raise InputError(f"{model} was not published. {error}") from error
    _note_in_reports(workdir, release)
    return release


def _note_in_reports(workdir: Workdir, release: Release) -> None:
    """Says above the verdict of each run concerned what has happened since, in place of an earlier such note."""
    when = f"on {release.time[:10]}" + (f" ({release.reason})" if release.reason else "")
    how = "was promoted" if release.action == "promote" else "was restored by a rollback"
    notes = {
        gone.run_id: f"Later, a rollback withdrew this model, {when}."
        for gone in release.withdrawn
        if gone.version == release.baseline
    }
    notes[release.run_id] = f"Later, this model {how}, and became version {release.version}, {when}."
    for run_id, note in notes.items():
        with suppress(OSError):  # the release has happened, and stands
            page = workdir.runs / str(run_id) / REPORT_FILE
            start, header, rest = page.read_text("utf-8").partition("<header")
            if header:
                write_atomically(page, f"{start.partition(_NOTE)[0]}{_NOTE}{html.escape(note)}</aside>{header}{rest}")
