"""The serving folder: numbered versions, of which the highest is live."""

import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

RELEASE_FILE = "assets.extra/release.json"


class LiveModelChangedError(Exception):
    """Another model went live after this one was compared."""


def versions(serving: Path) -> list[int]:
    names = os.listdir(serving) if serving.is_dir() else []
    return sorted(int(name) for name in names if name.isascii() and name.isdigit() and (serving / name).is_dir())


def live_version(serving: Path) -> int | None:
    return max(versions(serving), default=None)


def read_release(model: Path) -> dict[str, Any]:
    path = model / RELEASE_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def publish(staged: Path, serving: Path, baseline: int | None, release: dict[str, Any]) -> int:
    """Moves a model, staged on the same file system, to the next version, if `baseline` is still live."""
    serving.mkdir(parents=True, exist_ok=True)
    with FileLock(serving.with_name(f".{serving.name}.lock")):
        live = live_version(serving)
        if live != baseline:
            raise LiveModelChangedError(
                f"Version {live} went live during this run, and the model was not compared with it. Run again."
            )
        version = (live or 0) + 1
        record = {**release, "version": version, "baseline": baseline}
        (staged / RELEASE_FILE).write_text(json.dumps(record, indent=2))
        for path in (staged, *staged.rglob("*")):
            _flush(path)  # or a power cut could leave a renamed folder of empty files
        staged.rename(serving / str(version))
        _flush(serving)
    return version


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
