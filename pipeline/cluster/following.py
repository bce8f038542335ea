"""Follows a run on Vertex or Kubeflow to its verdict."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from maskline.modules import events
from maskline.modules.cloud.messages import Replay
from maskline.modules.cloud.vertex import poll
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Listener
from maskline.modules.mounts import mounted, why_unmounted
from maskline.pipeline.cluster.outcomes import messages_file
from maskline.pipeline.metadata.logs import RESULT_FILE, StepRecord, step_file
from maskline.pipeline.steps import STEPS, VERDICT_TASK

Reader = Callable[[str], bytes | None]  # of a file in the workdir; None if this machine can't reach it


@dataclass(frozen=True)
class RunState:
    state: str  # running, succeeded, failed or cancelled
    steps: dict[str, str] = field(default_factory=dict)  # in the same words
    error: str = ""


class Platform(Protocol):
    def submit(self, job: dict[str, Any]) -> str:
        """Gives the run's id."""

    def schedule(self, job: dict[str, Any], cron: str) -> str:
        """Replaces the schedule of the same name, and gives the new one's id."""

    def progress(self, run_id: str) -> RunState: ...

    def cancel(self, run_id: str) -> None: ...


def state_of(name: str | None) -> str:
    words = {"SUCCEEDED": "succeeded", "FAILED": "failed", "CANCELLED": "cancelled", "CANCELED": "cancelled"}
    return words.get((name or "").rpartition("_")[2], "running")


def follow(platform: Platform, run_id: str, cloud: CloudConfig, listener: Listener) -> dict[str, Any]:
    """Gives the run's result; or only its status, if the workdir is out of reach. Raises if there is no verdict."""
    workdir = cloud.shared_workdir.rstrip("/")
    read = _reader(workdir)
    progress = _wait(platform, run_id, cloud, read, listener)
    failed = [step for step in (*STEPS, VERDICT_TASK) if progress.steps.get(step) == "failed"]
    stored = read(f"runs/{run_id}/{RESULT_FILE}")
    result = json.loads(stored)["result"] if stored else None
    if progress.state == "succeeded" or failed == [VERDICT_TASK]:
        if not (result or cloud.fail_if_rejected):
            raise RunError(
                f"Run {run_id} has ended, but its verdict is in {workdir}/runs, which this machine can't read.\n"
                "Read it there. Or set cloud.fail_if_rejected=true, so that a rejected run shows as failed."
            )
        return result or {"status": "rejected" if failed else "passed"}

    record = read(step_file(run_id, failed[0])) if failed else None
    step = StepRecord.model_validate_json(record) if record else StepRecord()
    cause = step.error or progress.error
    if failed == ["Report"] and result:
        return result | {"warnings": [*result["warnings"], f"The verdict stands, but Report failed: {cause}"]}
    if step.bad_input:
        raise InputError(cause)
    ending = f"failed{' in ' * bool(failed)}{', '.join(failed)}" if progress.state == "failed" else "was cancelled"
    advice = "The platform's console has each step's log."
    if progress.steps.get("Pusher") == "succeeded":
        advice += f" The new model may be live already. To find out, run `maskline runs --workdir {workdir}`."
    raise RunError(f"Run {run_id} {ending}. {cause}\n{advice}")


def _wait(platform: Platform, run_id: str, cloud: CloudConfig, read: Reader, listener: Listener) -> RunState:
    replays = {step: Replay(listener) for step in STEPS}  # of the steps that are not yet done
    for _ in poll(cloud.poll_interval):
        progress = platform.progress(run_id)
        for step in list(replays):
            listener(events.progress(step, len(STEPS) - len(replays), len(STEPS)))
            replays[step](read(messages_file(run_id, step)))
            if progress.steps.get(step) != "succeeded":
                break
            del replays[step]
            listener(events.note(f"  {step} is done."))
        if progress.state != "running":
            break
    return progress


def _reader(workdir: str) -> Reader:
    def from_disk(name: str) -> bytes | None:
        with suppress(OSError):
            return Path(mounted(workdir), name).read_bytes()
        return None

    def from_google(name: str) -> bytes | None:
        import tensorflow as tf  # which compiling has loaded, and which needs no extra for this

        with suppress(tf.errors.OpError), tf.io.gfile.GFile(f"{workdir}/{name}", "rb") as file:
            return file.read()
        return None

    return from_google if workdir.startswith("gs://") and why_unmounted(workdir) else from_disk
