"""Where runs and releases are logged: in ML Metadata on one machine, and in the workdir's files on a cluster.

A cluster's steps share no database, only that folder. Commands read both logs through `History`.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import ml_metadata as mlmd
from ml_metadata.proto import metadata_store_pb2 as schema

from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError
from maskline.modules.files import digest, write_atomically
from maskline.modules.mounts import mounted
from maskline.modules.releases import upgrades
from maskline.modules.releases.serving_folder import Release
from maskline.pipeline.metadata.store import open_store
from maskline.pipeline.steps import PIPELINE_NAME, STEPS
from maskline.pipeline.workdir import Workdir

StepState = Literal["running", "complete", "cached", "failed"]


@dataclass(frozen=True)
class Output:
    path: Path
    properties: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LoggedRun:
    run_id: str
    started: str
    states: dict[str, StepState] = field(default_factory=dict)  # by step
    outputs: dict[tuple[str, str], Output] = field(default_factory=dict)  # by step and name
    errors: dict[str, str] = field(default_factory=dict)  # by step, where they were kept
    warnings: list[str] = field(default_factory=list)  # that no terminal showed
    outcome: dict[str, Any] = field(default_factory=dict)  # as `note` was told


def release_name(release: Release) -> str:
    return f"{release.version} {release.time}".strip()  # a version that was deleted by hand comes round again


RUN_TYPE = "pipeline_run"  # TFX's own context type, so that runs launched without our commands show too
RELEASE_TYPE = "release"
_STATES: dict[int, StepState] = {
    schema.Execution.COMPLETE: "complete",
    schema.Execution.CACHED: "cached",
    schema.Execution.FAILED: "failed",
}


class StoreLog:
    """Uses ML Metadata's plain client, since TFX takes many seconds to import."""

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
        """Stores an execution from the Trainer's model to the served folder, in one transaction."""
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


RESULT_FILE = "result.json"
_OUTCOME_FILE = "outcome.json"


class StepOutput(Stored):
    place: str  # a path from the workdir; or the platform's address, for what lies outside
    properties: dict[str, Any] = {}


class StepRecord(Stored):
    started: float = 0.0  # in seconds since 1970
    state: StepState = "running"
    seconds: float = 0.0
    outputs: dict[str, StepOutput] = {}
    warnings: list[str] = []
    error: str = ""
    bad_input: bool = False


def step_file(run_id: str, step: str) -> str:
    """Gives the path of a step's record inside the workdir."""
    return f"runs/{run_id}/steps/{step}.json"


class FolderLog:
    def __init__(self, workdir: Workdir) -> None:
        self._workdir, self._releases = workdir, workdir.root / "releases"

    def write_step(self, run_id: str, step: str, record: StepRecord) -> None:
        write_atomically(self._workdir.root / step_file(run_id, step), record.model_dump_json())

    def steps(self, run_id: str, wanted: Collection[str] = STEPS) -> dict[str, StepRecord]:
        found = {step: _read(self._workdir.root / step_file(run_id, step)) for step in wanted}
        return {step: StepRecord.model_validate(fields) for step, fields in found.items() if fields}

    def _started(self, run_id: str) -> float | None:
        if first := self.steps(run_id, STEPS[:1]):
            return first[STEPS[0]].started
        with suppress(OSError):
            return (self._workdir.runs / run_id / RESULT_FILE).stat().st_mtime
        return None

    def run_ids(self) -> list[str]:
        starts = {folder.name: self._started(folder.name) for folder in self._workdir.runs.glob("*")}
        return [run_id for _, run_id in sorted((started, run_id) for run_id, started in starts.items() if started)]

    def is_running(self, run_id: str) -> bool:
        return run_id in self._workdir.turns.holders()

    def note(self, run_id: str, outcome: dict[str, Any]) -> None:
        write_atomically(self._workdir.runs / run_id / _OUTCOME_FILE, json.dumps(outcome))

    def outcome(self, run_id: str) -> dict[str, Any]:
        return _read(self._workdir.runs / run_id / _OUTCOME_FILE)

    def read(self, run_ids: list[str]) -> list[LoggedRun]:
        return [self._from_steps(run_id) or self._from_result(run_id) for run_id in run_ids]

    def _from_steps(self, run_id: str) -> LoggedRun | None:
        if not (steps := self.steps(run_id)):
            return None
        outputs = {
            (step, key): Output(self._workdir.root / mounted(output.place), output.properties)
            for step, record in steps.items()
            for key, output in record.outputs.items()
        }
        return LoggedRun(
            run_id,
            _as_text(min(record.started for record in steps.values())),
            {step: record.state for step, record in steps.items()},
            outputs,
            {step: record.error for step, record in steps.items() if record.error},
            list(dict.fromkeys(warning for record in steps.values() for warning in record.warnings)),
            self.outcome(run_id),
        )

    def _from_result(self, run_id: str) -> LoggedRun:
        folders, verdict, outcome = upgrades.cluster_run(_read(self._workdir.runs / run_id / RESULT_FILE))
        outputs = {
            ("Trainer", "model"): Output(folders["model"]),
            ("Gate", "blessing"): Output(folders["blessing"], {"verdict": verdict} if verdict else {}),
        }
        return LoggedRun(run_id, _as_text(self._started(run_id) or 0), outputs=outputs, outcome=outcome)

    def releases(self) -> list[Release]:
        return [Release.model_validate(_read(path)) for path in self._releases.glob("*.json")]

    def add_release(self, release: Release) -> None:
        name = f"{release.version}-{digest(release_name(release))[:8]}.json"
        write_atomically(self._releases / name, json.dumps(release.brief()))


def _as_text(time: float) -> str:
    return datetime.fromtimestamp(int(time), timezone.utc).isoformat()


def _read(path: Path) -> dict[str, Any]:
    """Reads a JSON file of the history. A missing one counts as empty."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise InputError(
            f"{path} is damaged. It is a part of the history, and no served model needs it.\n"
            "Restore it from a backup, or delete it."
        ) from error
