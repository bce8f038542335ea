"""EXIF orientation in TensorFlow operations, since TensorFlow's decoders ignore it."""

from collections.abc import Callable

import tensorflow as tf

_ORIENTATION_TAG = 274


def _number(data: tf.Tensor, at: tf.Tensor, size: int, big_endian: tf.Tensor | bool = True) -> tf.Tensor:
    """An unsigned integer of `size` bytes. Past the end it is 0, so damaged metadata raises nothing."""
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
    """1 to 8. A missing or invalid value gives 1."""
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
