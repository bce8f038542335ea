"""Layers that work on tokens, [batch, tokens, channels], in forms that TensorFlow's CPU kernels fuse."""

from functools import cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf

NORM_EPSILON = 1e-6


@keras.saving.register_keras_serializable("maskline")
class ToTokens(keras.layers.Layer):
    def call(self, grid: tf.Tensor) -> tf.Tensor:  # [batch, height, width, channels]
        return tf.reshape(grid, [tf.shape(grid)[0], -1, grid.shape[-1]])

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], None, shape[3])


@keras.saving.register_keras_serializable("maskline")
class ToGrid(keras.layers.Layer):
    """Lays the first input out in the height and width of the second, leaving out its first `skipped` tokens."""

    def __init__(self, skipped: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.skipped = skipped

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        tokens, like = inputs
        sides = [like.shape[axis] or tf.shape(like)[axis] for axis in range(3)]
        return tf.reshape(tokens[:, self.skipped :] if self.skipped else tokens, [*sides, tokens.shape[-1]])

    def compute_output_shape(self, shapes: list[tuple]) -> tuple:
        return (*shapes[1][:3], shapes[0][2])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "skipped": self.skipped}


@cache
def resizing_table(source: int, largest: int) -> np.ndarray:
    """Gives the matrices [n, source] that resize to n = 1, 2, ... `largest`, one below the other.

    The method is PyTorch's anti-aliased bicubic one, which not every runtime has.
    """
    matrices = []
    for size in range(1, largest + 1):
        centres = (np.arange(size)[:, None] + 0.5) * source / size
        far = np.abs(np.arange(source) + 0.5 - centres) / max(1, source / size)
        weights = np.where(far < 1, (1.5 * far - 2.5) * far**2 + 1, (far < 2) * (2 - ((far / 2 - 2.5) * far + 4) * far))
        matrices.append(weights / weights.sum(1, keepdims=True))
    return np.concatenate(matrices).astype(np.float32)


@keras.saving.register_keras_serializable("maskline")
class Embedding(keras.layers.Layer):
    """From a grid to tokens. It adds learned positions, resized to the grid, and puts a class token first."""

    def __init__(self, side: int, largest_side: int, **options: Any) -> None:
        super().__init__(**options)
        self.side, self.largest_side = side, largest_side

    def build(self, shape: tuple) -> None:
        self.positions = self.add_weight((self.side**2, shape[-1]), "random_normal", name="positions")
        self.class_token = self.add_weight((shape[-1],), "random_normal", name="class_token")

    def call(self, grid: tf.Tensor) -> tf.Tensor:  # [batch, height, width, channels]
        table = tf.constant(resizing_table(self.side, self.largest_side), grid.dtype)
        batch, height, width, channels = (grid.shape[axis] or tf.shape(grid)[axis] for axis in range(4))
        down, across = (table[size * (size - 1) // 2 : size * (size + 1) // 2] for size in (height, width))
        rows = tf.matmul(down, tf.reshape(self.positions, [self.side, -1]))
        positions = tf.matmul(across[None], tf.reshape(rows, [height, self.side, channels]))
        first = tf.tile(tf.reshape(self.class_token, [1, 1, channels]), [batch, 1, 1])
        return tf.concat([first, tf.reshape(grid + positions, [batch, height * width, channels])], 1)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], None, shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "side": self.side, "largest_side": self.largest_side}


@keras.saving.register_keras_serializable("maskline")
class LayerNorm(keras.layers.Layer):
    def build(self, shape: tuple) -> None:
        self.gamma = self.add_weight((shape[-1],), "ones", name="gamma", autocast=False)
        self.beta = self.add_weight((shape[-1],), "zeros", name="beta", autocast=False)

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(tokens, tf.float32)
        centred = wide - tf.reduce_mean(wide, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        return tf.cast(centred * tf.math.rsqrt(variance + NORM_EPSILON) * self.gamma + self.beta, tokens.dtype)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape


@keras.saving.register_keras_serializable("maskline")
class Scale(keras.layers.Layer):
    """By a learned factor for each channel."""

    def build(self, shape: tuple) -> None:
        self.gamma = self.add_weight((shape[-1],), keras.initializers.Constant(0.1), name="gamma")

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return tokens * self.gamma

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape


def linear(tokens: tf.Tensor, kernel: Any, bias: Any, gelu: bool) -> tf.Tensor:
    """Does what Keras's Dense does, as one product of two matrices."""
    rows = tf.nn.bias_add(tf.matmul(tf.reshape(tokens, [-1, tokens.shape[-1]]), kernel), bias)
    return tf.reshape(tf.nn.gelu(rows) if gelu else rows, [tf.shape(tokens)[0], -1, kernel.shape[-1]])


@keras.saving.register_keras_serializable("maskline")
class Linear(keras.layers.Layer):
    def __init__(self, width: int, gelu: bool, initialiser: str, **options: Any) -> None:
        super().__init__(**options)
        self.width, self.gelu, self.initialiser = width, gelu, initialiser

    def build(self, shape: tuple) -> None:
        self.kernel = self.add_weight((shape[-1], self.width), self.initialiser, name="kernel")
        self.bias = self.add_weight((self.width,), "zeros", name="bias")

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return linear(tokens, self.kernel, self.bias, self.gelu)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (*shape[:2], self.width)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "width": self.width, "gelu": self.gelu, "initialiser": self.initialiser}


@keras.saving.register_keras_serializable("maskline")
class Attention(keras.layers.Layer):
    """Takes each token's queries, keys and values, side by side."""

    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.heads = heads

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        batch, width = tf.shape(tokens)[0], tokens.shape[-1] // 3
        by_head = tf.transpose(tf.reshape(tokens, [batch, -1, 3 * self.heads, width // self.heads]), [0, 2, 1, 3])
        queries, keys, values = tf.split(by_head, 3, axis=1)  # [batch, heads, tokens, width / heads] each
        shares = tf.nn.softmax(tf.matmul(queries * (width // self.heads) ** -0.5, keys, transpose_b=True))
        return tf.reshape(tf.transpose(tf.matmul(shares, values), [0, 2, 1, 3]), [batch, -1, width])

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (*shape[:2], shape[2] // 3)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "heads": self.heads}
