"""Starts a job's workers, and watches them until the model is exported or one of them fails."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from maskline.modules.config.hosts import own_hosts, parameter_server_count
from maskline.modules.config.passwords import reveal, variables_in
from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.events import Listener
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.processes import WorkerProcess
from maskline.modules.training.job import Job

_TICK = 0.05
_GRACE = 2.0  # seconds for the worker that caused a failure to be found among those that it took down


def worker_log(job: Job, rank: int) -> Path:
    return Path(job.path(f"worker-{rank}.log"))


def _variables(runtime: RuntimeConfig) -> dict[str, str]:
    """They go through the worker's pipe, as passwords must be on no command line."""
    own = {name: reveal(value) for name, value in runtime.environment.items()} | variables_in(runtime.mlflow or "")
    return ({"CUDA_VISIBLE_DEVICES": "-1"} if runtime.gpus == 0 else {}) | own


def launch(job: Job, listener: Listener, member: tuple[Cluster, int] | None = None) -> None:
    """Starts every worker; or, as one `member` of a cluster that someone else started, only that rank's."""
    runtime = job.plan.runtime
    hosts = {member[1]: None} if member else dict(enumerate(own_hosts(runtime)))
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
    """While workers run, SIGTERM and Ctrl-C ask them to save and stop."""
    stop = threading.Event()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
