"""The layers that every architecture is made of, as the config chooses them."""

import math
from dataclasses import dataclass
from typing import Any

import keras
from keras import KerasTensor, layers

from maskline.modules.config.model import ModelConfig
from maskline.modules.models.layers import BatchNorm, ConcatenatedReLU, CropLike
from maskline.modules.preprocessing.geometry import Padding

NORM_MOMENTUM = 0.9  # Keras's 0.99 leaves the moving statistics stale after a short run


@dataclass(frozen=True)
class Parts:
    config: ModelConfig
    padding: Padding

    @property
    def axis(self) -> int:
        """Of the channels."""
        return 1 if self.config.compute_layout == "nchw" else -1

    @property
    def layout(self) -> dict[str, str]:
        return {"data_format": "channels_first" if self.axis == 1 else "channels_last"}

    def conv(
        self, x: KerasTensor, filters: int, size: int, name: str, transposed: bool = False, **options: Any
    ) -> KerasTensor:
        kind = layers.Conv2DTranspose if transposed else layers.Conv2D
        options = {"padding": "same", "kernel_initializer": self.config.initialiser, **self.layout, **options}
        return kind(filters, size, name=name, **options)(x)

    def separable_conv(self, x: KerasTensor, filters: int, name: str) -> KerasTensor:
        initialisers = dict.fromkeys(("depthwise_initializer", "pointwise_initializer"), self.config.initialiser)
        return layers.SeparableConv2D(filters, 3, padding="same", name=name, **initialisers, **self.layout)(x)

    def normalise(self, x: KerasTensor, name: str) -> KerasTensor:
        kind, channels = self.config.normalisation, x.shape[self.axis]
        if kind == "none":
            return x
        if kind == "batch":
            return BatchNorm(self.axis, momentum=NORM_MOMENTUM, name=name)(x)
        groups = channels if kind == "instance" else math.gcd(channels, 8)
        if self.axis == -1:
            return layers.GroupNormalization(groups, name=name)(x)
        x = layers.GroupNormalization(groups, name=name)(layers.Permute((2, 3, 1), name=f"{name}_in")(x))
        return layers.Permute((3, 1, 2), name=f"{name}_out")(x)

    def activate(self, x: KerasTensor, name: str) -> KerasTensor:
        slope = keras.initializers.Constant(0.1)
        make = {
            "leaky_relu": lambda: layers.LeakyReLU(0.2, name=name),
            "prelu": lambda: layers.PReLU(slope, shared_axes=[2, 3] if self.axis == 1 else [1, 2], name=name),
            "prelu_shared": lambda: layers.PReLU(slope, shared_axes=[1, 2, 3], name=name),
            "crelu": lambda: ConcatenatedReLU(self.axis, name=name),
        }
        return make.get(self.config.activation, lambda: layers.Activation(self.config.activation, name=name))()(x)

    def pool(self, x: KerasTensor, name: str, size: int = 2) -> KerasTensor:
        if size > 2 and self.padding == "none":
            # On an odd side, `same` would pad the near end too, and so shift the features. These two steps don't.
            x = layers.MaxPooling2D(2, 1, "same", name=f"{name}_wide", **self.layout)(x)
            return self.pool(x, name, size - 1)
        return layers.MaxPooling2D(size, 2, "same", name=name, **self.layout)(x)

    def enlarge(self, x: KerasTensor, name: str, method: str = "nearest") -> KerasTensor:
        return layers.UpSampling2D(2, interpolation=method, name=name, **self.layout)(x)

    def crop(self, x: KerasTensor, skip_connection: KerasTensor, name: str) -> KerasTensor:
        """Halving rounds up, so an odd side comes back one too long. A padded image has no odd sides."""
        return x if self.padding == "zeros" else CropLike(self.axis, name=f"{name}_crop")([x, skip_connection])

    def join(self, x: KerasTensor, skip_connection: KerasTensor, name: str) -> KerasTensor:
        return layers.Concatenate(self.axis, name=name)([self.crop(x, skip_connection, name), skip_connection])

    def drop(self, x: KerasTensor) -> KerasTensor:
        if not self.config.dropout:
            return x
        return layers.SpatialDropout2D(self.config.dropout, name="dropout", **self.layout)(x)
