"""Every use of a name that TFX or Beam doesn't promise to keep. Tests pin each on both stacks.

A patch belongs here only if it bounds memory or mends a fault.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import apache_beam as beam
import tensorflow_transform.beam as tft_beam
from tensorflow_transform import TFTransformOutput
from tfx.components.example_gen import write_split
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.dsl.components.base.base_executor import BaseExecutor
from tfx.utils import io_utils
from tfx_bsl.coders import batch_util

from maskline.components.record_files import write_records
from maskline.modules.environment import RUN_VARIABLE

BATCH_BYTES = 4 * 2**20
BATCH_RECORDS = 32


def beam_pipeline(executor: BaseBeamExecutor) -> beam.Pipeline:
    return executor._make_beam_pipeline()


def scratch_folder(executor: BaseExecutor) -> str:
    return executor._get_tmp_dir()


def run_id(executor: BaseExecutor) -> str | None:
    """Gives the run's id. Kubeflow's entry point has none, so there the task's wrapper sets a variable."""
    return (executor._context and executor._context.pipeline_run_id) or os.environ.get(RUN_VARIABLE)


# The stock executors have no settings for what follows, so a default is swapped while they build their Beam graphs.


@contextmanager
def _replaced(module: ModuleType, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


@contextmanager
def bounded_batches() -> Iterator[None]:
    """Bounds memory: batches would grow to 1,000 records, however large their images are."""

    def by_bytes(batch_size: int | None, element_size_fn: Any = len) -> dict[str, Any]:
        return {
            "min_batch_size": BATCH_BYTES,
            "max_batch_size": BATCH_BYTES,
            "element_size_fn": lambda record: max(element_size_fn(record), BATCH_BYTES // BATCH_RECORDS),
        }

    with _replaced(batch_util, "GetBatchElementsKwargs", by_bytes):
        yield


@contextmanager
def graph_copied_into_place() -> Iterator[None]:
    """Mends a fault. Transform would rename its graph's folders into place, which a mounted bucket may refuse."""

    class WriteTransformFn(tft_beam.WriteTransformFn):
        def expand(self, transform_fn: Any) -> beam.PCollection:
            (folder, metadata), path = transform_fn, self._path
            written = metadata | tft_beam.WriteMetadata(
                os.path.join(path, TFTransformOutput.TRANSFORMED_METADATA_DIR), folder.pipeline
            )
            target = os.path.join(path, TFTransformOutput.TRANSFORM_FN_DIR)
            return folder | beam.Map(_copy_after, target, beam.pvalue.AsIter(written))

    with _replaced(tft_beam, "WriteTransformFn", WriteTransformFn):
        yield


def _copy_after(folder: str, target: str, _: Any) -> None:
    io_utils.copy_dir(folder, target)


@contextmanager
def streamed_records() -> Iterator[None]:
    """Bounds memory. ExampleGen would shuffle each whole split in memory, and with no seed. Transform would compress
    its records, but training decides from the size of those files whether they fit in memory."""

    @beam.ptransform_fn
    def write_in_order(examples: beam.PCollection, folder: str, *_: Any) -> beam.PCollection:
        return examples | beam.ParDo(write_split.MaybeSerialize()) | write_records(f"{folder}/records")

    with (
        _replaced(write_split, "WriteSplit", write_in_order),
        _replaced(beam.io, "WriteToTFRecord", lambda prefix, **_: write_records(prefix)),
    ):
        yield
