"""The start and the end of a run, for every runner: whether there is anything to train, and what the run gives back."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.data.survey.inventory import Entry, Findings
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE, Verdict, can_compare_live, can_compare_reference
from maskline.modules.events import Warnings
from maskline.modules.exports.card import read_card
from maskline.modules.files import write_atomically
from maskline.modules.planning.fingerprint import fingerprint
from maskline.modules.planning.plan import PLAN_FILE
from maskline.modules.releases.integrity import require_sound
from maskline.modules.releases.serving_folder import Release, finish_pending, live_release
from maskline.modules.releases.training_record import TrainingRecord
from maskline.modules.releases.upgrades import record_of, reference_versions, with_changes
from maskline.modules.releases.verdicts import Candidate, Released, withdrawn_fields
from maskline.modules.report import REPORT_FILE
from maskline.modules.training.job import FINISHED_FILE, training_warnings
from maskline.modules.training.setup.resources import require_weights
from maskline.modules.wording import listed
from maskline.pipeline.metadata.history import History, RunRecord


@dataclass(frozen=True)
class RunResult:
    run_id: str | None
    status: str  # pushed, rejected or unchanged; trained, without the gate; assisted, for a rank other than 0
    workdir: str
    decision: str | None = None  # passed; or, if rejected: worse, undecided, below_floor or withdrawn
    version: int | None = None
    model: str | None = None  # the served version, or else the candidate among the artifacts
    report: str | None = None
    plan: str | None = None  # a config file that repeats the run
    reasons: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # what to do about the reasons
    warnings: list[str] = field(default_factory=list)
    not_judged: list[str] = field(default_factory=list)  # measures that rest on too few test images
    withdrawn_files: list[str] = field(default_factory=list)  # that a withdrawn release brought, and are still there
    model_labelled: list[str] = field(default_factory=list)  # pairs that came back as `suggest` drew them
    metrics: dict[str, Any] | None = None  # on `test`; without the gate, on `validation`
    baseline: int | None = None  # the version that was live, and that the candidate was compared with
    baseline_metrics: dict[str, Any] | None = None
    difference: dict[str, Any] | None = None  # of mIoU, with its interval
    latency: dict[str, Any] | None = None  # in milliseconds for one image, of this model and of the baseline
    checks: list[dict[str, Any]] = field(default_factory=list)
    cached_steps: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    def _repr_html_(self) -> str:
        from maskline.modules.report.views import page_view, scores_view

        if self.report and Path(self.report).exists():
            return page_view(Path(self.report))
        return scores_view(f"Run {self.run_id}: {self.status}", self.metrics or {"iou": {}, "miou": None}, self.reasons)


def result_of(
    history: History, run_id: str, config: Config, seconds: dict[str, float], findings: Findings, told: list[str]
) -> RunResult:
    """Reads a run's result, and puts its plan and report into its folder. `told` are the warnings that a launcher
    heard."""
    history.catch_up()
    workdir, record = history.workdir, history.run(run_id)
    folder, training = workdir.runs / run_id, record.outputs.get(("Trainer", "model_run"))
    if training and record.candidate and not record.verdict:
        metrics = json.loads((training / FINISHED_FILE).read_bytes())["metrics"]
        warnings = list(dict.fromkeys([*told, *training_warnings(record.candidate)]))
        history.note(run_id, status="trained", metrics=metrics, warnings=warnings)
    if record.report and training:
        with suppress(OSError):  # on a full disk, the artifact will do
            write_atomically(folder / REPORT_FILE, Path(record.report).read_text("utf-8"))
    record = history.run(run_id)
    origin = history.origin_of(record)
    model = workdir.serving / str(record.version) if record.version else record.candidate

    shared = ("status", "decision", "version", "reasons", "advice", "metrics", "baseline", "difference")
    in_full = ["metrics"] + ["baseline_metrics", "checks", "not_judged", "withdrawn_files"] * (origin is record)
    verdict = _whole_verdict(origin, folder)
    return RunResult(
        run_id=run_id,
        workdir=str(workdir.root),
        model=str(model) if model else None,
        report=origin.report,
        plan=_save_plan(config, findings, training, folder) if training else None,
        cached_steps=record.cached_steps,
        seconds=seconds,
        warnings=list(dict.fromkeys([*record.warnings, *told])),
        model_labelled=findings.model_labelled,
        latency=verdict.get("latency"),
        **{name: getattr(record, name) for name in shared} | {name: verdict[name] for name in in_full if verdict},
    )


def _whole_verdict(record: RunRecord, folder: Path) -> dict[str, Any]:
    """Reads the whole verdict. A run that was rejected before it trained has it in its own folder."""
    path = record.outputs.get(("Gate", "blessing"), folder) / VERDICT_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def _save_plan(config: Config, findings: Findings, training: Path, folder: Path) -> str:
    """Saves the Trainer's plan, with the settings that it never sees."""
    # So that the plan gives the same splits in another workdir.
    hold_out = tuple(dict.fromkeys((*config.data.hold_out, *findings.borrowed)))
    config = config.with_settings({"data.hold_out": hold_out})
    rest = config.model_dump(mode="json", include={"data", "gate"}, exclude_defaults=True)
    text = (training / PLAN_FILE).read_text("utf-8") + yaml.safe_dump(rest, sort_keys=False, allow_unicode=True)
    write_atomically(folder / PLAN_FILE, text)
    return str(folder / PLAN_FILE)


def begin(
    run_id: str,
    config: Config,
    data: Description,
    pairs: Iterable[Entry],
    history: History,
    listener: Warnings,
    gate: bool = True,
) -> bool:
    """Logs a run once its data is known, and says whether it has anything to train. The caller holds the workdir."""
    history.catch_up()
    if gate and _decide_without_training(run_id, config, data, pairs, history, listener):
        return False
    require_weights(config, data, history.workdir.serving, history.workdir.training, listener)
    history.note(run_id)
    return True


def _decide_without_training(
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

        metrics = next(
            (release.metrics for release in history.releases() if release.version == withdrawal.version), None
        )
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
        listener(events.note(text))
    if config.gate.reference in (references := reference_versions(workdir.serving, live, config.gate)):
        can_compare_reference(read_card(workdir.model_path(references[0])), references[0], data, config.gate)
    return False


def _withdrawn_fields(
    stamp: str, config: Config, data: Description, pairs: Iterable[Entry], live: Release, serving: Path
) -> dict[str, Any]:
    if not live.withdrawn:
        return {}
    entries = list(pairs)
    record, files = TrainingRecord.of(entries, data, config), [entry["file"] for entry in entries]
    return withdrawn_fields(Candidate(stamp, record, files), with_changes(live, serving), record_of(serving, live))
