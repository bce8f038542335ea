"""The history of runs, in ML Metadata, through its plain client: TFX takes many seconds to import."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

import ml_metadata as mlmd
from ml_metadata.proto import metadata_store_pb2 as schema

from maskline.pipeline.workdir import Workdir

PIPELINE_NAME = "maskline"
STEPS = (
    "Ingest",
    "ImportExampleGen",
    "StatisticsGen",
    "SchemaGen",
    "ExampleValidator",
    "Transform",
    "Trainer",
    "LiveModel",
    "Evaluator",
    "Gate",
    "Pusher",
)
_RUN_TYPE = "pipeline_run"  # TFX's own context type, so that runs launched without our commands show too


@dataclass
class RunRecord:
    run_id: str
    started: str
    status: str  # pushed, rejected, unchanged, trained, failed, interrupted or running
    version: int | None = None
    baseline: int | None = None
    reasons: list[str] = field(default_factory=list)
    metrics: dict[str, Any] | None = None
    baseline_metrics: dict[str, Any] | None = None
    candidate: str | None = None  # the folder of the model that the run trained
    training: str | None = None  # the folder of its plan and its log
    cached_steps: list[str] = field(default_factory=list)


class Lineage:
    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir
        connection = schema.ConnectionConfig()
        connection.sqlite.filename_uri = str(workdir.plain_root() / workdir.metadata.name)
        connection.sqlite.connection_mode = schema.SqliteMetadataSourceConfig.READWRITE_OPENCREATE
        self._store = mlmd.MetadataStore(connection)

    def record_outcome(self, run_id: str, **outcome: Any) -> None:
        """For a run that has no Pusher to say how it ended: one that was unchanged, or that only trained."""
        type_id = self._store.put_context_type(schema.ContextType(name=_RUN_TYPE), can_omit_fields=True)
        known = self._store.get_context_by_type_and_name(_RUN_TYPE, run_id)
        context = known or schema.Context(type_id=type_id, name=run_id)
        context.custom_properties["outcome"].string_value = json.dumps(outcome)
        self._store.put_contexts([context])

    def run(self, run_id: str) -> RunRecord:
        return self._read(self._store.get_context_by_type_and_name(_RUN_TYPE, run_id))

    def runs(self) -> list[RunRecord]:
        """Oldest first."""
        contexts = sorted(self._store.get_contexts_by_type(_RUN_TYPE), key=lambda context: context.id)
        records = [self._read(context) for context in contexts]
        if records and records[-1].status == "interrupted" and self._workdir.is_busy():
            records[-1].status = "running"
        return records

    def _read(self, context: schema.Context) -> RunRecord:
        started = datetime.fromtimestamp(context.create_time_since_epoch // 1000, timezone.utc).isoformat()
        executions = {self._step_of(item): item for item in self._store.get_executions_by_context(context.id)}
        states = {step: execution.last_known_state for step, execution in executions.items()}
        failed = [step for step in STEPS if states.get(step) == schema.Execution.FAILED]
        record = RunRecord(context.name, started, "failed" if failed else "interrupted")
        record.reasons = [f"{step} failed." for step in failed]
        record.cached_steps = [step for step in STEPS if states.get(step) == schema.Execution.CACHED]
        if model := self._output(executions.get("Trainer"), "model"):
            record.candidate = f"{model.uri}/Format-Serving"
        if model_run := self._output(executions.get("Trainer"), "model_run"):
            record.training = model_run.uri
        if blessing := self._output(executions.get("Gate"), "blessing"):
            verdict = json.loads(blessing.custom_properties["verdict"].string_value)
            record.metrics, record.baseline_metrics = verdict["metrics"], verdict["baseline_metrics"]
            record.baseline, record.reasons = verdict["baseline"], record.reasons + verdict["reasons"]
        if push := self._output(executions.get("Pusher"), "pushed_model"):
            properties = push.custom_properties
            record.status = "pushed" if properties["pushed"].int_value else "rejected"
            record.version = int(properties["pushed_version"].string_value or 0) or None
            record.reasons += [properties["refusal"].string_value] if "refusal" in properties else []
        if "outcome" in context.custom_properties:
            record = replace(record, **json.loads(context.custom_properties["outcome"].string_value))
        return record

    def _step_of(self, execution: schema.Execution) -> str:
        names = (context.name for context in self._store.get_contexts_by_execution(execution.id))
        return next((name.partition(".")[2] for name in names if name.startswith(f"{PIPELINE_NAME}.")), "")

    def _output(self, execution: schema.Execution | None, key: str) -> schema.Artifact | None:
        for event in self._store.get_events_by_execution_ids([execution.id]) if execution else ():
            if event.type == schema.Event.OUTPUT and event.path.steps[0].key == key:
                return self._store.get_artifacts_by_id([event.artifact_id])[0]
        return None
