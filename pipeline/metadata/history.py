"""The history of runs, and the lineage of a version: its data, config, plan, code and evaluation."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from maskline.modules.data.survey.inventory import INVENTORY_FILE, Entry, changes, read_inventory
from maskline.modules.errors import InputError, suggestion
from maskline.modules.releases.serving_folder import Release, live_release, live_version, versions
from maskline.modules.report import REPORT_FILE
from maskline.pipeline.metadata.folder_log import FolderLog
from maskline.pipeline.metadata.logs import JoinedLog, Log, LoggedRun, ReleaseLog
from maskline.pipeline.metadata.store import has_store
from maskline.pipeline.metadata.store_log import StoreLog
from maskline.pipeline.steps import STEPS
from maskline.pipeline.workdir import Workdir

_SHOWN = {
    "version",
    "action",
    "time",
    "run_id",
    "fingerprint",
    "baseline",
    "restores",
    "reason",
    "overruled",
    "reference",
    "references",
}


@dataclass
class RunRecord:
    run_id: str
    started: str
    status: str  # pushed, rejected, unchanged, trained, failed, interrupted or running
    decision: str | None = None  # the gate's; None if it had none to make, and in the first release's runs
    version: int | None = None
    baseline: int | None = None
    reasons: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    metrics: dict[str, Any] | None = None
    baseline_metrics: dict[str, Any] | None = None
    difference: dict[str, Any] | None = None
    fingerprint: str | None = None
    report: str | None = None
    cached_steps: list[str] = field(default_factory=list)
    verdict: dict[str, Any] = field(default_factory=dict)  # the Gate's, in brief
    outputs: dict[tuple[str, str], Path] = field(default_factory=dict)  # by step and name; `clean` removes some

    @property
    def candidate(self) -> Path | None:
        """The folder of the model that the run trained."""
        model = self.outputs.get(("Trainer", "model"))
        return model and model / "Format-Serving"

    def as_json(self) -> dict[str, Any]:
        return {
            field.name: getattr(self, field.name) for field in fields(self) if field.name not in ("verdict", "outputs")
        }


def _log_of(workdir: Workdir, address: str | None) -> Log:
    if not workdir.is_on_cluster():
        return StoreLog(workdir, address)
    return JoinedLog(StoreLog(workdir, address), FolderLog(workdir)) if has_store(workdir) else FolderLog(workdir)


class History:
    def __init__(self, workdir: Workdir, address: str | None = None, log: Log | None = None) -> None:
        """A cluster's step gives its own `log`, since it must not depend on a database."""
        self.workdir, self.log = workdir, log or _log_of(workdir, address)
        self.releases = ReleaseLog(self.log, workdir.serving)
        self.releases.restore_last_release()

    def note(self, run_id: str, **outcome: Any) -> None:
        """That a run has begun; or how it ended, if it has no Pusher to say so."""
        self.log.note(run_id, outcome)

    def runs(self) -> list[RunRecord]:
        """Oldest first."""
        return self._read(self.log.run_ids())

    def run(self, run_id: str) -> RunRecord:
        """By its id, or by a beginning or an end that only it has."""
        known = self.log.run_ids()
        found = [record for record in known if record == run_id] or [
            record for record in known if run_id and (record.startswith(run_id) or record.endswith(run_id))
        ]
        if len(found) != 1:
            offer = suggestion(run_id, (found or known)[-5:]) if known else ""
            finding = "fits several runs" if found else "is not a run"
            raise InputError(f"{run_id} {finding} in {self.workdir.root}. {offer}\n`maskline runs` lists them.")
        return self._read(found)[0]

    def run_of(self, name: str) -> RunRecord:
        """`name` is a run's id, or a version, which stands for the run that trained its model."""
        trained = {str(release.version): release.run_id for release in self.releases.all() if release.run_id}
        return self.run(trained.get(name, name))

    def origin_of(self, record: RunRecord) -> RunRecord:
        """For an unchanged run, the run that trained its model."""
        if record.status == "unchanged":
            run_id = next(
                (release.run_id for release in self.releases.all() if release.version == record.version), None
            )
            if run_id and run_id in self.log.run_ids():
                return self.run(run_id)
        return record

    def _read(self, run_ids: list[str]) -> list[RunRecord]:
        pushes = {release.run_id: release for release in self.releases.all() if release.action == "push"}
        return [self._record(run, pushes.get(run.run_id)) for run in self.log.read(run_ids)]

    def _record(self, run: LoggedRun, push: Release | None) -> RunRecord:
        failed = [step for step in STEPS if run.states.get(step) == "failed"]
        record = RunRecord(run.run_id, run.started, "failed" if failed else "interrupted")
        record.cached_steps = [step for step in STEPS if run.states.get(step) == "cached"]
        record.outputs = {place: output.path for place, output in run.outputs.items()}
        if (blessing := run.outputs.get(("Gate", "blessing"))) and blessing.properties:
            verdict = json.loads(blessing.properties["verdict"])
            names = ("baseline", "reasons", "warnings", "metrics", "baseline_metrics", "difference", "fingerprint")
            shared = {name: verdict[name] for name in (*names, "decision", "advice") if name in verdict}
            record = replace(record, verdict=verdict, **shared)
        if push:  # the serving folder decides: the run may have been killed before its Pusher could say so
            record.status, record.version = "pushed", push.version
        elif record.verdict.get("unchanged"):
            record.status, record.version = "unchanged", record.baseline
        elif pushed := run.outputs.get(("Pusher", "pushed_model")):
            record.version = int(pushed.properties.get("pushed_version") or 0) or None
            record.status = "pushed" if record.version else "rejected"
            record.reasons = [*record.reasons, *filter(None, [pushed.properties.get("refusal")])]
            record.decision = pushed.properties.get("decision", record.decision)
        record.warnings = list(dict.fromkeys([*run.warnings, *record.warnings]))
        for step in failed:
            cause = run.errors.get(step, "").partition("\n")[0]
            (record.reasons if record.status == "failed" else record.warnings).append(f"{step} failed. {cause}".strip())
        record = replace(record, **run.outcome)
        if record.status == "interrupted" and self.log.is_running(run.run_id):
            record.status = "running"
        folders = (self.workdir.runs / run.run_id, record.outputs.get(("Report", "report")))
        pages = [folder / REPORT_FILE for folder in folders if folder]
        record.report = next((str(page) for page in pages if page.exists()), None)
        return record


