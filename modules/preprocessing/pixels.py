"""Decoding, turning upright, resizing and normalising: pure functions that Transform, training and serving share."""

from collections.abc import Callable
from functools import cache

import numpy as np
import tensorflow as tf

from maskline.modules.data.decoding.images import DEPTH_NAMES, LUMA
from maskline.modules.preprocessing.geometry import TIE_BREAK, Size

as_written = tf.autograph.experimental.do_not_convert  # AutoGraph has nothing to do here, and is slow

_ORIENTATION_TAG = 274
RESIZER_INPUTS = ("image", "is_file", "height", "width", "mask")  # of a record


def decode_file(file: tf.Tensor, channels: int, dtype: str) -> tf.Tensor:
    """Decodes a JPEG or PNG as raw values, float32 [height, width, channels]. Orientation is not applied."""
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
    """Resizes an image to `form`, which is a size or a scale."""
    if form == 1:
        return image
    return resize_image(image, form if isinstance(form, tuple) else scaled_size(image, form, multiple), dtype)


def resize_image(image: tf.Tensor, size: tuple[int, int] | tf.Tensor, dtype: str) -> tf.Tensor:
    """Resizes an image. Integer pixels are rounded, as Transform stores them in their own type."""
    resized = tf.image.resize(image, size, "bilinear", antialias=True)
    if dtype == "float32":
        return resized
    return tf.clip_by_value(tf.round(resized + TIE_BREAK), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))


def resize_mask(mask: tf.Tensor, size: tuple[int, int] | tf.Tensor) -> tf.Tensor:
    return tf.image.resize(mask, size, "nearest")


def labels_from(planes: tf.Tensor) -> tf.Tensor:  # uint8 [height, width, 1 or 4] -> int32 [height, width]
    return tf.cast(planes[..., 0], tf.int32) if planes.shape[-1] == 1 else tf.bitcast(planes, tf.int32)


def class_indices(labels: tf.Tensor) -> tf.Tensor:
    """As `classes_of` in data/labels/objects.py."""
    return tf.bitwise.bitwise_and(labels, 0xFF)


def normalise(image: tf.Tensor, mean: tuple[float, ...], deviation: tuple[float, ...]) -> tf.Tensor:
    return (image - tf.constant(mean, tf.float32)) / tf.constant(deviation, tf.float32)


def _number(data: tf.Tensor, at: tf.Tensor, size: int, big_endian: tf.Tensor | bool = True) -> tf.Tensor:
    """Reads an unsigned integer of `size` bytes. Past the end it is 0, so damaged metadata raises nothing."""
    piece = tf.strings.substr(data, tf.minimum(at, _length(data)), tf.constant(size, tf.int64))
    digits = tf.cast(tf.io.decode_raw(tf.strings.join([piece, b"\0" * size]), tf.uint8)[:size], tf.int64)
    weights = tf.constant([256**place for place in range(size)], tf.int64)
    return tf.reduce_sum(digits * tf.where(big_endian, weights[::-1], weights))


def _length(data: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(data), tf.int64)


def _exif_start(file: tf.Tensor) -> tf.Tensor:
    """Walks a JPEG's segments or a PNG's chunks. Gives the EXIF block's position, or 0."""
    png = _number(file, tf.constant(0, tf.int64), 1) == 0x89

    def jpeg_step(at: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        marker = _number(file, at, 2)
        found = (marker == 0xFFE1) & (_number(file, at + 4, 4) == int.from_bytes(b"Exif", "big"))
        after = tf.where(marker == 0xFFFF, at + 1, at + 2 + _number(file, at + 2, 2))  # FF may be padding
        pixels_begin = (marker == 0xFFDA) | (marker < 0xFF00)
        return tf.where(pixels_begin, _length(file), after), tf.where(found, at + 10, 0)

    def png_step(at: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        found = _number(file, at + 4, 4) == int.from_bytes(b"eXIf", "big")
        return at + 12 + _number(file, at, 4), tf.where(found, at + 8, 0)

    return tf.while_loop(
        lambda at, start: (start == 0) & (at < _length(file)),
        lambda at, _: tf.cond(png, lambda: png_step(at), lambda: jpeg_step(at)),
        (tf.where(png, tf.constant(8, tf.int64), 2), tf.constant(0, tf.int64)),
    )[1]


def exif_orientation(file: tf.Tensor) -> tf.Tensor:
    """Reads the orientation, from 1 to 8. A missing or invalid value gives 1."""
    start = _exif_start(file)
    big_endian = _number(file, start, 1) == ord("M")
    directory = start + _number(file, start + 4, 4, big_endian)
    end = directory + 2 + 12 * tf.where(start > 0, _number(file, directory, 2, big_endian), 0)
    entry = tf.while_loop(
        lambda at: (at < end) & (_number(file, at, 2, big_endian) != _ORIENTATION_TAG),
        lambda at: (at + 12,),
        (directory + 2,),
    )[0]
    is_long = _number(file, entry + 2, 2, big_endian) == 4
    value = tf.where(is_long, _number(file, entry + 8, 4, big_endian), _number(file, entry + 8, 2, big_endian))
    return tf.where((entry < end) & (value >= 1) & (value <= 8), value, 1)


def upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:  # [height, width, channels]
    def where(orientations: list[int], change: Callable[[tf.Tensor], tf.Tensor], pixels: tf.Tensor) -> tf.Tensor:
        applies = tf.reduce_any(orientation == tf.constant(orientations, tf.int64))
        return tf.cond(applies, lambda: change(pixels), lambda: pixels)

    image = where([5, 6, 7, 8], lambda pixels: tf.transpose(pixels, [1, 0, 2]), image)
    image = where([2, 3, 6, 7], lambda pixels: tf.reverse(pixels, [1]), image)
    return where([3, 4, 7, 8], lambda pixels: tf.reverse(pixels, [0]), image)


@cache  # Transform traces its preprocessing_fn five times
def pair_resizer(
    form: Size | float, channels: int, dtype: str, mask_planes: int
) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
    """Makes the function from a batch of RESIZER_INPUTS to serialised images and masks. Lists of int64 would be
    slow."""

    def one_pair(fields: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        content, is_file, height, width, png = fields
        image = tf.cond(
            is_file > 0,
            lambda: decode_file(content, channels, dtype),
            lambda: tf.cast(
                decode_raw(tf.io.decode_compressed(content, "ZLIB"), [height, width, channels], dtype), tf.float32
            ),
        )
        image = to_working_form(image, form, dtype)
        mask = resize_mask(tf.io.decode_png(png, mask_planes), tf.shape(image)[:2])
        return tf.io.serialize_tensor(tf.cast(image, dtype)), tf.io.serialize_tensor(mask)

    signature = [tf.TensorSpec([None], kind) for kind in (tf.string, tf.int64, tf.int64, tf.int64, tf.string)]

    @tf.function(input_signature=signature, autograph=False)
    def resize_pairs(*fields: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.map_fn(one_pair, fields, fn_output_signature=(tf.string, tf.string))

    return resize_pairs
