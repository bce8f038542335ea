"""Scores each new checkpoint of a run on the validation split, from a second process."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from maskline.modules.config.user_code import import_functions
from maskline.modules.errors import InputError
from maskline.modules.training.checkpoints import list_checkpoints, read_checkpoint, read_frozen
from maskline.modules.training.input.batches import Share, training_records
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import FINISHED_FILE, JOB_FILE, Job
from maskline.modules.training.tracking import Trackers
from maskline.modules.training.validation.validator import Validator

_POLL = 0.5


def wait_for_job(training: Path, timeout: float, run_is_under_way: Callable[[], bool]) -> Job:
    """The job that trains now; with no run under way, the latest."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        latest = max(training.glob(f"*/{JOB_FILE}"), key=lambda path: path.stat().st_mtime, default=None)
        if latest and not (run_is_under_way() and latest.with_name(FINISHED_FILE).exists()):
            return Job.model_validate_json(latest.read_bytes())
        time.sleep(_POLL)
    raise InputError(
        f"No training began in {training.parent} within {timeout:g} s, so there is no checkpoint to score.\n"
        "Start `maskline run` with the same --workdir in another terminal, or raise --timeout."
    )


def score_checkpoints(job: Job, timeout: float) -> Iterator[dict[str, Any]]:
    """Ends with training, when the run starts to train on the validation images, or after `timeout` idle seconds."""
    import_functions(job.plan)
    validate = Validator(job, training_records(job, Share()), Records(job, job.validation_files, training=False))
    trackers = Trackers(job, active=True, log_file="continuous.jsonl")
    deadline = time.monotonic() + timeout
    looked_at = None
    try:
        while time.monotonic() < deadline:
            finished = Path(job.path(FINISHED_FILE)).exists()
            newest = list_checkpoints(job.path("checkpoints"))[-1:]
            checkpoint = read_checkpoint(newest[0]) if newest and newest != looked_at else None
            looked_at = newest
            if checkpoint and checkpoint.state.trains_on_validation(job.plan.train):
                return
            if checkpoint and checkpoint.state.step:
                metrics = validate(read_frozen(job.path("checkpoints")) | checkpoint.current_weights)
                trackers.record("continuous", checkpoint.state.step, metrics, validate.sample)
                yield {"step": checkpoint.state.step, "metrics": metrics}
                deadline = time.monotonic() + timeout
            if finished:
                return
            time.sleep(_POLL)
    finally:
        trackers.close("FINISHED")
