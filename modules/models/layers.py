"""The few layers that Keras lacks, and the blocks that every architecture is made of."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import keras
import tensorflow as tf
from keras import KerasTensor, layers

from maskline.modules.config.model import ModelConfig
from maskline.modules.preprocessing.geometry import Padding

NORM_MOMENTUM = 0.9  # Keras's 0.99 leaves the moving statistics stale after a short run


@keras.saving.register_keras_serializable("maskline")
class PadToMultiple(keras.layers.Layer):
    """Pads the bottom and the right with zeros, so that the sides divide exactly."""

    def __init__(self, multiple: int, **options: Any) -> None:
        super().__init__(**options)
        self.multiple = multiple

    def call(self, images: tf.Tensor) -> tf.Tensor:  # [batch, height, width, channels]
        # Known sides stay known, which lets TensorFlow pick faster kernels.
        rows, columns = (-(images.shape[axis] or tf.shape(images)[axis]) % self.multiple for axis in (1, 2))
        padded = tf.pad(images, [[0, 0], [0, rows], [0, columns], [0, 0]])
        # The channels must stay known too, and LiteRT has no EnsureShape.
        sides = [padded.shape[axis] or tf.shape(padded)[axis] for axis in range(3)]
        return tf.reshape(padded, [*sides, images.shape[-1]])

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], None, None, shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "multiple": self.multiple}


@keras.saving.register_keras_serializable("maskline")
class ChannelsFirst(keras.layers.Layer):
    """It also hides the width. Where that equals the channels, Keras would add a bias along it."""

    def call(self, images: tf.Tensor) -> tf.Tensor:  # [batch, height, width, channels]
        planes = tf.transpose(images, [0, 3, 1, 2])
        return tf.compat.v1.placeholder_with_default(planes, [*planes.shape[:3], None])

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], shape[3], shape[1], None)


@keras.saving.register_keras_serializable("maskline")
class CropLike(keras.layers.Layer):
    """Cuts the first input back to the height and width of the second. `axis` is that of the channels."""

    def __init__(self, axis: int = -1, **options: Any) -> None:
        super().__init__(**options)
        self.axis, self._sides = axis, (2, 3) if axis == 1 else (1, 2)

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        padded, original = inputs
        height, width = (original.shape[axis] or tf.shape(original)[axis] for axis in self._sides)
        return padded[:, :, :height, :width] if self.axis == 1 else padded[:, :height, :width]

    def compute_output_shape(self, shapes: list[tuple]) -> tuple:
        return tuple(shapes[axis in self._sides][axis] for axis in range(4))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "axis": self.axis}


@keras.saving.register_keras_serializable("maskline")
class Enlarge(keras.layers.Layer):
    """Bilinear, by a whole factor."""

    def __init__(self, factor: int, **options: Any) -> None:
        super().__init__(**options)
        self.factor = factor

    def call(self, logits: tf.Tensor) -> tf.Tensor:  # [batch, height, width, classes]
        return tf.image.resize(logits, tf.shape(logits)[1:3] * self.factor, "bilinear")

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], None, None, shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "factor": self.factor}


@keras.saving.register_keras_serializable("maskline")
class BatchNorm(keras.layers.BatchNormalization):
    """Keras's layer with a quicker training path, whose statistics are those of the global batch."""

    def call(self, features: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        channels_first = self.axis == 1
        weights = [tf.convert_to_tensor(weight.value) for weight in (self.gamma, self.beta)]
        replica = tf.distribute.get_replica_context()
        layout = "NCHW" if channels_first else "NHWC"
        if not (training and self.trainable):  # an operation that TensorFlow folds into the convolution before it
            moving = (tf.convert_to_tensor(weight.value) for weight in (self.moving_mean, self.moving_variance))
            return tf.compat.v1.nn.fused_batch_norm(features, *weights, *moving, self.epsilon, layout, False)[0]
        if replica.num_replicas_in_sync == 1:
            output, mean, variance = tf.compat.v1.nn.fused_batch_norm(
                features, *weights, epsilon=self.epsilon, data_format=layout
            )
        else:
            mean, variance = tf.nn.moments(tf.cast(features, tf.float32), [0, 2, 3] if channels_first else [0, 1, 2])
            # One exchange, in float64, as a difference of squares loses digits. Replicas may differ in size.
            mean, variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
            moments = tf.stack([tf.ones_like(mean), mean, variance + mean**2])  # [3, channels]
            sums = replica.all_reduce("sum", moments * tf.cast(tf.size(features) // tf.size(mean), tf.float64))
            count, mean = sums[0], sums[1] / sums[0]
            variance = tf.maximum(sums[2] / count - mean**2, 0)
            count, mean, variance = (tf.cast(value, tf.float32) for value in (count, mean, variance))
            output = self._normalise(features, *weights, mean, variance)
            variance *= count / tf.maximum(count - 1, 1)  # as the fused kernel reports it
        # Every replica has the same values, so each updates its own copy, with no further exchange.
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            change = (1 - self.momentum) * (tf.convert_to_tensor(moving.value) - value)
            tf.raw_ops.AssignSubVariableOp(resource=moving.value.handle, value=tf.stop_gradient(change))
        return output

    def _normalise(self, features: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
        gamma, beta, mean, variance = map(tf.convert_to_tensor, vectors)
        scale = gamma * tf.math.rsqrt(variance + self.epsilon)
        shift = beta - mean * scale
        if self.axis == 1:
            scale, shift = scale[:, None, None], shift[:, None, None]
        return tf.cast(tf.cast(features, tf.float32) * scale + shift, features.dtype)


@keras.saving.register_keras_serializable("maskline")
class ConcatenatedReLU(keras.layers.Layer):
    """Keeps both signs, and so doubles the channels."""

    def __init__(self, axis: int, **options: Any) -> None:
        super().__init__(**options)
        self.axis = axis

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(tf.concat([features, -features], self.axis))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "axis": self.axis}


@keras.saving.register_keras_serializable("maskline")
class FromOneLogit(keras.layers.Layer):
    """The softmax of (0, z) is the sigmoid of z, so a one-logit network needs no path of its own."""

    def call(self, logit: tf.Tensor) -> tf.Tensor:  # [batch, height, width, 1] -> [..., 2]
        return tf.concat([tf.zeros_like(logit), logit], -1)


def margin_of(logits: tf.Tensor, background: int) -> tf.Tensor:  # [..., classes] -> [...]
    """Gives the lead of the likeliest other class over the background."""
    planes = tf.unstack(logits, axis=-1)  # quicker than a maximum over so short an axis
    return reduce(tf.maximum, planes[:background] + planes[background + 1 :]) - planes[background]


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
        """Crops the excess: halving rounds up, so an odd side comes back one too long. A padded image has no odd
        sides."""
        return x if self.padding == "zeros" else CropLike(self.axis, name=f"{name}_crop")([x, skip_connection])

    def join(self, x: KerasTensor, skip_connection: KerasTensor, name: str) -> KerasTensor:
        return layers.Concatenate(self.axis, name=name)([self.crop(x, skip_connection, name), skip_connection])

    def drop(self, x: KerasTensor) -> KerasTensor:
        if not self.config.dropout:
            return x
        return layers.SpatialDropout2D(self.config.dropout, name="dropout", **self.layout)(x)
