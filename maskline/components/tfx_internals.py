"""Every use of a name that TFX or Beam doesn't promise to keep. Tests pin each on both stacks."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms import core
from tfx.components.example_gen import write_split
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.dsl.components.base.base_executor import BaseExecutor
from tfx_bsl.coders import batch_util

from maskline.components.record_sink import write_records

BATCH_BYTES = 4 * 2**20
BATCH_RECORDS = 32


def beam_pipeline(executor: BaseBeamExecutor) -> beam.Pipeline:
    return executor._make_beam_pipeline()


def scratch_folder(executor: BaseExecutor) -> str:
    return executor._get_tmp_dir()


def run_id(executor: BaseExecutor) -> str | None:
    return executor._context and executor._context.pipeline_run_id


@contextmanager
def quick_beam_graphs() -> Iterator[None]:
    """For each transform, Beam would parse its options again and read every method's signature again."""
    view_as, arguments_of = PipelineOptions.view_as, core.get_function_args_defaults
    views: dict[tuple[int, type], tuple[PipelineOptions, Any]] = {}  # holding the options keeps their id unique
    arguments: dict[Any, Any] = {}

    def kept_view(options: PipelineOptions, kind: type) -> Any:
        if (id(options), kind) not in views:  # a view shares its values with the options
            views[id(options), kind] = options, view_as(options, kind)
        return views[id(options), kind][1]

    def kept_arguments(method: Any) -> Any:
        if not inspect.ismethod(method):
            return arguments_of(method)
        if method.__func__ not in arguments:
            arguments[method.__func__] = arguments_of(method)
        return tuple(map(list, arguments[method.__func__]))

    with (
        mock.patch.object(PipelineOptions, "view_as", kept_view),
        mock.patch.object(core, "get_function_args_defaults", kept_arguments),
    ):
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
