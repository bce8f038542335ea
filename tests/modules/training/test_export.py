"""A failure to make the ONNX file never costs the trained model."""

from pathlib import Path

import keras
import onnx
import pytest

from maskline import load_model
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.exports.saved_model import export_model
from maskline.modules.files import write_atomically
from maskline.modules.training.export import add_onnx, write_onnx
from maskline.modules.training.job import UNCHECKED_ONNX_FILE
from tests.exports import threshold_network
from tests.jobs import job_in
from tests.samples import photo


@pytest.fixture
def job(tmp_path):
    job = job_in(tmp_path)
    export_model(threshold_network(), job.card, job.export_folder)
    return job


def only_warning(job, notes):
    with pytest.warns(UserWarning, match="TensorFlow runs the model"):
        model = load_model(job.export_folder)
    assert model(photo(0)).mask.any()
    (note,) = notes
    assert note["kind"] == "warning"
    return note["text"]


def test_a_sound_network_gets_its_file(job):
    notes = []
    write_onnx(job, threshold_network())
    add_onnx(job, notes.append)
    assert (notes, load_model(job.export_folder).runtime) == ([], "onnxruntime")


@pytest.mark.parametrize("writer", ["refuses", "crashes"])
def test_what_our_writer_leaves_goes_to_the_library_and_if_that_is_slow_it_is_a_warning(job, writer):
    write_atomically(job.path(UNCHECKED_ONNX_FILE), to_onnx(threshold_network(), job.card))  # left by an earlier start
    image, notes = keras.Input((None, None, 3)), []
    unbuilt = keras.Sequential([keras.layers.Conv2D(2, 1)])
    write_onnx(job, keras.Model(image, keras.layers.Softmax()(image)) if writer == "refuses" else unbuilt)
    add_onnx(job, notes.append, seconds=0.01)
    assert "with tf2onnx" in notes[0]["text"] and "did not finish within" in only_warning(job, notes[1:])


def test_a_graph_that_loads_but_fails_on_an_image_is_a_warning(job):
    graph, notes = onnx.load_from_string(to_onnx(threshold_network(), job.card)), []
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2  # the batch
    write_atomically(job.path(UNCHECKED_ONNX_FILE), graph.SerializeToString())
    add_onnx(job, notes.append)
    assert "fails when it is run on an image" in only_warning(job, notes)
    assert not Path(job.path(UNCHECKED_ONNX_FILE)).exists()
