"""What the serving folder says of a run before anything is trained."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.data.survey.inventory import Entry
from maskline.modules.evaluation.gate.comparability import can_compare_live, can_compare_reference
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE, Verdict
from maskline.modules.events import Warnings
from maskline.modules.exports.card import read_card
from maskline.modules.files import write_atomically
from maskline.modules.planning.fingerprint import fingerprint
from maskline.modules.releases.claims import finish_pending
from maskline.modules.releases.integrity import require_sound
from maskline.modules.releases.serving_folder import Release, live_release, reference_versions
from maskline.modules.releases.training_record import TrainingRecord
from maskline.modules.releases.verdicts import Candidate, Released, withdrawn_fields
from maskline.modules.releases.withdrawals import record_of, with_changes
from maskline.modules.report import REPORT_FILE
from maskline.modules.wording import listed
from maskline.pipeline.metadata.history import History


def decide_without_training(
    run_id: str, config: Config, data: Description, pairs: Iterable[Entry], history: History, listener: Warnings
) -> bool:
    """Records a run whose model is live or withdrawn, and says so. Refuses data on which none could be compared."""
    workdir, stamp = history.workdir, fingerprint(data.digest, config)
    finish_pending(workdir.serving)
    live = live_release(workdir.serving)
    if live is None:
        return False
    require_sound(workdir.serving, live)
    if live.fingerprint == stamp:
        outcome = {"status": "unchanged", "decision": "passed", "version": live.version, "metrics": live.metrics}
        history.note(run_id, fingerprint=stamp, warnings=listener.texts, **outcome)
        return True
    withdrawn = _withdrawn_fields(stamp, config, data, pairs, live, workdir.serving)
    if withdrawal := live.withdrawal_of(stamp):
        from maskline.modules.report.page import Outcome, render

        metrics = next((own.metrics for own in history.releases.all() if own.version == withdrawal.version), None)
        verdict = Verdict(
            fingerprint=stamp, baseline=live.version, metrics=metrics, warnings=listener.texts, **withdrawn
        )
        page = render(Outcome(run_id, None, verdict.reasons, trained_in=withdrawal.run_id), verdict, data)
        (workdir.runs / run_id).mkdir(exist_ok=True)
        write_atomically(workdir.runs / run_id / REPORT_FILE, page)
        write_atomically(workdir.runs / run_id / VERDICT_FILE, verdict.model_dump_json())
        noted = {"fingerprint", "decision", "reasons", "advice", "warnings", "baseline", "metrics"}
        history.note(run_id, status="rejected", **verdict.model_dump(include=noted))
        return True

    released, obstacles = Released.read(workdir.model_path(live.version), live.version), withdrawn.get("reasons", [])
    if can_compare_live(released.card, live.version, data, config.gate) and (lost := released.classes_lost_in(data)):
        obstacles = [*obstacles, f"The live model knows {listed(lost, 5)}, but this data has no such label."]
    if obstacles:  # the verdict will say so too, but the user may want to stop now
        text = f"{obstacles[0]}\nThis model will be trained, but only `maskline promote` can make it live."
        listener({"kind": "note", "text": text})
    if config.gate.reference in (references := reference_versions(workdir.serving, live, config.gate)):
        can_compare_reference(read_card(workdir.model_path(references[0])), references[0], data, config.gate)
    return False


def _withdrawn_fields(
    stamp: str, config: Config, data: Description, pairs: Iterable[Entry], live: Release, serving: Path
) -> dict[str, Any]:
    if not live.withdrawn:
        return {}
    entries = list(pairs)
    record, files = TrainingRecord.of(entries, data, config), [own["file"] for own in entries]
    return withdrawn_fields(Candidate(stamp, record, files), with_changes(live, serving), record_of(serving, live))
