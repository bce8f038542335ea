"""Surveys a data set on this machine, on all its cores."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

from maskline.modules.config.data import DataConfig
from maskline.modules.data.discovery import FoundSource, discover
from maskline.modules.data.facts import Facts, inspect
from maskline.modules.data.pairs import Pair
from maskline.modules.data.problems import Problem
from maskline.modules.data.survey import Survey, conclude
from maskline.modules.events import Listener, ignore


def check(config: DataConfig, listener: Listener = ignore) -> Survey:
    sources = discover(config, listener)
    return conclude(sources, inspect_all(sources, listener), config)


def inspect_all(sources: list[FoundSource], listener: Listener = ignore) -> list[Facts | Problem]:
    pairs = [pair for source in sources for pair in source.found.pairs]
    findings = []
    for finding in _in_parallel(pairs):
        findings.append(finding)
        listener({"kind": "progress", "task": "Reading the data", "done": len(findings), "total": len(pairs)})
    return findings


def _in_parallel(pairs: list[Pair]) -> Iterator[Facts | Problem]:
    cores = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 16)
    # Spawned workers would run the caller's script again, and forking is safe only on Linux without
    # TensorFlow. Threads are the slower fallback.
    if sys.platform == "linux" and "tensorflow" not in sys.modules and len(pairs) > 32:
        pool: Executor = ProcessPoolExecutor(cores, get_context("fork"), _end_with_parent)
    else:
        pool = ThreadPoolExecutor(cores)
    try:
        yield from pool.map(inspect, pairs, chunksize=16)
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    """Ctrl-C is the parent's to handle, and a killed parent must leave no worker behind."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
