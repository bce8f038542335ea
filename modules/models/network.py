"""Builds any architecture, or a user's own, into a network from normalised images to logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import keras
import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.user_code import failure_of, users_function
from maskline.modules.errors import InputError
from maskline.modules.models.architectures import (
    ORIGINAL,
    TINY,
    ByStride,
    light_decoder,
    nvidia,
    pixel_path_decoder,
    unet,
    xception,
)
from maskline.modules.models.encoder_parts import EncoderParts
from maskline.modules.models.encoders import FINE, PREFIX, USERS_STRIDE, coarsest_stride, encoder_named
from maskline.modules.models.layers import ChannelsFirst, CropLike, Enlarge, FromOneLogit, PadToMultiple, Parts
from maskline.modules.preprocessing.geometry import PADDING, Padding

_CONTRACT = (
    "It must return a Keras model from [batch, height, width, channels] to logits of that height and width, one for "
    "each class. Begin the model with keras.Input((None, None, channels)), and end it without a softmax."
)

Weights = dict[str, np.ndarray]
FEATURES_TYPE = "bfloat16"  # of an encoder that runs only once: half the disk, and the range of float32


def users_network(name: str, channels: int, classes: int) -> keras.Model:
    """Wraps a user's network so that it takes any size. Theirs is given only sides that halve evenly."""
    image = keras.Input((None, None, channels), dtype="float32", name="image")
    padded = PadToMultiple(USERS_STRIDE, name="pad")(image)
    logits = _users_model(name, channels, classes)(padded)
    return keras.Model(image, CropLike(name="crop", dtype="float32")([logits, image]), name="custom")


def require_sound_network(name: str, channels: int, classes: int) -> None:
    """Tries it on one image, so that a mistake stops the run before it trains."""
    model, shape = _users_model(name, channels, classes), (2, 2 * USERS_STRIDE, 3 * USERS_STRIDE)
    if any(side for tensor in getattr(model, "inputs", None) or () for side in tensor.shape[1:3]):
        raise InputError(f"{name} takes images of only one size, {model.inputs[0].shape[1:3]}.\n{_CONTRACT}")
    try:
        logits = np.asarray(model(np.random.default_rng(0).normal(size=(*shape, channels)).astype(np.float32)))
    except Exception as error:  # whatever their layers raise
        raise failure_of(name, f"fails on images of the shape {(*shape, channels)}", error) from error
    if logits.shape != (*shape, classes):
        raise InputError(f"{name} gives the shape {logits.shape}, where {(*shape, classes)} is needed.\n{_CONTRACT}")
    if logits.min() >= 0 and np.allclose(logits.sum(-1), 1, atol=1e-4):
        raise InputError(f"{name} gives probabilities, not logits.\n{_CONTRACT}")


