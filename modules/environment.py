"""The cores and threads that a process may use, and the environment in which TensorFlow is loaded."""

import math
import os
import platform
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_FIRST_CALLS = threading.Lock()

RUN_VARIABLE = "MASKLINE_RUN_ID"
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"


def usable_cores() -> int:
    """Counts the cores that this process is pinned to, or fewer if its container has less CPU time than that."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota() + 0.5)))


@cache
def cpu_quota(groups: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """Finds the lowest limit, in cores, of this process's control groups and of those above them, in version 1 or 2."""
    limits = [math.inf]
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):  # in a container, only the last is there
            with suppress(OSError, ValueError):  # no limit is `max`, or -1
                text = " ".join((mount / controllers / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                limits += [quota / period] * (quota > 0)
    return min(limits)


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Maps in threads, in order. Unlike a pool's `map` it runs only a little ahead, so large results don't pile up."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def first_call_alone(function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """Lets only one thread make a function's first call. OpenVINO sets itself up then, and deadlocks if two do."""
    returned = threading.Event()

    def call(item: Item) -> Result:
        if not returned.is_set():
            with _FIRST_CALLS:
                if not returned.is_set():
                    result = function(item)
                    returned.set()
                    return result
        return function(item)

    return call


@cache
def cpu_has(*features: str) -> bool:
    """Says whether the processor has any of these features, by Linux's names."""
    info = Path("/proc/cpuinfo")
    return info.exists() and not set(features).isdisjoint(info.read_text().split())


def lone_images_are_slow() -> bool:
    """Says whether a batch of one image is slow here. With only AVX2, oneDNN takes ten times as long for one. It trains
    up to 1.5 times as fast as TensorFlow's own kernels, so the workers still use it."""
    return os.environ.get(_ONEDNN) == "1" and not cpu_has("avx512f")


def tensorflow_environment() -> dict[str, str]:
    """Variables for any process that loads TensorFlow. The user's own values win."""
    defaults = {"NO_GCE_CHECK": "True"}  # or Google's libraries look for a metadata server
    defaults["MLFLOW_DISABLE_TELEMETRY"] = "true"
    defaults["HF_HUB_DISABLE_TELEMETRY"] = "1"
    defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # or the pipeline's process would leave the workers no memory
    if math.isfinite(cpu_quota()):  # TensorFlow sees only which cores it is pinned to
        defaults["TF_NUM_INTRAOP_THREADS"] = str(usable_cores())
    if cpu_has("avx512f"):
        defaults[_ONEDNN] = "1"  # off by default on the older of these, yet faster there too
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {"KERAS_BACKEND": "tensorflow"}


def child_environment() -> dict[str, str]:
    """Gives a child's variables. They make it run this very copy of Maskline, installed or not."""
    home = Path(__file__).parents[2]
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    checkout = [] if home.name in ("site-packages", "dist-packages") else [str(home)]
    return tensorflow_environment() | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*checkout, *paths]))}


def worker_environment() -> dict[str, str]:
    """Gives a training worker's variables. Workers use oneDNN on any x86 processor."""
    defaults = {_ONEDNN: "1"} if platform.machine() == "x86_64" else {}
    return child_environment() | {name: os.environ.get(name, value) for name, value in defaults.items()}


@contextmanager
def tensorflow_silenced(to_train: bool = False) -> Iterator[None]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.update(worker_environment() if to_train else tensorflow_environment())
    with native_output_silenced():
        yield


@contextmanager
def native_output_silenced() -> Iterator[None]:
    """Hides what native code writes to the descriptor itself, whatever the log level."""
    sys.stderr.flush()
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as chatter:
        os.dup2(chatter.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(terminal, 2)
            os.close(terminal)
