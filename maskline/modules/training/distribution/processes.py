"""A worker process as its launcher sees it, on this machine or over ssh."""

import json
import os
import queue
import shlex
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.environment import worker_environment
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Event, Listener
from maskline.modules.training.distribution.worker import MARK

_LOG_LINES = 12


def failure_of(rank: int, finding: str, log: Path | None) -> RunError:
    """Says which worker, and shows the end of its log."""
    if log is None or not log.exists():
        return RunError(f"Worker {rank} {finding}.")
    lines = [line[:300] for line in log.read_text(errors="replace").splitlines() if line.strip()]
    return RunError(
        "\n    ".join([f"Worker {rank} {finding}. The end of {log}:", *(lines[-_LOG_LINES:] or ["(empty)"])])
    )


class WorkerProcess:
    def __init__(self, rank: int, host: str | None, runtime: RuntimeConfig, log: Path) -> None:
        self.rank, self.host, self._log, self._timeout = rank, host, log, runtime.start_timeout
        self.hello: Event | None = None
        self.outcome: Event | None = None
        self._events, self._heard = queue.Queue[Event](), time.monotonic()
        self._sending = threading.Lock()

        command = [sys.executable, "-m", "maskline.modules.training.distribution.worker"]
        if host:
            variables = [f"{name}={value}" for name, value in worker_environment().items()]
            command = [
                *shlex.split(runtime.ssh_command),
                host,
                f"cd / && exec env {shlex.join([*variables, *command])}",
            ]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as errors:
            try:
                self._process = subprocess.Popen(
                    command,
                    cwd=log.parent,
                    env={**os.environ, **worker_environment()},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    start_new_session=True,  # or Ctrl-C would end ssh before the worker has saved
                )
            except FileNotFoundError as error:
                raise InputError(f"{command[0]} is not installed.\nInstall it, or set runtime.ssh_command.") from error
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(MARK.encode()) and line.endswith(b"\n"):
                self._heard = time.monotonic()
                self._events.put(json.loads(line[len(MARK) :]))

    def send(self, message: dict[str, Any] | str) -> None:
        """From a thread, as a worker that hangs would block the pipe, and with it the watch on that worker."""

        def write() -> None:
            assert self._process.stdin
            with self._sending, suppress(OSError, ValueError):
                self._process.stdin.write(f"{message if isinstance(message, str) else json.dumps(message)}\n".encode())
                self._process.stdin.flush()

        threading.Thread(target=write, daemon=True).start()

    def relay(self, listener: Listener) -> None:
        while not self._events.empty():
            event = self._events.get()
            if event["kind"] == "hello":
                self.hello = event
            elif event["kind"] in ("finished", "stopped", "failed"):
                self.outcome = event
            elif event["kind"] != "heartbeat":
                listener(event)

    def lost(self) -> RunError | None:
        """The error, if the process has ended or has fallen silent."""
        place = f"on {self.host} " if self.host else ""
        if (status := self._process.poll()) is not None:
            how = "was killed, perhaps for lack of memory" if status == -9 else f"ended with status {status}"
            return failure_of(self.rank, place + (how if self.hello else f"did not start (status {status})"), self._log)
        if time.monotonic() - self._heard > self._timeout:
            how = "has been silent for" if self.hello else "did not start within"
            return failure_of(self.rank, f"{place}{how} {self._timeout:g} s (runtime.start_timeout)", self._log)
        return None

    def failure(self) -> Exception | None:
        """The error that the worker itself reported."""
        if not self.outcome or self.outcome["kind"] != "failed":
            return None
        if message := self.outcome["message"]:
            return InputError(message) if self.outcome["bad_input"] else RunError(message)
        return failure_of(self.rank, "failed", self._log)

    def end(self) -> None:
        """Killing ssh closes the far end's standard input, and that ends the worker."""
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
