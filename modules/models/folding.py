"""Makes frozen layers quicker to train behind.

A constant kernel is laid out for the processor once, and a variable on every call. The batch normalisation after it
becomes part of the kernel and the bias.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from maskline.modules.models.layers import BatchNorm
from maskline.modules.models.transformer import Linear, linear


def can_fold(conv: keras.layers.Layer, norm: keras.layers.Layer) -> bool:
    """Says whether one convolution can do the work of this layer and of the one after it."""
    if type(conv) is not keras.layers.Conv2D or not isinstance(norm, keras.layers.BatchNormalization):
        return False
    by_channel = norm.axis % 4 == (1 if conv.data_format == "channels_first" else 3)
    is_linear = conv.activation is keras.activations.linear
    return by_channel and is_linear and not conv.use_bias and norm.center and norm.scale


def folded(conv: keras.layers.Conv2D, norm: BatchNorm) -> tuple[np.ndarray, np.ndarray]:
    """Gives the kernel and the bias that do the work of both."""
    scale = norm.gamma.numpy() / np.sqrt(norm.moving_variance.numpy() + norm.epsilon)
    return conv.kernel.numpy() * scale, norm.beta.numpy() - norm.moving_mean.numpy() * scale


class _FixedConv(keras.layers.Layer):
    def __init__(self, conv: keras.layers.Conv2D, norm: BatchNorm) -> None:
        super().__init__(name=norm.name, dtype=conv.dtype_policy)
        self._kernel, self._bias = folded(conv, norm)
        self._strides, self._padding = tuple(conv.strides), conv.padding.upper()
        self._dilations = tuple(conv.dilation_rate)
        self._layout = "NCHW" if conv.data_format == "channels_first" else "NHWC"

    def call(self, features: tf.Tensor) -> tf.Tensor:
        kernel, bias = (array.astype(features.dtype.as_numpy_dtype) for array in (self._kernel, self._bias))
        features = tf.nn.conv2d(features, kernel, self._strides, self._padding, self._layout, self._dilations)
        return tf.nn.bias_add(features, bias, self._layout)

    def compute_output_shape(self, shape: tuple) -> tuple:
        filters = len(self._bias)
        return (shape[0], filters, None, None) if self._layout == "NCHW" else (shape[0], None, None, filters)


class _FixedLinear(keras.layers.Layer):
    def __init__(self, layer: Linear) -> None:
        super().__init__(name=layer.name, dtype=layer.dtype_policy)
        self._arrays, self._gelu = layer.get_weights(), layer.gelu

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        kernel, bias = (array.astype(tokens.dtype.as_numpy_dtype) for array in self._arrays)
        return linear(tokens, kernel, bias, self._gelu)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (*shape[:2], len(self._arrays[1]))


def fold_frozen(network: keras.Model) -> keras.Model:
    """Takes the frozen weights as they are now, and shares every other layer."""
    if all(layer.trainable for layer in network.layers):
        return network
    made_by: dict[str, tuple[keras.layers.Conv2D, keras.KerasTensor]] = {}  # by the output's name

    def call(layer: keras.layers.Layer, inputs: Any, **options: Any) -> Any:
        if isinstance(layer, BatchNorm) and not layer.trainable and inputs.name in made_by:
            conv, features = made_by[inputs.name]
            if can_fold(conv, layer):
                return _FixedConv(conv, layer)(features)
        if isinstance(layer, Linear) and not layer.trainable:
            return _FixedLinear(layer)(inputs)
        outputs = layer(inputs, **options)
        if isinstance(layer, keras.layers.Conv2D) and not layer.trainable:
            made_by[outputs.name] = (layer, inputs)
        return outputs

    return keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=call)
