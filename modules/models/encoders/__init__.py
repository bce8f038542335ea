"""One module for each family of pretrained encoders. A new module here is found by itself.

It defines ENCODERS. Commands that train nothing read these modules too, so they import Keras only for type checking,
and take their layers from the `EncoderParts` that they are given.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.values import names_code
from maskline.modules.errors import InputError, suggestion

if TYPE_CHECKING:
    from keras import KerasTensor

PREFIX = "encoder_"  # then timm's name for the layer, with underscores for its dots
FINE = "fine"  # comes after PREFIX, in the layers of a FineStage
ANOMALY_PREFIX = "anomaly_"  # of the layers that compare an image with good parts
ANOMALY_ENCODER = "dinov2-small"
USERS_STRIDE = 32  # that a user's own network is taken to have
Tensors = dict[str, np.ndarray]  # by timm's names, in PyTorch's layouts


class Features(NamedTuple):
    stages: list["KerasTensor"]  # the output of each stage that is used
    stem: "KerasTensor | None" = None  # at a stride of 2


class Pin(NamedTuple):
    """The one file of weights that an encoder was tested with."""

    revision: str  # a commit of the model on the Hub
    sha256: str


class FineStage(NamedTuple):
    """Another encoder's first stage, for one whose own features are too coarse for outlines."""

    encoder: str
    layers: tuple[str, ...]  # timm's names


@dataclass(frozen=True)
class Encoder:
    name: str
    weights: str  # a model on the Hugging Face Hub
    build: Callable[..., Features]  # takes the images and an EncoderParts
    first_layer: str  # timm's name for the convolution that sees the pixels
    operations: float  # floating-point operations for each pixel of a prediction
    channels: tuple[int, int, int, int]  # of each stage's output
    pin: Pin | None = None
    strides: tuple[int, int, int, int] = (4, 8, 16, 32)
    has_stem: bool = False  # without one, the decoder needs its own path from the pixels
    # Of the 8-bit colours that it was pretrained on.
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    deviation: tuple[float, ...] = (58.395, 57.12, 57.375)
    # Of an encoder in which every pixel sees every other: its features and its cost depend on the image's size.
    largest_side: int | None = None
    adapt: Callable[[Tensors], Tensors] = dict  # where our layers are not timm's
    fine: FineStage | None = None

    def channels_by_stride(self, stages: int) -> dict[int, int]:
        """Gives the finest first. Stages of one stride are concatenated."""
        used = list(zip(self.strides, self.channels, strict=True))[:stages]
        fine = encoder_named(self.fine.encoder).channels_by_stride(1) if self.fine else {}
        return fine | {
            stride: sum(channels for stage_stride, channels in used if stage_stride == stride) for stride, _ in used
        }


def all_encoders() -> dict[str, Encoder]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {encoder.name: encoder for module in modules for encoder in module.ENCODERS}


def encoder_named(name: str | None) -> Encoder:
    encoders = all_encoders()
    if name not in encoders:
        raise InputError(
            f"model.encoder is {name!r}, which is not an encoder. {suggestion(str(name), ['none', *encoders])}"
        )
    return encoders[name]


def coarsest_stride(model: ModelConfig) -> int:
    """Gives the largest stride of a planned network's features."""
    if model.has_encoder:
        return encoder_named(model.encoder).strides[model.stages - 1]
    if names_code(model.architecture):
        return USERS_STRIDE
    return 2**model.depth if model.architecture == "unet" and model.depth else 16
