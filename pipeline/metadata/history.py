"""The history of runs, in ML Metadata, through its plain client: TFX takes many seconds to import."""

import json
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ml_metadata.proto import metadata_store_pb2 as schema

from maskline.modules.errors import InputError, suggestion
from maskline.modules.releases.serving_folder import Release
from maskline.modules.report import REPORT_FILE
from maskline.pipeline.metadata.release_log import ReleaseLog
from maskline.pipeline.metadata.store import open_store
from maskline.pipeline.steps import PIPELINE_NAME, STEPS
from maskline.pipeline.workdir import Workdir

RUN_TYPE = "pipeline_run"  # TFX's own context type, so that runs launched without our commands show too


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
        return {own.name: getattr(self, own.name) for own in fields(self) if own.name not in ("verdict", "outputs")}


class History:
    def __init__(self, workdir: Workdir, address: str | None = None) -> None:
        self.workdir, self.store = workdir, open_store(workdir, address)
        self.releases = ReleaseLog(self.store, workdir.serving)
        self.releases.restore_last_release()

    def note(self, run_id: str, **outcome: Any) -> None:
        """That a run has begun; or how it ended, if it has no Pusher to say so."""
        type_id = self.store.put_context_type(schema.ContextType(name=RUN_TYPE), can_omit_fields=True)
        known = self.store.get_context_by_type_and_name(RUN_TYPE, run_id)
        context = known or schema.Context(type_id=type_id, name=run_id)
        context.custom_properties["outcome"].string_value = json.dumps(outcome)
        self.store.put_contexts([context])

    def runs(self) -> list[RunRecord]:
        """Oldest first."""
        return self._read(self._contexts())

    def run(self, run_id: str) -> RunRecord:
        """By its id, or by a beginning or an end that only it has."""
        contexts = self._contexts()
        found = [own for own in contexts if own.name == run_id] or [
            own for own in contexts if run_id and (own.name.startswith(run_id) or own.name.endswith(run_id))
        ]
        if len(found) != 1:
            offer = suggestion(run_id, [own.name for own in found or contexts][-5:]) if contexts else ""
            finding = "fits several runs" if found else "is not a run"
            raise InputError(f"{run_id} {finding} in {self.workdir.root}. {offer}\n`maskline runs` lists them.")
        return self._read(found)[0]

    def run_of(self, name: str) -> RunRecord:
        """`name` is a run's id, or a version, which stands for the run that trained its model."""
        trained = {str(own.version): own.run_id for own in self.releases.all() if own.run_id}
        return self.run(trained.get(name, name))

    def origin_of(self, record: RunRecord) -> RunRecord:
        """For an unchanged run, the run that trained its model."""
        if record.status == "unchanged":
            run_id = next((own.run_id for own in self.releases.all() if own.version == record.version), None)
            if run_id and self.store.get_context_by_type_and_name(RUN_TYPE, run_id):
                return self.run(run_id)
        return record

    def _contexts(self) -> list[schema.Context]:
        return sorted(self.store.get_contexts_by_type(RUN_TYPE), key=lambda context: context.id)

    def _read(self, contexts: list[schema.Context]) -> list[RunRecord]:
        executions = {context.id: self.store.get_executions_by_context(context.id) for context in contexts}
        ids = [execution.id for own in executions.values() for execution in own]
        events = [event for event in self.store.get_events_by_execution_ids(ids) if event.type == event.OUTPUT]
        artifacts = {own.id: own for own in self.store.get_artifacts_by_id({event.artifact_id for event in events})}
        outputs: dict[int, dict[str, schema.Artifact]] = {}
        for event in events:
            outputs.setdefault(event.execution_id, {})[event.path.steps[0].key] = artifacts[event.artifact_id]

        steps: dict[int, str] = {}  # by the execution's type, of which each step has its own

        def step_of(execution: schema.Execution) -> str:
            if execution.type_id not in steps:
                names = [own.name.partition(".") for own in self.store.get_contexts_by_execution(execution.id)]
                steps[execution.type_id] = next(
                    (step for start, _, step in names if start == PIPELINE_NAME and step), ""
                )
            return steps[execution.type_id]

        pushes = {release.run_id: release for release in self.releases.all() if release.action == "push"}
        records = []
        for context in contexts:
            states = {step_of(own): own.last_known_state for own in executions[context.id]}
            made = {
                (step_of(own), key): item
                for own in executions[context.id]
                for key, item in outputs.get(own.id, {}).items()
            }
            records.append(self._record(context, states, made, pushes.get(context.name)))
        if records and records[-1].status == "interrupted" and self._is_running(contexts[-1]):
            records[-1].status = "running"
        return records

    def _is_running(self, context: schema.Context) -> bool:
        return self.workdir.is_busy() and context.id == self._contexts()[-1].id

    def _record(
        self,
        context: schema.Context,
        states: dict[str, int],
        made: dict[tuple[str, str], schema.Artifact],
        push: Release | None,
    ) -> RunRecord:
        started = datetime.fromtimestamp(context.create_time_since_epoch // 1000, timezone.utc).isoformat()
        failed = [step for step in STEPS if states.get(step) == schema.Execution.FAILED]
        record = RunRecord(context.name, started, "failed" if failed else "interrupted")
        record.cached_steps = [step for step in STEPS if states.get(step) == schema.Execution.CACHED]
        record.outputs = {place: self.workdir.own_path(artifact.uri) for place, artifact in made.items()}
        if blessing := made.get(("Gate", "blessing")):
            verdict = json.loads(blessing.custom_properties["verdict"].string_value)
            names = ("baseline", "reasons", "warnings", "metrics", "baseline_metrics", "difference", "fingerprint")
            shared = {name: verdict[name] for name in (*names, "decision", "advice") if name in verdict}
            record = replace(record, verdict=verdict, **shared)
        if push:  # the serving folder decides: the run may have been killed before its Pusher could say so
            record.status, record.version = "pushed", push.version
        elif record.verdict.get("unchanged"):
            record.status, record.version = "unchanged", record.baseline
        elif pushed := made.get(("Pusher", "pushed_model")):
            properties = pushed.custom_properties
            record.version = int(properties["pushed_version"].string_value or 0) or None
            record.status = "pushed" if record.version else "rejected"
            record.reasons = record.reasons + [properties[key].string_value for key in properties if key == "refusal"]
            record.decision = properties["decision"].string_value if "decision" in properties else record.decision
        (record.reasons if record.status == "failed" else record.warnings).extend(f"{step} failed." for step in failed)
        if "outcome" in context.custom_properties:
            record = replace(record, **json.loads(context.custom_properties["outcome"].string_value))
        pages = [
            folder / REPORT_FILE
            for folder in (self.workdir.runs / context.name, record.outputs.get(("Report", "report")))
            if folder
        ]
        record.report = next((str(page) for page in pages if page.exists()), None)
        return record
