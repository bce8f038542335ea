from unittest import mock

import apache_beam as beam
import pytest
import tensorflow as tf
from apache_beam.internal import cloudpickle_pickler
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.transforms import core, userstate
from tfx.components.example_gen import write_split
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx_bsl.coders import batch_util

from maskline.components import tfx_internals
from maskline.components.ingest import IngestExecutor
from maskline.pipeline.beam_options import beam_options


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    """TFX's executors parse the command line, and would trip over pytest's `-v`."""
    monkeypatch.setattr("sys.argv", ["test"])


def executor(folder):
    options = beam_options()
    return IngestExecutor(
        BaseBeamExecutor.Context(beam_pipeline_args=options, tmp_dir=str(folder), unique_id="7", pipeline_run_id="r")
    )


def test_the_context_of_an_executor_is_reached(tmp_path):
    assert tfx_internals.run_id(executor(tmp_path)) == "r"
    assert tfx_internals.scratch_folder(executor(tmp_path)).startswith(str(tmp_path))
    assert type(tfx_internals.beam_pipeline(executor(tmp_path)).runner).__name__ == "FnApiRunner"


def test_batches_are_bounded_by_bytes_and_by_count(tmp_path):
    with tfx_internals.bounded_batches(), tfx_internals.beam_pipeline(executor(tmp_path)) as pipeline:
        for name, size, count in (("large", 2**20, 12), ("small", 10, 96)):
            records = pipeline | f"{name} records" >> beam.Create([b"x" * size] * count)
            sizes = records | f"{name} batches" >> batch_util.BatchRecords(None, None) | name >> beam.Map(len)
            sizes | f"write {name}" >> beam.io.WriteToText(str(tmp_path / name), shard_name_template="")
    assert (tmp_path / "large").read_text().split() == ["4"] * 3
    assert (tmp_path / "small").read_text().split() == ["32"] * 3


def test_records_keep_their_order_and_are_not_compressed(tmp_path):
    records = [bytes([index]) * 1000 for index in range(50)]
    with tfx_internals.streamed_records(), tfx_internals.beam_pipeline(executor(tmp_path)) as pipeline:
        (pipeline | beam.Create(records, reshuffle=False) | write_split.WriteSplit(str(tmp_path / "out"), 0, {}))
    (file,) = (tmp_path / "out").iterdir()
    assert list(tf.data.TFRecordDataset(str(file), "GZIP").as_numpy_iterator()) == records
    assert file.stat().st_size > 50_000


def test_beam_reads_options_and_signatures_once_and_gets_the_same_answers():
    class Scale(beam.DoFn):
        def process(self, number, factor=3):
            yield number * factor

    options = PipelineOptions([])
    plain = core.get_function_arguments(Scale(), "process")
    with tfx_internals.quick_beam_graphs(), mock.patch.object(core, "get_signature", wraps=core.get_signature) as read:
        assert [core.get_function_arguments(Scale(), "process") for _ in range(3)] == [plain] * 3
        assert read.call_count == 1
        assert options.view_as(StandardOptions) is options.view_as(StandardOptions)
        options.view_as(StandardOptions).streaming = True
    assert options.view_as(StandardOptions).streaming


def test_pickles_are_not_compressed_and_earlier_ones_still_load():
    value = {"zeros": bytes(10_000)}
    earlier = cloudpickle_pickler.dumps(value)
    with tfx_internals.quick_beam_graphs():
        plain = cloudpickle_pickler.dumps(value)
        assert [cloudpickle_pickler.loads(pickle) for pickle in (earlier, plain)] == [value] * 2
    assert len(earlier) < 1000 < len(plain)


def test_a_quick_graph_gives_the_same_results_and_still_sees_state(tmp_path):
    class Stateful(beam.DoFn):
        def process(self, item, seen=beam.DoFn.StateParam(userstate.BagStateSpec("seen", beam.coders.VarIntCoder()))):  # noqa: B008
            yield item

    with tfx_internals.quick_beam_graphs():
        assert [userstate.is_stateful_dofn(dofn) for dofn in (Stateful(), beam.DoFn(), Stateful())] == [
            True,
            False,
            True,
        ]
        with tfx_internals.beam_pipeline(executor(tmp_path)) as pipeline:
            factor = beam.pvalue.AsSingleton(pipeline | "factor" >> beam.Create([3]))
            total = pipeline | beam.Create([1, 2]) | beam.Map(lambda a, b: a * b, factor) | beam.CombineGlobally(sum)
            total | beam.io.WriteToText(str(tmp_path / "total"), shard_name_template="")
    assert (tmp_path / "total").read_text() == "9\n"
