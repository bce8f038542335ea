"""What a run gives back, read from the history as any later command would read it."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from maskline.modules.config.schema import Config
from maskline.modules.data.survey.inventory import Findings
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE
from maskline.modules.files import write_atomically
from maskline.modules.planning.plan import PLAN_FILE
from maskline.modules.report import REPORT_FILE
from maskline.modules.training.job import FINISHED_FILE, training_warnings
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
        from maskline.modules.report.notebook import page_view, scores_view

        if self.report and Path(self.report).exists():
            return page_view(Path(self.report))
        return scores_view(f"Run {self.run_id}: {self.status}", self.metrics or {"iou": {}, "miou": None}, self.reasons)


def result_of(
    history: History, run_id: str, config: Config, seconds: dict[str, float], findings: Findings, told: list[str]
) -> RunResult:
    """Also puts the plan and the report into the run's own folder. `told` are the warnings that a launcher heard."""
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
    """A run that was rejected before it trained has it in its own folder."""
    path = record.outputs.get(("Gate", "blessing"), folder) / VERDICT_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def _save_plan(config: Config, findings: Findings, training: Path, folder: Path) -> str:
    """The Trainer's plan, with the settings that it never sees."""
    # So that the plan gives the same splits in another workdir.
    hold_out = tuple(dict.fromkeys((*config.data.hold_out, *findings.borrowed)))
    config = config.model_copy(update={"data": config.data.model_copy(update={"hold_out": hold_out})})
    rest = config.model_dump(mode="json", include={"data", "gate"}, exclude_defaults=True)
    text = (training / PLAN_FILE).read_text("utf-8") + yaml.safe_dump(rest, sort_keys=False, allow_unicode=True)
    write_atomically(folder / PLAN_FILE, text)
    return str(folder / PLAN_FILE)
