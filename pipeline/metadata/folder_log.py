"""The log of a cluster's runs and releases, as files in the workdir. Its steps share no database, only that folder."""

import json
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE, Verdict
from maskline.modules.evaluation.metrics import headline
from maskline.modules.files import digest, write_atomically
from maskline.modules.mounts import mounted
from maskline.modules.releases.serving_folder import Release
from maskline.pipeline.metadata.logs import LoggedRun, Output, StepState, release_name
from maskline.pipeline.steps import STEPS
from maskline.pipeline.workdir import Workdir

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
    """From the workdir."""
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
        """The first release's steps logged nothing, and its last step only the result."""
        stored = _read(self._workdir.runs / run_id / RESULT_FILE)
        result, origin, properties = stored["result"], stored["origin"], {}
        blessing = Path(mounted(origin["blessing"]))
        with suppress(OSError):  # Kubeflow keeps it in its own store
            verdict = Verdict.model_validate_json((blessing / VERDICT_FILE).read_bytes())
            properties["verdict"] = verdict.brief().model_dump_json()
        outputs = {
            ("Trainer", "model"): Output(Path(mounted(origin["model"]))),
            ("Gate", "blessing"): Output(blessing, properties),
        }
        outcome = {
            name: result[name] for name in ("status", "version", "baseline", "reasons", "warnings", "difference")
        }
        outcome |= {name: headline(result[name]) for name in ("metrics", "baseline_metrics")}
        outcome["fingerprint"] = origin["fingerprint"]
        return LoggedRun(run_id, _as_text(self._started(run_id) or 0), outputs=outputs, outcome=outcome)

    def releases(self) -> list[Release]:
        return [Release.model_validate(_read(path)) for path in self._releases.glob("*.json")]

    def add_release(self, release: Release) -> None:
        name = f"{release.version}-{digest(release_name(release))[:8]}.json"
        write_atomically(self._releases / name, json.dumps(release.brief()))

    def mark_removed(self, outputs: Collection[Path]) -> None:
        """A cluster's runs have no cache that could find them."""


def _as_text(time: float) -> str:
    return datetime.fromtimestamp(int(time), timezone.utc).isoformat()


def _read(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise InputError(
            f"{path} is damaged. It is a part of the history, and no served model needs it.\n"
            "Restore it from a backup, or delete it."
        ) from error
