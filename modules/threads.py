"""Work in threads, for libraries that release the interpreter's lock."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_FIRST_CALLS = threading.Lock()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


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
