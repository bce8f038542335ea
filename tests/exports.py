"""Real exported models that need no training, and the check of a trained one's formats."""

import keras
import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.conversion.converter import checked_export
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import ClassInfo
from maskline.modules.exports.card import Card, Normalisation
from maskline.modules.exports.export_file import ONNX_FILE
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.exports.saved_model import export_model
from maskline.modules.inference.runtimes import SavedModel
from maskline.modules.models.network import build_network
from maskline.modules.preprocessing.geometry import PADDING, Geometry
from tests.samples import command_json, photo

TILES = Geometry(mode="tiles", height=96, width=96, overlap=32)


def card_for(channels=3, dtype="uint8", middle=128, **fields):
    usual = {
        "classes": [ClassInfo(name="dark", value=0), ClassInfo(name="light", value=255)],
        "background": 0,
        "ignored_values": [],
        "geometry": Geometry(height=32, width=40),
        "normalisation": Normalisation(mean=[middle + 0.5] * channels, deviation=[10] * channels),
        "padding": PADDING,
        "fingerprint": "",
        "data_digest": "",
    }
    return Card(channels=channels, dtype=dtype, **usual | fields)


def threshold_network(channels=3, kernel_value=1):
    """It gives class 1 where the last channel is above the middle."""
    image = keras.Input((None, None, channels))
    network = keras.Model(image, keras.layers.Conv2D(2, 1, use_bias=False)(image))
    kernel = np.zeros((1, 1, channels, 2), np.float32)
    kernel[..., -1, 1] = kernel_value
    network.set_weights([kernel])
    return network


def random_network(channels=3, classes=2, padding=PADDING, **options):
    keras.utils.set_random_seed(0)
    network = build_network(ModelConfig(**{"depth": 2, "width": 4, **options}), channels, classes, padding=padding)
    return with_random_weights(network)


def with_random_weights(network):
    """Biases and statistics are drawn too, so that a translation which drops one is seen."""
    random = np.random.default_rng(0)
    for weight in network.weights:
        if "kernel" not in weight.name:
            weight.assign(weight.numpy() + random.uniform(-0.2, 0.2, weight.shape))
    return network


def exported(folder, channels=3, dtype="uint8", middle=128, kernel_value=1, network=None, onnx=True, **fields):
    """As the Trainer leaves a model. Gives the SavedModel."""
    network, card = network or threshold_network(channels, kernel_value), card_for(channels, dtype, middle, **fields)
    export_model(network, card, str(folder))
    model = SavedModel(folder)
    if onnx:
        image = Raster(np.atleast_3d(photo("check", channels=channels).astype(int) + middle - 128).astype(dtype))
        (folder / ONNX_FILE).write_bytes(checked_export(to_onnx(network, card), "onnx", model, [image]).content)
    return model


def assert_every_format_passes(workdir, data):
    scores = {}
    for kind in ("onnx", "onnx-int8", "litert"):
        file = workdir.parent / f"exported-{kind}"
        result = command_json("export", "--format", kind, "--out", file, "--workdir", workdir)
        assert (result["status"], result["bytes"]) == ("exported", file.stat().st_size)
        assert result["speedup"] > 0 if kind == "onnx-int8" else result["differing_share"] <= 0.001
        scores[kind] = command_json("evaluate", "--data", data, "--model", file, "--workdir", workdir)["metrics"][
            "miou"
        ]
    served = command_json("lineage", "--workdir", workdir)["evaluation"]["metrics"]["miou"]
    assert max(abs(scores[kind] - served) for kind in ("onnx", "litert")) <= 0.002
    assert scores["onnx-int8"] > served - 0.03
