"""Surveys a data set on this machine, on all its cores."""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding.pair_facts import Facts, inspect
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.problems import Problem, set_problem
from maskline.modules.data.survey.aggregation import aggregate
from maskline.modules.data.survey.discovery import FoundSource, fetch_sources, read_sources
from maskline.modules.data.survey.facts_cache import FactsCache
from maskline.modules.data.survey.samples import Survey
from maskline.modules.data.survey.splits import NO_HISTORY, DataHistory
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Listener, ignore
from maskline.modules.threads import usable_cores


def check(
    config: DataConfig,
    listener: Listener = ignore,
    history: DataHistory = NO_HISTORY,
    known: FactsCache | None = None,
) -> Survey:
    """Bad data raises nothing: it is among the survey's problems."""
    places, sources = [], []
    try:
        places = fetch_sources(config, listener)
        sources = read_sources(places, config)
        survey = aggregate(sources, inspect_all(sources, listener, known), config, history)
    except InputError as error:
        finding, _, fix = str(error).partition("\n")
        problems = [problem for source in sources for problem in source.found.problems]
        problems.append(set_problem("the data can't be read as it is", config.sources[0].path, finding, fix))
        survey = Survey([source.layout for source in sources], problems=problems)
    survey.roots, survey.discoveries = [root for _, root in places], [source.found for source in sources]
    return survey


def inspect_all(
    sources: list[FoundSource], listener: Listener = ignore, known: FactsCache | None = None
) -> list[Facts | Problem]:
    pairs = [pair for source in sources for pair in source.found.pairs]
    return known.findings(pairs, lambda new: _inspect(new, listener)) if known else _inspect(pairs, listener)


def _inspect(pairs: list[Pair], listener: Listener) -> list[Facts | Problem]:
    findings: list[Facts | Problem] = []
    try:
        for finding in _in_parallel(pairs):
            findings.append(finding)
            listener({"kind": "progress", "task": "Reading the data", "done": len(findings), "total": len(pairs)})
    except (BrokenExecutor, MemoryError) as error:
        raise RunError(
            f"Reading the data stopped at {pairs[len(findings)].image} or at a file soon after it. "
            "The process that read it was killed or crashed, most likely because the machine ran out of memory.\n"
            "Your data is unchanged. Free some memory and try again. "
            "If it stops here again, look for a very large or damaged file: cut it into tiles, or replace it."
        ) from error
    return findings


def _in_parallel(pairs: list[Pair]) -> Iterator[Facts | Problem]:
    cores = min(usable_cores(), 16)
    # Spawned workers would run the caller's script again, and forking is safe only on Linux without
    # TensorFlow. Threads are the slower fallback.
    if sys.platform == "linux" and "tensorflow" not in sys.modules and len(pairs) > 32:
        pool: Executor = ProcessPoolExecutor(cores, get_context("fork"), _start_worker)
    else:
        pool = ThreadPoolExecutor(cores)
    try:
        yield from pool.map(inspect, pairs, chunksize=16)
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    gc.freeze()  # or the collector's visits would copy the parent's pages

    # Ctrl-C is the parent's to handle, and a killed parent must leave no worker behind.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
