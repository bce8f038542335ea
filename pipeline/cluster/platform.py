"""What Vertex and Kubeflow have in common, and waiting for a run on either."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from maskline.modules.cloud.polling import looks
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.errors import RunError
from maskline.modules.events import Listener
from maskline.pipeline.steps import STEPS


@dataclass(frozen=True)
class Progress:
    state: str  # running, succeeded, failed or cancelled
    steps: dict[str, str] = field(default_factory=dict)  # in the same words
    error: str = ""


class Platform(Protocol):
    def submit(self, job: dict[str, Any]) -> str:
        """Gives the run's id."""

    def schedule(self, job: dict[str, Any], cron: str) -> str:
        """Replaces the schedule of the same name, and gives the new one's id."""

    def progress(self, run_id: str) -> Progress: ...

    def cancel(self, run_id: str) -> None: ...


def state_of(name: str | None) -> str:
    words = {"SUCCEEDED": "succeeded", "FAILED": "failed", "CANCELLED": "cancelled", "CANCELED": "cancelled"}
    return words.get((name or "").rpartition("_")[2], "running")


def wait_for(platform: Platform, run_id: str, cloud: CloudConfig, listener: Listener) -> bool:
    """Raises unless the run reaches a verdict. True if it then failed on purpose, as its model was rejected."""
    done: set[str] = set()
    for _ in looks(cloud.poll_interval):
        progress = platform.progress(run_id)
        for step in (step for step in STEPS if progress.steps.get(step) == "succeeded" and step not in done):
            done.add(step)
            listener({"kind": "note", "text": f"  {step} is done."})
        current = next((step for step in STEPS if step not in done), "Finishing")
        listener({"kind": "progress", "task": current, "done": len(done), "total": len(STEPS)})
        if progress.state != "running":
            break
    failed = [step for step in STEPS if progress.steps.get(step) == "failed"]
    if progress.state == "succeeded" or (failed == ["Report"] and cloud.fail_if_rejected):
        return bool(failed)
    where = f" in {', '.join(failed)}" if failed else ""
    ending = f"failed{where}" if progress.state == "failed" else "was cancelled"
    raise RunError(f"Run {run_id} {ending}. {progress.error}\nThe platform's console has each step's log.")
