"""What a network adds to an image whose sides don't halve evenly, in every format."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from maskline import load_config, load_model
from maskline.modules.data.rasters import Raster
from maskline.modules.exports.litert import to_litert
from maskline.modules.exports.making import checked_export, make_export
from maskline.modules.inference.stored_model import StoredModel
from maskline.modules.models.layers import CropLike, PadToMultiple
from maskline.modules.serving.card import CARD_FILE
from maskline.modules.training.initial_weights import rebuilt_network
from maskline.modules.training.inputs import Share, training_records
from maskline.modules.training.validation import Validator
from tests.exports import TILES, exported, random_network
from tests.jobs import job_in
from tests.modules.exports.test_making import CLASSES, labelled
from tests.samples import photo

SIZES = [(1, 1), (2, 45), (32, 64), (33, 31), (358, 1201)]


@pytest.mark.parametrize(("padding", "mode"), [("mirror", "symmetric"), ("zeros", "constant")])
def test_padding_is_that_of_numpy_whether_or_not_the_size_is_known(padding, mode):
    layer = PadToMultiple(32, padding)
    any_size = tf.function(layer, input_signature=[tf.TensorSpec([None, None, None, 3])])
    for height, width in SIZES:
        images = np.random.default_rng(0).normal(size=(2, height, width, 3)).astype(np.float32)
        expected = np.pad(images, [(0, 0), (0, -height % 32), (0, -width % 32), (0, 0)], mode)
        np.testing.assert_array_equal(layer(images), expected)
        np.testing.assert_array_equal(any_size(images), expected)


def darkening_detector(padding):
    """It marks a pixel if the third below it, or the third to its right, is much darker."""
    image = keras.Input((None, None, 3))
    steps = keras.layers.Conv2D(2, 4, activation="relu")
    head = keras.layers.Conv2D(2, 1, name="head")
    padded = keras.layers.ZeroPadding2D(((0, 3), (0, 3)))(PadToMultiple(32, padding)(image))
    network = keras.Model(image, CropLike()([head(steps(padded)), image]))
    kernel = np.zeros((4, 4, 3, 2))
    kernel[0, 0, 0], kernel[3, 0, 0, 0], kernel[0, 3, 0, 1] = 1, -1, -1
    steps.set_weights([kernel, np.zeros(2)])
    head.set_weights([np.array([[[[0, 1], [0, 1]]]]), np.array([2, 0])])
    return network


@pytest.mark.parametrize("padding", ["mirror", "zeros"])
def test_only_zeros_draw_defects_along_the_edges_of_a_bright_clean_part(tmp_path, padding):
    fields = {"classes": CLASSES, "geometry": TILES, "padding": padding}
    saved = exported(tmp_path / "model", network=darkening_detector(padding), **fields)
    (tmp_path / "lite").write_bytes(checked_export(to_litert(saved), "litert", saved, [Raster(photo(0))]).content)
    models = [load_model(saved.path, runtime=runtime) for runtime in ("tensorflow", "onnxruntime", "openvino")]
    models.append(load_model(tmp_path / "lite"))
    for size in ((1, 1), (2, 45), (358, 1201)):
        expected = np.zeros(size, np.uint8)
        expected[-3:] = expected[:, -3:] = padding == "zeros"
        for model in models:
            np.testing.assert_array_equal(model(np.full((*size, 3), 230, np.uint8)).mask, expected, model.runtime)


def test_a_new_model_mirrors_and_its_card_says_so(tmp_path):
    job = job_in(tmp_path)
    assert (
        job.card.padding == Validator(job, training_records(job, Share())).network.get_layer("pad").padding == "mirror"
    )


def test_a_model_whose_card_names_no_padding_is_exported_with_zeros(tmp_path):
    network = random_network(padding="zeros")
    saved = exported(tmp_path / "model", network=network, onnx=False, classes=CLASSES, geometry=TILES)
    card = json.loads((saved.path / CARD_FILE).read_bytes()) | {"network": {"depth": 2, "width": 4}}
    del card["padding"]
    (saved.path / CARD_FILE).write_text(json.dumps(card))
    image = photo(0, (17, 35))
    batch = image[None] / np.float32(255)
    assert not np.allclose(random_network()(batch), network(batch), atol=1e-3)
    np.testing.assert_array_equal(rebuilt_network(saved.path)(batch), network(batch))
    made = make_export(StoredModel.read(saved.path), "onnx", labelled(), load_config())
    (tmp_path / "file").write_bytes(made.export.content)
    expected = saved.segment(Raster(image)).probabilities
    np.testing.assert_allclose(load_model(tmp_path / "file")(image).probabilities, expected, atol=1e-4)
