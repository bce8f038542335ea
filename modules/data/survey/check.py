"""Surveys a data set on this machine, on all its cores. Pairs that an earlier run decoded are only hashed."""

import gc
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, fields
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import xxhash

from maskline.modules import events, methods
from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding.masks import MaskFile
from maskline.modules.data.decoding.pair_facts import Facts, inspect
from maskline.modules.data.decoding.rasters import UnreadableError, read_image_file
from maskline.modules.data.decoding.volumes import MaskSlice
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.problems import Problem, set_problem
from maskline.modules.data.survey.aggregation import aggregate
from maskline.modules.data.survey.discovery import FoundSource, fetch_sources, read_sources
from maskline.modules.data.survey.samples import Survey
from maskline.modules.data.survey.splits import NO_HISTORY, DataHistory
from maskline.modules.environment import usable_cores
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Listener, ignore
from maskline.modules.files import digest

_DECODERS = ("pillow", "imagecodecs", "tifffile")


def _key(pair: Pair) -> str | None:
    """Digests a pair's files. Drawn shapes rest on more than a file, so they have no key; nor has an unreadable
    file."""
    if (cut := pair.in_volume) and isinstance(pair.mask, MaskSlice):
        grids = [
            (stack.axes, stack.reversed_axes, stack.sides) for stack in (*cut.volume.stacks, *pair.mask.volume.stacks)
        ]
        return digest([cut.digest.hex(), pair.mask.stack_digest.hex(), cut.slicing.model_dump(), grids])[:32]
    if cut or not isinstance(pair.mask, MaskFile | None):
        return None
    files = [pair.image, *pair.more_channels, pair.mask.path if pair.mask else None]
    try:
        return digest([file and xxhash.xxh3_128_hexdigest(read_image_file(Path(file))) for file in files])[:32]
    except UnreadableError:
        return None


class FactsCache:
    def __init__(self, file: Path) -> None:
        """Opens the cache. It starts empty if its file is missing, damaged or from another method."""
        self._readers = digest([methods.READING, [field.name for field in fields(Facts)], *map(version, _DECODERS)])
        self._facts: dict[str, Facts] = {}
        self.changed = False
        with suppress(OSError, ValueError):
            seal, _, body = file.read_text("ascii").partition("\n")
            if seal == digest([self._readers, body]):
                self._facts = {key: _decoded(values) for key, values in json.loads(body).items()}

    def of(self, pair: Pair) -> Facts | None:
        return self._facts.get(_key(pair) or "") if self._facts else None

    def findings(
        self, pairs: list[Pair], inspect: Callable[[list[Pair]], Iterable[Facts | Problem]]
    ) -> list[Facts | Problem]:
        """Inspects only the pairs that are new, and forgets those that are gone."""
        keys = list(map(_key, pairs))
        found: dict[int, Facts | Problem] = {at: self._facts[key] for at, key in enumerate(keys) if key in self._facts}
        before, self._facts = self._facts.keys(), {key: self._facts[key] for key in keys if key in self._facts}
        new = [at for at in range(len(pairs)) if at not in found]
        for at, finding in zip(new, inspect([pairs[at] for at in new]), strict=True):
            found[at] = finding
            if (key := keys[at]) and isinstance(finding, Facts) and key == _key(pairs[at]):  # not changed meanwhile
                self._facts[key] = finding
        self.changed = self._facts.keys() != before
        return [found[at] for at in range(len(pairs))]

    def as_text(self) -> str:
        body = json.dumps({key: astuple(facts) for key, facts in self._facts.items()}, default=_encoded)
        return f"{digest([self._readers, body])}\n{body}"


def _encoded(value: bytes | np.generic) -> object:
    return [value.hex()] if isinstance(value, bytes) else value.item()


def _decoded(values: list) -> Facts:
    return Facts(*(bytes.fromhex(*value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]


def check(
    config: DataConfig,
    listener: Listener = ignore,
    history: DataHistory = NO_HISTORY,
    known: FactsCache | None = None,
) -> Survey:
    """Surveys the data. Bad data raises nothing: it is among the survey's problems."""
    places, sources = [], []
    try:
        places = fetch_sources(config, listener)
        sources = read_sources(places, config, history.slicing)
        survey = aggregate(sources, inspect_all(sources, listener, known), config, history)
    except InputError as error:
        finding, _, fix = str(error).partition("\n")
        problems = [problem for source in sources for problem in source.found.problems]
        problems.append(set_problem("the data can't be read as it is", config.all_sources[0].path, finding, fix))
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
            listener(events.progress("Reading the data", len(findings), len(pairs)))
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
    # A broken pool ends its workers with SIGTERM. With the command's handler, one could live on and hang the check.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
