"""The layers that encoders are made of. They compute what PyTorch's do, so that timm's weights give timm's features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from keras import KerasTensor, layers

from maskline.modules.models import transformer
from maskline.modules.models.encoders import PREFIX
from maskline.modules.models.layers import NORM_MOMENTUM, BatchNorm, PadToMultiple, Parts
from maskline.modules.models.pretrained import RANDOM

Item = TypeVar("Item")


@dataclass(frozen=True)
class EncoderParts:
    """For one stage, counted from 1. What comes before the first stage belongs to it."""

    parts: Parts
    stage: int = 1
    prefix: str = PREFIX

    def stages(self, items: Iterable[Item]) -> Iterator[tuple["EncoderParts", Item]]:
        """Takes an item for each of the four stages, and gives the parts and the item of those that are used."""
        used = range(1, self.parts.config.stages + 1)
        return ((replace(self, stage=stage), item) for stage, item in zip(used, items, strict=False))

    def channels_of(self, x: KerasTensor) -> int:
        return x.shape[self.parts.axis]

    def conv(self, x: KerasTensor, filters: int, size: int, name: str, stride: int = 1) -> KerasTensor:
        options = {"use_bias": False, "kernel_initializer": self._initialiser, **self._window(name, stride)}
        return layers.Conv2D(filters, size, **options)(self._pad(x, size, stride, name))

    def depthwise(self, x: KerasTensor, size: int, name: str, stride: int = 1, bias: bool = False) -> KerasTensor:
        options = {"use_bias": bias, "depthwise_initializer": self._initialiser, **self._window(name, stride)}
        return layers.DepthwiseConv2D(size, **options)(self._pad(x, size, stride, name))

    def patches(self, x: KerasTensor, filters: int, size: int, name: str) -> KerasTensor:
        """Adds a convolution whose windows don't overlap. PyTorch would drop a part of a window; here it is filled
        up."""
        x = PadToMultiple(size, name=f"{self.prefix}{name}_pad")(self._channels_last(x, name))
        options = {"kernel_initializer": self._initialiser, **self._window(name, size)}
        return layers.Conv2D(filters, size, **options)(self._own_layout(x, name))

    def max_pool(self, x: KerasTensor, name: str) -> KerasTensor:
        """Pools 3x3, at a stride of 2. After ReLU nothing is below 0, so zeros pad as well as minus infinity."""
        return layers.MaxPooling2D(3, 2, name=self.prefix + name, **self.parts.layout)(self._pad(x, 3, 2, name))

    def batch_norm(self, x: KerasTensor, name: str) -> KerasTensor:
        return BatchNorm(self.parts.axis, NORM_MOMENTUM, 1e-5, **self._named(name))(x)

    def relu(self, x: KerasTensor, name: str) -> KerasTensor:
        return layers.Activation("relu", name=self.prefix + name)(x)

    def add(self, x: KerasTensor, other: KerasTensor, name: str) -> KerasTensor:
        return layers.Add(name=self.prefix + name)([x, other])

    def to_tokens(self, grid: KerasTensor, name: str) -> KerasTensor:
        """Turns a grid into [batch, height * width, channels], which the methods below take."""
        return transformer.ToTokens(name=f"{self.prefix}{name}_tokens")(self._channels_last(grid, f"{name}_tokens"))

    def embed(self, grid: KerasTensor, pretrained_side: int, largest_side: int, name: str) -> KerasTensor:
        """Does as `to_tokens`, and adds learned positions, and a class token first."""
        layer = transformer.Embedding(pretrained_side, largest_side, **self._named(name))
        return layer(self._channels_last(grid, name))

    def to_grid(self, tokens: KerasTensor, like: KerasTensor, name: str, skipped: int = 0) -> KerasTensor:
        like = self._channels_last(like, f"{name}_grid")
        grid = transformer.ToGrid(skipped, name=f"{self.prefix}{name}_grid")([tokens, like])
        return self._own_layout(grid, f"{name}_grid")

    def layer_norm(self, tokens: KerasTensor, name: str) -> KerasTensor:
        return transformer.LayerNorm(**self._named(name))(tokens)

    def scale(self, tokens: KerasTensor, name: str) -> KerasTensor:
        return transformer.Scale(**self._named(name))(tokens)

    def mlp(self, tokens: KerasTensor, name: str) -> KerasTensor:
        width = tokens.shape[-1]
        return self._linear(self._linear(tokens, 4 * width, f"{name}_fc1", gelu=True), width, f"{name}_fc2")

    def attention(self, tokens: KerasTensor, heads: int, name: str) -> KerasTensor:
        width = tokens.shape[-1]
        mixed = transformer.Attention(heads, name=self.prefix + name)(self._linear(tokens, 3 * width, f"{name}_qkv"))
        return self._linear(mixed, width, f"{name}_proj")

    def _linear(self, tokens: KerasTensor, width: int, name: str, gelu: bool = False) -> KerasTensor:
        return transformer.Linear(width, gelu, self._initialiser, **self._named(name))(tokens)

    @property
    def _initialiser(self) -> str:
        # Drawing weights that are then replaced takes seconds.
        return "he_normal" if self.parts.config.encoder_weights in (None, RANDOM) else "zeros"

    def _named(self, name: str) -> dict[str, Any]:
        return {"name": self.prefix + name, "trainable": self.stage > (self.parts.config.frozen_stages or 0)}

    def _window(self, name: str, stride: int) -> dict[str, Any]:
        return {
            "strides": stride,
            "padding": "valid" if stride > 1 else "same",
            **self._named(name),
            **self.parts.layout,
        }

    def _pad(self, x: KerasTensor, size: int, stride: int, name: str) -> KerasTensor:
        """Pads both sides, as PyTorch does. At a stride of 2, TensorFlow's `same` pads only the far one."""
        if stride == 1 or size == 1:
            return x
        return layers.ZeroPadding2D(size // 2, name=f"{self.prefix}{name}_pad", **self.parts.layout)(x)

    def _channels_last(self, x: KerasTensor, name: str) -> KerasTensor:
        return layers.Permute((2, 3, 1), name=f"{self.prefix}{name}_in")(x) if self.parts.axis == 1 else x

    def _own_layout(self, x: KerasTensor, name: str) -> KerasTensor:
        return layers.Permute((3, 1, 2), name=f"{self.prefix}{name}_out")(x) if self.parts.axis == 1 else x
