"""The history of runs, and the lineage of a version: its data, config, plan, code and evaluation."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from maskline.modules.data.survey.inventory import INVENTORY_FILE, Entry, changes, read_inventory
from maskline.modules.errors import InputError, suggestion
from maskline.modules.releases import upgrades
from maskline.modules.releases.serving_folder import (
    Release,
    last_release,
    live_release,
    live_version,
    note_last_release,
    releases_in,
    versions,
)
from maskline.modules.report import REPORT_FILE
from maskline.modules.training.job import JOB_FILE
from maskline.pipeline.metadata.logs import FolderLog, LoggedRun, StoreLog, release_name
from maskline.pipeline.metadata.store import has_store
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


class History:
    """The runs and releases of a workdir.

    A release happens when its folder appears in the serving folder, and is copied to the log afterwards. So reading
    merges the two, and the next command that writes catches up on whatever a kill left out.
    """

    def __init__(self, workdir: Workdir, address: str | None = None, with_store: bool = True) -> None:
        """A cluster's step does without the store, since it must not depend on a database."""
        self.workdir, on_cluster = workdir, workdir.is_on_cluster()
        # A workdir that a cluster took over has both logs. The last one is written to.
        self._store = StoreLog(workdir, address) if not on_cluster or (with_store and has_store(workdir)) else None
        self._logs = [log for log in (self._store, FolderLog(workdir) if on_cluster else None) if log]
        self._restore_last_release()

    def releases(self) -> list[Release]:
        """Lists all releases, oldest first, also those whose folders were removed."""
        merged = {release_name(release): release for release in (*self._logged(), *releases_in(self.workdir.serving))}
        return sorted(merged.values(), key=lambda release: (release.version, release.time))

    def catch_up(self) -> None:
        """Logs the releases that are only in the serving folder."""
        logged = set(map(release_name, self._logged()))
        for release in releases_in(self.workdir.serving):
            if release_name(release) not in logged:
                self._logs[-1].add_release(release)

    def _logged(self) -> list[Release]:
        return [release for log in self._logs for release in log.releases()]

    def _restore_last_release(self) -> None:
        """Writes the second copy of the newest release's record, if it is missing. It shows a deleted rollback."""
        newest = max(self.releases(), key=lambda release: release.time, default=None)
        last = last_release(self.workdir.serving)
        if newest and (last is None or last.time < newest.time):
            note_last_release(self.workdir.serving, newest)

    def mark_removed(self, outputs: Collection[Path]) -> None:
        """Keeps TFX's cache from finding outputs that are gone."""
        if self._store:
            self._store.mark_removed(outputs)

    def note(self, run_id: str, **outcome: Any) -> None:
        """Logs that a run has begun; or how it ended, if it has no Pusher to say so."""
        self._logs[-1].note(run_id, outcome)

    def run_ids(self) -> list[str]:
        return [run_id for log in self._logs for run_id in log.run_ids()]

    def runs(self) -> list[RunRecord]:
        """Lists all runs, oldest first."""
        return self._read(self.run_ids())

    def run(self, run_id: str) -> RunRecord:
        """Finds a run by its id, or by a beginning or an end that only it has."""
        known = self.run_ids()
        found = [record for record in known if record == run_id] or [
            record for record in known if run_id and (record.startswith(run_id) or record.endswith(run_id))
        ]
        if len(found) != 1:
            offer = suggestion(run_id, (found or known)[-5:]) if known else ""
            finding = "fits several runs" if found else "is not a run"
            raise InputError(f"{run_id} {finding} in {self.workdir.root}. {offer}\n`maskline runs` lists them.")
        return self._read(found)[0]

    def run_of(self, name: str) -> RunRecord:
        """Finds a run by its id, or by a version whose model it trained."""
        trained = {str(release.version): release.run_id for release in self.releases() if release.run_id}
        return self.run(trained.get(name, name))

    def origin_of(self, record: RunRecord) -> RunRecord:
        """Gives the run that trained this run's model. That is another one if this run was unchanged."""
        if record.status == "unchanged":
            run_id = next((release.run_id for release in self.releases() if release.version == record.version), None)
            if run_id and run_id in self.run_ids():
                return self.run(run_id)
        return record

    def _read(self, run_ids: list[str]) -> list[RunRecord]:
        pushes = {release.run_id: release for release in self.releases() if release.action == "push"}
        wanted = set(run_ids)
        runs = [run for log in self._logs for run in log.read([name for name in log.run_ids() if name in wanted])]
        return [self._record(run, pushes.get(run.run_id)) for run in runs]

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
        record.difference = upgrades.completed_difference(record.difference)
        if record.status == "interrupted" and self._logs[-1].is_running(run.run_id):
            record.status = "running"
        folders = (self.workdir.runs / run.run_id, record.outputs.get(("Report", "report")))
        pages = [folder / REPORT_FILE for folder in folders if folder]
        record.report = next((str(page) for page in pages if page.exists()), None)
        return record


def lineage_of(history: History, version: int | None = None) -> dict[str, Any]:
    """Says where a version came from; by default, the live one."""
    serving, releases = history.workdir.serving, history.releases()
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
    planned = json.loads((job / JOB_FILE).read_bytes()) if job and (job / JOB_FILE).exists() else None
    evaluation = ("metrics", "baseline", "baseline_metrics", "reference", "reasons", "warnings")
    return entry(release) | {
        **{name: verdict.get("provenance", {}).get(name) for name in ("data_digest", "config", "code")},
        "pairs": len(now) if now else None,
        "plan": planned and {key: planned["plan"][key] for key in ("model", "train", "runtime", "seed")},
        "plan_reasons": planned and dict(planned["reasons"]),
        "evaluation": {name: verdict.get(name) for name in evaluation} | {"difference": run and run.difference}
        if verdict
        else None,
        "report": run and run.report,
        "changes": changes(before, now) if before and now else None,
        "history": [entry(release) for release in releases],
    }


def _run_of(history: History, release: Release | None) -> RunRecord | None:
    """Finds the run that trained a release. A model that came from elsewhere has none."""
    try:
        return history.run(release.run_id) if release and release.run_id else None
    except InputError:
        return None


def _inventory(run: RunRecord | None) -> list[Entry] | None:
    folder = run and run.outputs.get(("Ingest", "inventory"))
    return read_inventory(folder) if folder and (folder / INVENTORY_FILE).exists() else None
