"""Layers that let a network take any input size."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("maskline")
class PadToMultiple(keras.layers.Layer):
    """Pads the bottom and the right with zeros, so that every halving is exact."""

    def __init__(self, multiple: int, **options: Any) -> None:
        super().__init__(**options)
        self.multiple = multiple

    def call(self, images: tf.Tensor) -> tf.Tensor:  # [batch, height, width, channels]
        # Known sides stay known, which lets TensorFlow pick faster kernels.
        rows, columns = (-(images.shape[axis] or tf.shape(images)[axis]) % self.multiple for axis in (1, 2))
        padded = tf.pad(images, [[0, 0], [0, rows], [0, columns], [0, 0]])
        return tf.ensure_shape(padded, [None, None, None, images.shape[-1]])

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], None, None, shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "multiple": self.multiple}


@keras.saving.register_keras_serializable("maskline")
class CropLike(keras.layers.Layer):
    """Cuts the first input back to the height and width of the second."""

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        padded, original = inputs
        height, width = (original.shape[axis] or tf.shape(original)[axis] for axis in (1, 2))
        return padded[:, :height, :width]

    def compute_output_shape(self, shapes: list[tuple]) -> tuple:
        return (*shapes[1][:3], shapes[0][3])
