"""How a network takes an image whose sides don't halve evenly, in every format."""

import json

import numpy as np
import pytest

from maskline import load_config, load_model
from maskline.modules.config.model import ModelConfig
from maskline.modules.conversion.converter import checked_export, make_export, rebuilt_network, to_litert
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.exports.card import CARD_FILE
from maskline.modules.exports.saved_model import prepare
from maskline.modules.inference.model import StoredModel
from maskline.modules.inference.predictor import at_working_size
from maskline.modules.inference.scenes import Scene
from maskline.modules.models.layers import PadToMultiple
from maskline.modules.models.network import named_weights, set_weights
from maskline.modules.planning.resolution import geometry_of
from maskline.modules.training.validation.validator import plain_network
from tests.exports import TILES, card_for, exported, random_network
from tests.jobs import job_in
from tests.modules.conversion.test_converter import CLASSES, labelled
from tests.samples import photo

pytestmark = pytest.mark.integration

NETWORKS = [
    {},
    {"upsampling": "bilinear"},
    {"architecture": "xception"},
    {"architecture": "nvidia-tiny"},
    {"encoder": "resnet18", "depth": None, "encoder_stages": 2, "output_stride": 2},
]


@pytest.mark.parametrize("options", NETWORKS, ids=str)
def test_without_padding_nothing_shifts_and_even_sizes_give_what_they_gave(options):
    padded, plain = (random_network(padding=padding, **options) for padding in ("zeros", "none"))
    images = np.random.default_rng(0).normal(size=(1, 272, 16, 3)).astype(np.float32)
    expected = padded(images).numpy()
    close = {"atol": 1e-4 * np.abs(expected).max()}
    np.testing.assert_allclose(plain(images), expected, **close)
    np.testing.assert_allclose(plain(images[:, :257])[:, :32], expected[:, :32], **close)  # odd at every level


@pytest.mark.parametrize(
    ("settings", "size", "expected"),
    [
        ({"scale": 0.5, "depth": 4}, (277, 500), (144, 256)),
        ({"scale": 0.5, "depth": 2}, (277, 500), (140, 248)),
        ({"scale": 0.5, "encoder": "resnet18", "encoder_stages": 4}, (277, 100), (128, 50)),
        ({"scale": 0.5, "depth": 4}, (1, 62), (1, 31)),
        ({"scale": 1, "depth": 4}, (277, 500), (277, 500)),
    ],
)
def test_an_image_that_is_scaled_anyway_gets_sides_that_halve_evenly(settings, size, expected):
    geometry, image = geometry_of(ModelConfig(tile_size=768, **settings)), photo(0, size)
    card = card_for(geometry=geometry)
    assert prepare(image.astype(np.float32), card).shape[:2] == expected
    assert at_working_size(Scene.of(Raster(image), card), geometry).size == expected


def darkening_detector(padding):
    """A U-Net that marks each dark pixel, and those beside it."""
    network = random_network(padding=padding, depth=5, width=1, normalisation="none")
    weights = {name: np.zeros(weight.shape, np.float32) for name, weight in named_weights(network).items()}
    weights["down0_conv1-kernel"][1, 1, 0], weights["down0_conv1-bias"][0] = -1, 1  # dark pixels
    weights["down0_conv2-kernel"][:] = 1  # and their neighbours
    weights["up0_conv1-kernel"][1, 1, 1] = weights["up0_conv2-kernel"][1, 1] = 1  # through the skip connection
    weights["head-kernel"][..., 1], weights["head-bias"][0] = 1, 0.5
    set_weights(network, weights)
    return network


@pytest.mark.parametrize("padding", ["none", "zeros"])
def test_only_zeros_draw_defects_along_the_edges_of_a_bright_clean_part(tmp_path, padding):
    fields = {"classes": CLASSES, "geometry": TILES, "padding": padding}
    saved = exported(tmp_path / "model", network=darkening_detector(padding), **fields)
    (tmp_path / "lite").write_bytes(checked_export(to_litert(saved), "litert", saved, [Raster(photo(0))]).content)
    models = [load_model(saved.path, runtime=runtime) for runtime in ("tensorflow", "onnxruntime", "openvino")]
    models.append(load_model(tmp_path / "lite"))
    for size in ((1, 1), (2, 45), (358, 1201)):
        expected = np.zeros(size, np.uint8)
        expected[-1] = expected[:, -1] = padding == "zeros"
        for model in models:
            np.testing.assert_array_equal(model(np.full((*size, 3), 230, np.uint8)).mask, expected, model.runtime)


def test_a_new_model_does_not_pad_and_its_card_says_so(tmp_path):
    job = job_in(tmp_path)
    network = plain_network(job)
    assert job.card.padding == "none" and not any(isinstance(layer, PadToMultiple) for layer in network.layers)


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
