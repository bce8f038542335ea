"""Work in threads, for libraries that release the interpreter's lock."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_FIRST_CALLS = threading.Lock()


def usable_cores() -> int:
    """Those that this process is pinned to, or fewer if its container has less CPU time than that."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota() + 0.5)))


@cache
def cpu_quota(groups: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """In cores: the lowest limit of this process's control groups and of those above them, in version 1 or 2."""
    limits = [math.inf]
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):  # in a container, only the last is there
            with suppress(OSError, ValueError):  # no limit is `max`, or -1
                text = " ".join((mount / controllers / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                limits += [quota / period] * (quota > 0)
    return min(limits)


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """In order. Unlike a pool's `map` it runs only a little ahead, so large results don't pile up."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def first_call_alone(function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """A native library may set itself up in its first call. OpenVINO deadlocks if two threads make that at once."""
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
