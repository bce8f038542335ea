"""The log of runs and releases in ML Metadata, through its plain client: TFX takes many seconds to import."""

import json
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import ml_metadata as mlmd
from ml_metadata.proto import metadata_store_pb2 as schema

from maskline.modules.releases.serving_folder import Release
from maskline.pipeline.metadata.logs import LoggedRun, Output, StepState, release_name
from maskline.pipeline.metadata.store import open_store
from maskline.pipeline.steps import PIPELINE_NAME
from maskline.pipeline.workdir import Workdir

RUN_TYPE = "pipeline_run"  # TFX's own context type, so that runs launched without our commands show too
RELEASE_TYPE = "release"
_STATES: dict[int, StepState] = {
    schema.Execution.COMPLETE: "complete",
    schema.Execution.CACHED: "cached",
    schema.Execution.FAILED: "failed",
}


class StoreLog:
    def __init__(self, workdir: Workdir, address: str | None) -> None:
        self._workdir, self.store = workdir, open_store(workdir, address)
        self._steps: dict[int, str] = {}  # by the execution's type, of which each step has its own

    def run_ids(self) -> list[str]:
        return [
            context.name
            for context in sorted(self.store.get_contexts_by_type(RUN_TYPE), key=lambda context: context.id)
        ]

    def is_running(self, run_id: str) -> bool:
        return self._workdir.is_busy() and run_id == self.run_ids()[-1]

    def note(self, run_id: str, outcome: dict[str, Any]) -> None:
        type_id = self.store.put_context_type(schema.ContextType(name=RUN_TYPE), can_omit_fields=True)
        known = self.store.get_context_by_type_and_name(RUN_TYPE, run_id)
        context = known or schema.Context(type_id=type_id, name=run_id)
        context.custom_properties["outcome"].string_value = json.dumps(outcome)
        self.store.put_contexts([context])

    def read(self, run_ids: list[str]) -> list[LoggedRun]:
        store = self.store
        contexts = [store.get_context_by_type_and_name(RUN_TYPE, run_id) for run_id in run_ids]
        executions = {context.id: store.get_executions_by_context(context.id) for context in contexts}
        ids = [execution.id for of_run in executions.values() for execution in of_run]
        events = [event for event in store.get_events_by_execution_ids(ids) if event.type == event.OUTPUT]
        artifacts = {
            artifact.id: artifact for artifact in store.get_artifacts_by_id({event.artifact_id for event in events})
        }
        outputs: dict[int, dict[str, Output]] = {}
        for event in events:
            artifact = artifacts[event.artifact_id]
            properties = {key: value.string_value for key, value in artifact.custom_properties.items()}
            output = Output(self._workdir.own_path(artifact.uri), properties)
            outputs.setdefault(event.execution_id, {})[event.path.steps[0].key] = output

        runs = []
        for context in contexts:
            steps, noted = (
                [(self._step_of(execution), execution) for execution in executions[context.id]],
                context.custom_properties,
            )
            run = LoggedRun(
                context.name,
                datetime.fromtimestamp(context.create_time_since_epoch // 1000, timezone.utc).isoformat(),
                {step: _STATES.get(execution.last_known_state, "running") for step, execution in steps},
                {(step, key): item for step, execution in steps for key, item in outputs.get(execution.id, {}).items()},
                outcome=json.loads(noted["outcome"].string_value) if "outcome" in noted else {},
            )
            runs.append(run)
        return runs

    def _step_of(self, execution: schema.Execution) -> str:
        if execution.type_id not in self._steps:
            names = [context.name.partition(".") for context in self.store.get_contexts_by_execution(execution.id)]
            steps = (step for start, _, step in names if start == PIPELINE_NAME and step)
            self._steps[execution.type_id] = next(steps, "")
        return self._steps[execution.type_id]

    def mark_removed(self, outputs: Collection[Path]) -> None:
        gone = [artifact for artifact in self.store.get_artifacts() if self._workdir.own_path(artifact.uri) in outputs]
        for artifact in gone:
            artifact.state = schema.Artifact.DELETED
        if gone:
            self.store.put_artifacts(gone)

    def releases(self) -> list[Release]:
        contexts = self.store.get_contexts_by_type(RELEASE_TYPE)
        return [Release.model_validate_json(context.custom_properties["record"].string_value) for context in contexts]

    def add_release(self, release: Release) -> None:
        with suppress(mlmd.errors.AlreadyExistsError):  # another command was quicker
            self._record(release)

    def _record(self, release: Release) -> None:
        """An execution from the Trainer's model to the served folder, in one transaction."""
        store, loosely = self.store, {"can_omit_fields": True, "can_add_fields": True}
        context = schema.Context(
            name=release_name(release), type_id=store.put_context_type(schema.ContextType(name=RELEASE_TYPE))
        )
        context.custom_properties["record"].string_value = json.dumps(release.brief())
        execution = schema.Execution(
            type_id=store.put_execution_type(schema.ExecutionType(name="maskline.Release"), **loosely),
            last_known_state=schema.Execution.COMPLETE,
        )
        execution.custom_properties["action"].string_value = release.action
        execution.custom_properties["reason"].string_value = release.reason or ""
        served = schema.Artifact(
            type_id=store.put_artifact_type(schema.ArtifactType(name="maskline.ServedModel"), **loosely),
            uri=str(self._workdir.serving / str(release.version)),
            state=schema.Artifact.LIVE,
        )
        served.custom_properties["version"].int_value = release.version
        links = [(served, schema.Event(type=schema.Event.OUTPUT))]
        for model in self._trained_models(release.run_id):
            links.append((None, schema.Event(type=schema.Event.INPUT, artifact_id=model.id)))
        store.put_execution(execution, links, [context])

    def _trained_models(self, run_id: str | None) -> list[schema.Artifact]:
        run = run_id and self.store.get_context_by_type_and_name(RUN_TYPE, run_id)
        artifacts = self.store.get_artifacts_by_context(run.id) if run else []
        return [artifact for artifact in artifacts if Path(artifact.uri).parts[-3:-1] == ("Trainer", "model")]
