"""Decoding, resizing and normalising: small pure functions that Transform and the served model both call."""

import numpy as np
import tensorflow as tf

from maskline.modules.data.decoding.images import DEPTH_NAMES, LUMA
from maskline.modules.preprocessing.geometry import TIE_BREAK

as_written = tf.autograph.experimental.do_not_convert  # AutoGraph has nothing to do here, and is slow


def decode_file(file: tf.Tensor, channels: int, dtype: str) -> tf.Tensor:
    """A JPEG or PNG as raw values, float32 [height, width, channels]. Orientation is not applied."""
    header = tf.io.decode_raw(tf.strings.substr(tf.strings.join([file, b"\0" * 25]), 0, 25), tf.uint8)
    sixteen_bit = (header[0] == 0x89) & (header[24] == 16)
    # TensorFlow would rescale the other depth without a word.
    fits = tf.equal(sixteen_bit, dtype == "uint16") & (dtype in ("uint8", "uint16") and channels <= 4)
    advice = (
        f"This model takes {DEPTH_NAMES[dtype]} images of {channels} channels, and can't read this file as one. "
        "Send a JPEG or PNG like the training images, or send raw pixel values to the `pixels` signature."
    )
    with tf.control_dependencies([tf.debugging.Assert(fits, [advice])]):
        file = tf.identity(file)
    wanted = 4 if channels in (2, 4) else 3
    if dtype == "uint16":
        image = tf.io.decode_png(file, wanted, tf.uint16)
    else:
        image = tf.cond(
            tf.io.is_jpeg(file),
            # The default method is quicker, but differs from Pillow's by a few levels.
            lambda: tf.io.decode_jpeg(file, min(wanted, 3), dct_method="INTEGER_ACCURATE"),
            lambda: tf.io.decode_image(file, wanted, expand_animations=False),
        )
    image = tf.cast(image, tf.float32)
    if channels == 1:
        image = tf.round(tf.reduce_sum(image * tf.constant(LUMA), axis=-1, keepdims=True))
    elif channels == 2:
        image = tf.gather(image, [0, 3], axis=-1)  # grey and alpha
    elif channels > 4:
        image = tf.zeros([1, 1, channels])  # never reached: the assertion fails first
    return tf.ensure_shape(image, [None, None, channels])


def decode_raw(content: tf.Tensor, shape: list[tf.Tensor | int], dtype: str) -> tf.Tensor:
    return tf.reshape(tf.io.decode_raw(content, tf.as_dtype(dtype)), shape)


def scaled_size(image: tf.Tensor, scale: float, multiple: int = 1) -> tf.Tensor:
    sides = tf.cast(tf.shape(image)[:2], tf.float32) * scale
    steps = tf.where(sides >= 2 * multiple, float(multiple), 1.0)
    return tf.maximum(tf.cast(tf.round(sides / steps) * steps, tf.int32), 1)


def to_working_form(image: tf.Tensor, form: tuple[int, int] | float, dtype: str, multiple: int = 1) -> tf.Tensor:
    """`form` is a size, or a scale."""
    if form == 1:
        return image
    return resize_image(image, form if isinstance(form, tuple) else scaled_size(image, form, multiple), dtype)


def resize_image(image: tf.Tensor, size: tuple[int, int] | tf.Tensor, dtype: str) -> tf.Tensor:
    """Integer pixels are rounded, as Transform stores them in their own type."""
    resized = tf.image.resize(image, size, "bilinear", antialias=True)
    if dtype == "float32":
        return resized
    return tf.clip_by_value(tf.round(resized + TIE_BREAK), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))


def resize_mask(mask: tf.Tensor, size: tuple[int, int] | tf.Tensor) -> tf.Tensor:
    return tf.image.resize(mask, size, "nearest")


def normalise(image: tf.Tensor, mean: tuple[float, ...], deviation: tuple[float, ...]) -> tf.Tensor:
    return (image - tf.constant(mean, tf.float32)) / tf.constant(deviation, tf.float32)
