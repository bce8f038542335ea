"""What the history is read from. A run on one machine logs to ML Metadata, and a cluster's to files in the workdir.

A release happens when its folder appears in the serving folder, and is copied to the log afterwards. So reading merges
the two, and the next command that writes catches up on whatever a kill left out.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from maskline.modules.releases.serving_folder import Release, last_release, note_last_release, releases_in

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


class Log(Protocol):
    def run_ids(self) -> list[str]:
        """Oldest first."""

    def read(self, run_ids: list[str]) -> list[LoggedRun]: ...

    def is_running(self, run_id: str) -> bool: ...

    def note(self, run_id: str, outcome: dict[str, Any]) -> None: ...

    def releases(self) -> list[Release]: ...

    def add_release(self, release: Release) -> None: ...

    def mark_removed(self, outputs: Collection[Path]) -> None: ...


@dataclass(frozen=True)
class JoinedLog:
    """Of a workdir that had runs on one machine before a cluster took it over."""

    earlier: Log
    later: Log

    def run_ids(self) -> list[str]:
        return [*self.earlier.run_ids(), *self.later.run_ids()]

    def read(self, run_ids: list[str]) -> list[LoggedRun]:
        first = set(self.earlier.run_ids())
        runs = self.earlier.read([run_id for run_id in run_ids if run_id in first])
        return runs + self.later.read([run_id for run_id in run_ids if run_id not in first])

    def is_running(self, run_id: str) -> bool:
        return self.later.is_running(run_id)

    def note(self, run_id: str, outcome: dict[str, Any]) -> None:
        self.later.note(run_id, outcome)

    def releases(self) -> list[Release]:
        return [*self.earlier.releases(), *self.later.releases()]

    def add_release(self, release: Release) -> None:
        self.later.add_release(release)

    def mark_removed(self, outputs: Collection[Path]) -> None:
        self.earlier.mark_removed(outputs)


def release_name(release: Release) -> str:
    return f"{release.version} {release.time}".strip()  # a version that was deleted by hand comes round again


class ReleaseLog:
    def __init__(self, log: Log, serving: Path) -> None:
        self._log, self._serving = log, serving

    def all(self) -> list[Release]:
        """Oldest first."""
        merged = {release_name(release): release for release in (*self._log.releases(), *releases_in(self._serving))}
        return sorted(merged.values(), key=lambda release: (release.version, release.time))

    def restore_last_release(self) -> None:
        """That second copy shows a deleted rollback. A kill may have lost it, and Maskline 0.1 kept none."""
        newest, last = max(self.all(), key=lambda release: release.time, default=None), last_release(self._serving)
        if newest and (last is None or last.time < newest.time):
            note_last_release(self._serving, newest)

    def catch_up(self) -> None:
        recorded = set(map(release_name, self._log.releases()))
        for release in releases_in(self._serving):
            if release_name(release) not in recorded:
                self._log.add_release(release)