def _users_model(name: str, channels: int, classes: int) -> keras.Model:
    function = users_function(name)
    try:
        model = function(channels, classes)
        if isinstance(model, keras.Model) and not model.built:
            model(keras.Input((None, None, channels)))
    except Exception as error:  # whatever their function raises
        raise failure_of(name, f"fails for {channels} channels and {classes} classes", error) from error
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} returned {type(model).__name__}, which is not a model of Keras 3.\n{_CONTRACT}")
    model.name = "own"  # weights are stored under it, and Keras's automatic names differ from build to build
    return model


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
    encoded: bool = False,
) -> keras.Model:
    """Builds the planned network. `coarse` leaves the logits at its output_stride, rounded up, for the loss.

    To rebuild a stored model, give the `padding` of its card. With `encoded`, the encoder is left out: the input is
    then a dictionary of the `image` and of what `build_encoder` gives for it.
    """
    with _computing_in(precision):
        if config.architecture not in ARCHITECTURES:
            return users_network(config.architecture, channels, classes)
        architecture, parts = ARCHITECTURES[config.architecture], Parts(config, padding)
        stride, one_logit = config.stride, architecture.one_logit and classes == 2
        inputs = image = keras.Input((None, None, channels), dtype="float32", name="image")
        features = PadToMultiple(coarsest_stride(config), name="pad")(image) if padding == "zeros" else image
        features = _in_own_layout(features, parts, "to_channels_first")
        if encoded:
            widths = encoder_named(config.encoder).channels_by_stride(config.stages)
            given = {
                level: keras.Input((None, None, width), dtype=FEATURES_TYPE, name=features_name(level))
                for level, width in widths.items()
            }
            inputs = {"image": image} | {tensor.name: tensor for tensor in given.values()}
            by_stride = {
                level: _in_own_layout(tensor, parts, f"{tensor.name}_first") for level, tensor in given.items()
            }
            features = pixel_path_decoder(features, by_stride, parts)
        elif config.has_encoder:
            decoder = pixel_path_decoder if config.pixel_path else light_decoder
            features = decoder(features, _encode(features, parts), parts)
        else:
            features = architecture.body(features, parts)
        logits = parts.conv(features, 1 if one_logit else classes, architecture.head_size, "head")
        if parts.axis == 1:
            logits = keras.layers.Permute((2, 3, 1), name="to_channels_last")(logits)
        if one_logit:
            logits = FromOneLogit(name="two_logits")(logits)
        if stride > 1 and coarse:
            logits = keras.layers.Identity(name="to_float32", dtype="float32")(logits)
        else:
            logits = Enlarge(stride, name="enlarge", dtype="float32")(logits) if stride > 1 else logits
            logits = CropLike(name="crop", dtype="float32")([logits, image])
        return keras.Model(inputs, logits, name=config.architecture.replace("-", "_"))


def build_encoder(config: ModelConfig, channels: int, precision: str = "float32") -> keras.Model:
    """Builds the model from normalised images to their features, each [batch, height, width, channels], by name."""
    with _computing_in(precision):
        image = keras.Input((None, None, channels), dtype="float32", name="image")
        by_stride = _encode(image, Parts(config.model_copy(update={"compute_layout": "nhwc"}), PADDING))
        return keras.Model(image, {features_name(stride): features for stride, features in by_stride.items()})


def deepest_features(network: keras.Model) -> keras.KerasTensor | None:
    """Finds the last output of the encoder, or of the bottleneck, in one of our own networks."""
    layers = [layer for layer in network.layers if layer.name.startswith((PREFIX, "bottleneck"))]
    layers = [layer for layer in layers if not layer.name.startswith(PREFIX + FINE)]
    return layers[-1].output if layers else None


def features_name(stride: int) -> str:
    return f"features_{stride}"


def _encode(image: keras.KerasTensor, parts: Parts) -> ByStride:
    encoder = encoder_named(parts.config.encoder)
    stages, stem = encoder.build(image, EncoderParts(parts))
    by_stride = {} if stem is None or parts.config.pixel_path else {2: stem}
    if encoder.fine:
        fine, first = encoder_named(encoder.fine.encoder), parts.config.model_copy(update={"encoder_stages": 1})
        fine_parts = EncoderParts(replace(parts, config=first), prefix=f"{PREFIX}{FINE}_")
        by_stride[fine.strides[0]] = fine.build(image, fine_parts).stages[0]
    for stride in dict.fromkeys(encoder.strides[: len(stages)]):
        at_stride = [features for features, its in zip(stages, encoder.strides, strict=False) if its == stride]
        by_stride[stride] = (
            keras.layers.Concatenate(parts.axis, name=f"{PREFIX}{stride}")(at_stride) if at_stride[1:] else at_stride[0]
        )
    return by_stride


def _in_own_layout(x: keras.KerasTensor, parts: Parts, name: str) -> keras.KerasTensor:
    return ChannelsFirst(name=name)(x) if parts.axis == 1 else x


@contextmanager
def _computing_in(precision: str) -> Iterator[None]:
    keras.config.set_dtype_policy("float32" if precision == "float32" else f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def all_layers(network: keras.Model) -> Iterator[keras.layers.Layer]:
    """Lists the layers, also those of the models inside it."""
    for layer in network.layers:
        yield from all_layers(layer) if isinstance(layer, keras.Model) else [layer]


def named_weights(network: keras.Model) -> dict[str, keras.Variable]:
    """Lists the weights by names that are the same in every layout, precision and release, as checkpoints and exports
    store them.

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
