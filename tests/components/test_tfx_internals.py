from pathlib import Path

import apache_beam as beam
import pytest
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from tfx.components.example_gen import write_split
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx_bsl.coders import batch_util

from maskline.components import tfx_internals
from maskline.components.ingest import IngestExecutor
from maskline.pipeline.beam_options import beam_options
from tests.samples import save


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


def test_the_graph_of_a_transform_is_written_without_renaming_a_folder(tmp_path, monkeypatch):
    monkeypatch.delattr(tf.io.gfile, "rename")
    save(tmp_path / "made/variables/variables.index", "content")
    metadata = tft.DatasetMetadata.from_feature_spec({"a": tf.io.FixedLenFeature([], tf.int64)})
    with tfx_internals.graph_copied_into_place(), tfx_internals.beam_pipeline(executor(tmp_path)) as pipeline:
        (pipeline | beam.Create([str(tmp_path / "made")]), metadata) | tft_beam.WriteTransformFn(str(tmp_path / "out"))
    written = tft.TFTransformOutput(str(tmp_path / "out"))
    assert list(written.transformed_feature_spec()) == ["a"]
    assert Path(written.transform_savedmodel_dir, "variables/variables.index").read_text() == "content"


def test_the_defaults_come_back_even_after_a_failure():
    def defaults():
        return batch_util.GetBatchElementsKwargs, write_split.WriteSplit, beam.io.WriteToTFRecord

    before = defaults()
    with pytest.raises(KeyError), tfx_internals.bounded_batches(), tfx_internals.streamed_records():
        assert not set(defaults()) & set(before)
        raise KeyError
    assert defaults() == before
