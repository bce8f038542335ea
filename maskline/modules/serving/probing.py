"""Has a fresh process load and call a model, as a server would."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from maskline.modules.cache import plain_path
from maskline.modules.environment import child_environment
from maskline.modules.serving.card import model_digest

PUSHER_FOLLOWS = threading.Event()  # in this very process, or an early answer would be lost
_TIMEOUT = 900
_ERROR_LINES, _LINE_LENGTH = 12, 300
_SOUND: set[str] = set()  # by content, so a call made beside other work holds for a true copy
_UNDER_WAY: dict[str, Future[str | None]] = {}


class _Probe:
    """For one model. It loads TensorFlow from the moment it is made, which may be long before there is one."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "maskline.modules.serving.probe"],
            cwd="/",  # where no file of the user's can shadow a module
            env={"PYTHONFAULTHANDLER": "1", **os.environ, **child_environment()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )

    def fault_of(self, model: Path, content: str) -> str | None:
        try:
            finding, errors = self._process.communicate(json.dumps(str(plain_path(model.absolute()))), _TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return _with_errors(f"it gave no answer within {_TIMEOUT} s.", self._process.communicate()[1])
        finally:
            self.end()
        if status := self._process.returncode:
            how = "was killed, perhaps for lack of memory" if status == -9 else f"ended with status {status}"
            return _with_errors(finding.strip() or f"the process {how}.", errors)
        _SOUND.add(content)
        return None

    def end(self) -> None:
        with self._process:
            self._process.kill()


def _with_errors(finding: str, errors: str) -> str:
    """A crash in native code, or a failed import, is explained nowhere else."""
    lines = [line[:_LINE_LENGTH] for line in errors.splitlines() if line.strip()][-_ERROR_LINES:]
    return "\n    ".join([f"{finding}\nThe last lines of its error output:", *lines]) if lines else finding


@contextmanager
def probed_afterwards(model: Path) -> Iterator[None]:
    """Around the work that makes `model`. `why_unusable` then takes a good answer, and asks afresh after a bad one."""
    if not PUSHER_FOLLOWS.is_set():
        yield
        return
    probe = _Probe()
    try:
        yield
        content = model_digest(model)
    except BaseException:
        probe.end()
        raise
    _UNDER_WAY[content] = ThreadPoolExecutor(1).submit(probe.fault_of, model, content)


def why_unusable(model: Path) -> str | None:
    content = model_digest(model)
    if content in _UNDER_WAY:
        wait([_UNDER_WAY[content]])
    return None if content in _SOUND else _Probe().fault_of(model, content)
