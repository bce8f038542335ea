"""Every use of a name that TFX or Beam doesn't promise to keep. Tests pin each on both stacks."""

import bz2
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import apache_beam as beam
from apache_beam.internal import cloudpickle_pickler, pickler
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.worker import statecache, statesampler
from apache_beam.transforms import core, userstate
from tfx.components.example_gen import write_split
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.dsl.components.base.base_executor import BaseExecutor
from tfx_bsl.coders import batch_util

from maskline.components.record_sink import write_records
from maskline.modules.environment import RUN_VARIABLE

BATCH_BYTES = 4 * 2**20
BATCH_RECORDS = 32


def beam_pipeline(executor: BaseBeamExecutor) -> beam.Pipeline:
    return executor._make_beam_pipeline()


def scratch_folder(executor: BaseExecutor) -> str:
    return executor._get_tmp_dir()


def run_id(executor: BaseExecutor) -> str | None:
    """Kubeflow's entry point gives none, so there the task's wrapper sets a variable."""
    return (executor._context and executor._context.pipeline_run_id) or os.environ.get(RUN_VARIABLE)


def _remembered(function: Callable[..., Any], key_of: Callable[..., Any]) -> Callable[..., Any]:
    """A key of None remembers nothing."""
    answers: dict[Any, tuple[Any, Any]] = {}  # holding the arguments keeps their ids unique

    def remembering(*arguments: Any) -> Any:
        if (key := key_of(*arguments)) is None:
            return function(*arguments)
        if key not in answers:
            answers[key] = arguments, function(*arguments)
        return answers[key][1]

    return remembering


@contextmanager
def quick_beam_graphs() -> Iterator[None]:
    """Spares each step the seconds that Beam spends on inspecting its own graph. Only for workers in this process."""
    arguments_of = _remembered(core.get_function_args_defaults, lambda method: getattr(method, "__func__", None))
    roundtrip = pickler.roundtrip

    def plain_class(dofn: beam.DoFn) -> type | None:
        return None if any(map(inspect.ismethod, vars(dofn).values())) else type(dofn)

    def unpacked(pickle: bytes) -> bytes:
        return bz2.decompress(pickle) if pickle.startswith(b"BZh") else pickle

    replacements = [
        # A view shares its values with the options.
        (PipelineOptions, "view_as", _remembered(PipelineOptions.view_as, lambda options, kind: (id(options), kind))),
        (core, "get_function_args_defaults", lambda method: tuple(map(list, arguments_of(method)))),
        (userstate, "get_dofn_specs", _remembered(userstate.get_dofn_specs, plain_class)),
        # The copy of a DoFn is thrown away, and a worker here has every module already.
        (pickler, "roundtrip", lambda value: value if isinstance(value, beam.DoFn) else roundtrip(value)),
        (cloudpickle, "_find_imported_submodules", lambda *_: []),
        # Every function in a graph would go through bzip2, and back.
        (cloudpickle_pickler, "bz2", SimpleNamespace(compress=lambda pickle, **_: pickle, decompress=unpacked)),
        # Weighing a side input visits every loaded module, and ours are all small.
        (statecache, "get_deep_size", lambda *values: sum(map(sys.getsizeof, values))),
        # Each stage would end by waiting up to 200 ms for the thread that samples its timings.
        (statesampler, "StateSampler", partial(statesampler.StateSampler, sampling_period_ms=10)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield


# The stock executors have no settings for these, so defaults are swapped while they build their Beam graphs.


@contextmanager
def bounded_batches() -> Iterator[None]:
    """Batches would grow to 1,000 records, whatever their size."""

    def by_bytes(batch_size: int | None, element_size_fn: Any = len) -> dict[str, Any]:
        return {
            "min_batch_size": BATCH_BYTES,
            "max_batch_size": BATCH_BYTES,
            "element_size_fn": lambda record: max(element_size_fn(record), BATCH_BYTES // BATCH_RECORDS),
        }

    with mock.patch.object(batch_util, "GetBatchElementsKwargs", by_bytes):
        yield


@contextmanager
def streamed_records() -> Iterator[None]:
    """ExampleGen would shuffle each split in memory, unseeded, and both it and Transform would gzip pixels."""

    @beam.ptransform_fn
    def write_in_order(examples: beam.PCollection, folder: str, *_: Any) -> beam.PCollection:
        return examples | beam.ParDo(write_split.MaybeSerialize()) | write_records(f"{folder}/records")

    with (
        mock.patch.object(write_split, "WriteSplit", write_in_order),
        mock.patch.object(beam.io, "WriteToTFRecord", lambda prefix, **_: write_records(prefix)),
    ):
        yield
