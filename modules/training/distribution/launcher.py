"""Starts a job's workers, on this machine or over ssh, and watches them until the model is exported or one fails."""

import json
import queue
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from maskline.modules.config.passwords import reveal, variables_in
from maskline.modules.config.runtime import RuntimeConfig, launched_hosts, parameter_server_count
from maskline.modules.environment import worker_environment
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Listener
from maskline.modules.processes import describe_exit, last_lines, python_command, start
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.worker import MARK
from maskline.modules.training.job import Job

_TICK = 0.05
_GRACE = 2.0  # seconds for the worker that caused a failure to be found among those that it took down


def failure_of(rank: int, finding: str, log: Path | None) -> RunError:
    """Says which worker, and shows the end of its log."""
    if log is None or not log.exists():
        return RunError(f"Worker {rank} {finding}.")
    lines = last_lines(log.read_bytes()) or ["(empty)"]
    return RunError("\n    ".join([f"Worker {rank} {finding}. The end of {log}:", *lines]))


class WorkerProcess:
    def __init__(self, rank: int, host: str | None, runtime: RuntimeConfig, log: Path) -> None:
        self.rank, self.host, self._log, self._timeout = rank, host, log, runtime.start_timeout
        self.hello: dict[str, Any] | None = None
        self.outcome: dict[str, Any] | None = None
        self._events, self._heard = queue.Queue[Any](), time.monotonic()
        self._sending = threading.Lock()

        command = python_command("maskline.modules.training.distribution.worker")
        if host:
            variables = [f"{name}={value}" for name, value in worker_environment().items()]
            remote = f"cd / && exec env {shlex.join([*variables, *command])}"
            command = [*shlex.split(runtime.ssh_command), host, remote]
        try:
            self._process = start(command, log, worker_environment(), output=subprocess.PIPE)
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
        """Sends a message from a thread, as a worker that hangs would block the pipe, and with it the watch on that
        worker."""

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
        """Gives the error, if the process has ended or has fallen silent."""
        place = f"on {self.host} " if self.host else ""
        if (status := self._process.poll()) is not None:
            how = describe_exit(status) if self.hello else f"did not start (status {status})"
            return failure_of(self.rank, place + how, self._log)
        if time.monotonic() - self._heard > self._timeout:
            how = "has been silent for" if self.hello else "did not start within"
            return failure_of(self.rank, f"{place}{how} {self._timeout:g} s (runtime.start_timeout)", self._log)
        return None

    def failure(self) -> Exception | None:
        """Gives the error that the worker itself reported."""
        if not self.outcome or self.outcome["kind"] != "failed":
            return None
        if message := self.outcome["message"]:
            return InputError(message) if self.outcome["bad_input"] else RunError(message)
        return failure_of(self.rank, "failed", self._log)

    def end(self) -> None:
        """Kills the worker. Over ssh, that closes the far end's standard input, which ends it."""
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()


def worker_log(job: Job, rank: int) -> Path:
    return Path(job.path(f"worker-{rank}.log"))


def _variables(runtime: RuntimeConfig) -> dict[str, str]:
    """Gives a worker's variables. They go through its pipe, as passwords must be on no command line."""
    stated = {name: reveal(value) for name, value in runtime.environment.items()} | variables_in(runtime.mlflow or "")
    return ({"CUDA_VISIBLE_DEVICES": "-1"} if runtime.gpus == 0 else {}) | stated


def launch(job: Job, listener: Listener, member: tuple[Cluster, int] | None = None) -> None:
    """Starts every worker; or, as one `member` of a cluster that someone else started, only that rank's."""
    runtime = job.plan.runtime
    hosts = {member[1]: None} if member else dict(enumerate(launched_hosts(runtime)))
    with ExitStack() as stack:
        stop = stack.enter_context(_stop_signals())
        workers = []
        for rank, host in hosts.items():
            workers.append(WorkerProcess(rank, host, runtime, worker_log(job, rank)))
            stack.callback(workers[-1].end)
        _watch(workers, listener, stop, until=lambda: stop.is_set() or all(worker.hello for worker in workers))
        if stop.is_set():
            raise KeyboardInterrupt

        addresses = [f"{(w.host or 'localhost').rpartition('@')[2]}:{(w.hello or {})['port']}" for w in workers]
        cluster = (
            member[0]
            if member
            else Cluster(addresses=tuple(addresses), parameter_servers=parameter_server_count(runtime))
        )
        orders = {"job": job.model_dump(mode="json"), "cluster": cluster.model_dump(), "variables": _variables(runtime)}
        for worker in workers:
            worker.send(orders | {"rank": worker.rank})
        first = workers[0]
        _watch(workers, listener, stop, until=lambda: first.outcome is not None and not first.failure())
        if stop.is_set() or first.outcome == {"kind": "stopped"}:
            raise KeyboardInterrupt


def _watch(workers: list[WorkerProcess], listener: Listener, stop: threading.Event, until: Callable[[], bool]) -> None:
    told, failed_at = False, None
    while True:
        for worker in workers:
            worker.relay(listener)
        if until():
            return
        listener({"kind": "tick"})
        if lost := next(filter(None, (worker.lost() for worker in workers)), None):
            raise lost
        if failures := [failure for worker in workers if (failure := worker.failure())]:
            failed_at = failed_at or time.monotonic()
            if len(failures) == len(workers) or time.monotonic() - failed_at > _GRACE:
                raise failures[0]
        if stop.is_set() and not told:
            told = True
            for worker in workers:
                worker.send("stop")
        time.sleep(_TICK)


@contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """Makes SIGTERM and Ctrl-C ask the workers to save and stop."""
    stop = threading.Event()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
