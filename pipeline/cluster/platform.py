"""What Vertex and Kubeflow have in common."""

from dataclasses import dataclass, field
from typing import Any, Protocol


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