def lineage_of(history: History, version: int | None = None) -> dict[str, Any]:
    """By default, of the live version."""
    serving, releases = history.workdir.serving, history.releases.all()
    by_version, live, kept = (
        {release.version: release for release in releases},
        live_version(serving),
        versions(serving),
    )
    if not releases:
        history.workdir.model_path()  # says that there is none
    release = by_version.get(version or live or 0)
    if release is None:
        raise InputError(
            f"There has been no version {version or live}.\nChoose from: {', '.join(map(str, by_version))}."
        )

    serves = live_release(serving)

    def entry(version: Release) -> dict[str, Any]:
        out = bool(serves and serves.withdrawal_of(version.fingerprint))
        state = {"live": version.version == live, "withdrawn": out, "removed": version.version not in kept}
        return version.model_dump(include=_SHOWN) | state | {"miou": (version.metrics or {}).get("miou")}

    run = _run_of(history, release)
    verdict = run.verdict if run else {}
    before, now = _inventory(_run_of(history, by_version.get(release.baseline or 0))), _inventory(run)
    job = run and run.outputs.get(("Trainer", "model_run"))
    planned = json.loads((job / "job.json").read_bytes()) if job and (job / "job.json").exists() else None
    evaluation = ("metrics", "baseline", "baseline_metrics", "difference", "reference", "reasons", "warnings")
    return entry(release) | {
        **{name: verdict.get("provenance", {}).get(name) for name in ("data_digest", "config", "code")},
        "pairs": len(now) if now else None,
        "plan": planned and {key: planned["plan"][key] for key in ("model", "train", "runtime", "seed")},
        "plan_reasons": planned and dict(planned["reasons"]),
        "evaluation": {name: verdict.get(name) for name in evaluation} if verdict else None,
        "report": run and run.report,
        "changes": changes(before, now) if before and now else None,
        "history": [entry(release) for release in releases],
    }


def _run_of(history: History, release: Release | None) -> RunRecord | None:
    """None for a model that came from elsewhere."""
    try:
        return history.run(release.run_id) if release and release.run_id else None
    except InputError:
        return None


def _inventory(run: RunRecord | None) -> list[Entry] | None:
    folder = run and run.outputs.get(("Ingest", "inventory"))
    return read_inventory(folder) if folder and (folder / INVENTORY_FILE).exists() else None
