"""Runs one of Maskline's modules as a child process, and explains how such a process died."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from maskline.modules.environment import child_environment

_SHOWN_LINES, _LINE_LENGTH = 12, 300


class ChildError(Exception):
    """A child process failed. The message says how, as in `ended with status 7`."""

    def __init__(self, finding: str, output: bytes | None, errors: bytes | None) -> None:
        super().__init__(finding)
        self.output, self.errors = (output or b"").decode(errors="replace").strip(), last_lines(errors or b"")


def python_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def start(
    command: Sequence[str], log: Path, variables: Mapping[str, str], output: int | None = None
) -> subprocess.Popen[bytes]:
    """Starts a child in the log's folder, where no file of the user's can shadow a module.

    The child must end when its standard input closes, so that it can't outlive us. It has a session of its own, so
    that Ctrl-C reaches only us, and we can let it save first. Its `output` goes to the log by default.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as errors:
        return subprocess.Popen(
            command,
            cwd=log.parent,
            env={**os.environ, **child_environment(), **variables},
            stdin=subprocess.PIPE,
            stdout=errors if output is None else output,
            stderr=errors,
            start_new_session=True,
        )


def run_to_end(
    command: Sequence[str], seconds: float | None, given: bytes = b"", variables: Mapping[str, str] = {}
) -> None:
    """Runs a child with `given` as its input. Raises ChildError if it fails, or takes longer than `seconds`."""
    environment = {"PYTHONFAULTHANDLER": "1", **os.environ, **child_environment(), **variables}
    try:
        done = subprocess.run(command, input=given, cwd="/", env=environment, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        raise ChildError(f"did not finish within {error.timeout:g} s", None, error.stderr) from error
    if done.returncode:
        raise ChildError(describe_exit(done.returncode), done.stdout, done.stderr)


def describe_exit(status: int) -> str:
    """Gives words that follow the process's name."""
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory"
    return f"crashed with the signal {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"


def last_lines(log: bytes) -> list[str]:
    """Gives the end of a log. A crash in native code, or a failed import, is explained nowhere else."""
    return [line[:_LINE_LENGTH] for line in log.decode(errors="replace").splitlines() if line.strip()][-_SHOWN_LINES:]
