"""Real exported models that need no training."""

import keras
import numpy as np

from maskline import load_model
from maskline.modules.data.description import ClassInfo
from maskline.modules.preprocessing.geometry import Geometry
from maskline.modules.serving.card import Card, Normalisation
from maskline.modules.serving.export import export_model


def exported(folder, channels=3, dtype="uint8", middle=128, kernel_value=1, **fields):
    """A model that gives class 1 where the last channel is above the middle."""
    image = keras.Input((None, None, channels))
    network = keras.Model(image, keras.layers.Conv2D(2, 1, use_bias=False)(image))
    kernel = np.zeros((1, 1, channels, 2), np.float32)
    kernel[..., -1, 1] = kernel_value
    network.set_weights([kernel])
    card = Card(
        classes=[ClassInfo(name="dark", value=0), ClassInfo(name="light", value=255)],
        background=0,
        ignored_values=[],
        channels=channels,
        dtype=dtype,
        geometry=Geometry(height=32, width=40),
        normalisation=Normalisation(mean=[middle + 0.5] * channels, deviation=[10] * channels),
        fingerprint="",
        data_digest="",
    )
    export_model(network, card.model_copy(update=fields), str(folder))
    return load_model(folder)
