"""Builds any architecture into a network from normalised images of any size to float32 logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.models.decoders import light_unet
from maskline.modules.models.layers import CropLike, Enlarge, FromOneLogit, PadToMultiple
from maskline.modules.models.parts import Parts
from maskline.modules.models.published import ORIGINAL, TINY, nvidia, xception
from maskline.modules.models.unet import unet
from maskline.modules.preprocessing.geometry import PADDING, Padding

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Architecture:
    body: Callable[[keras.KerasTensor, Parts], keras.KerasTensor]
    head_size: int = 1
    one_logit: bool = False  # for two classes


ARCHITECTURES = {
    "unet": Architecture(unet),
    "xception": Architecture(xception, head_size=3),
    "nvidia-tiny": Architecture(partial(nvidia, TINY), one_logit=True),
    "nvidia-original": Architecture(partial(nvidia, ORIGINAL), one_logit=True),
}


def build_network(
    config: ModelConfig,
    channels: int,
    classes: int,
    precision: str = "float32",
    coarse: bool = False,
    padding: Padding = PADDING,
) -> keras.Model:
    """`config` is planned. `coarse` leaves the logits at its output_stride, rounded up, for the loss.

    To rebuild a stored model, give the `padding` of its card.
    """
    architecture, parts = ARCHITECTURES[config.architecture], Parts(config, padding)
    if config.has_encoder:
        architecture = Architecture(light_unet)
    stride = config.output_stride or 1
    one_logit = architecture.one_logit and classes == 2
    keras.config.set_dtype_policy("float32" if precision == "float32" else f"mixed_{precision}")
    try:
        image = keras.Input((None, None, channels), dtype="float32", name="image")
        features = PadToMultiple(config.stride, name="pad")(image) if padding == "zeros" else image
        if parts.axis == 1:
            features = keras.layers.Permute((3, 1, 2), name="to_channels_first")(features)
        logits = parts.conv(
            architecture.body(features, parts), 1 if one_logit else classes, architecture.head_size, "head"
        )
        if parts.axis == 1:
            logits = keras.layers.Permute((2, 3, 1), name="to_channels_last")(logits)
        if one_logit:
            logits = FromOneLogit(name="two_logits")(logits)
        if stride > 1 and coarse:
            logits = keras.layers.Identity(name="to_float32", dtype="float32")(logits)
        else:
            logits = Enlarge(stride, name="enlarge", dtype="float32")(logits) if stride > 1 else logits
            logits = CropLike(name="crop", dtype="float32")([logits, image])
        return keras.Model(image, logits, name=config.architecture.replace("-", "_"))
    finally:
        keras.config.set_dtype_policy("float32")


def named_weights(network: keras.Model) -> dict[str, keras.Variable]:
    """By names that are the same in every layout, precision and release, as checkpoints and exports store them.

    A layer that holds other layers has several weights of one name. Those after the first are numbered, as in
    `block-2-kernel`: the inner layers' own names may repeat, and Keras's automatic ones differ from build to build.
    """
    named: dict[str, keras.Variable] = {}
    seen: set[int] = set()  # a weight that two layers share is stored, and trained, once
    for layer in network.layers:
        for weight in (weight for weight in layer.weights if id(weight) not in seen):
            name, number = f"{layer.name}-{weight.name}", 1
            while name in named:
                number += 1
                name = f"{layer.name}-{number}-{weight.name}"
            named[name] = weight
            seen.add(id(weight))
    return named


def set_weights(network: keras.Model, weights: Weights) -> None:
    for name, variable in named_weights(network).items():
        variable.value.assign(weights[name].reshape(variable.shape))  # PReLU's shape follows the layout
