"""Runs a network over an image of any size in overlapping tiles, inside the graph, and leaves no seams."""

from collections.abc import Callable

import tensorflow as tf

from maskline.modules.preprocessing.geometry import TILE_ALIGNMENT, Geometry

Logits = Callable[[tf.Tensor], tf.Tensor]  # [height, width, channels] -> [height, width, classes]


def in_tiles(logits_of: Logits, image: tf.Tensor, geometry: Geometry, classes: int) -> tf.Tensor:
    def turned(pixels: tf.Tensor) -> tf.Tensor:
        return tf.transpose(pixels, [1, 0, 2])

    def of_band(band: tf.Tensor) -> tf.Tensor:
        def of_tile(tile: tf.Tensor) -> tf.Tensor:
            return turned(logits_of(turned(tile)))

        return turned(_in_bands(of_tile, turned(band), geometry.width, geometry.overlap, classes))

    return _in_bands(of_band, image, geometry.height, geometry.overlap, classes)


def _in_bands(logits_of: Logits, image: tf.Tensor, most: int, overlap: int, classes: int) -> tf.Tensor:
    """Bands of about equal height, each fading into the next. `most` is at least three overlaps."""

    def divide_up(amount: tf.Tensor, divisor: tf.Tensor | int) -> tf.Tensor:
        return (amount + divisor - 1) // divisor

    span = tf.maximum(tf.shape(image)[0] - overlap, 1)
    step = divide_up(divide_up(span, divide_up(span, most - overlap)), TILE_ALIGNMENT) * TILE_ALIGNMENT
    count = divide_up(span, step)
    # The outer quarters of an overlap count for nothing: there a tile lacks the most context.
    fade = tf.clip_by_value(2 * (tf.range(overlap, dtype=tf.float32) + 0.5) / overlap - 0.5, 0, 1)[:, None, None]

    def one_band(index: tf.Tensor, tail: tf.Tensor, done: tf.TensorArray) -> tuple:
        logits = logits_of(image[index * step : (index + 1) * step + overlap])
        shared = tf.shape(tail)[0]  # 0 in the first band
        logits = tf.concat([tail + fade[:shared] * (logits[:shared] - tail), logits[shared:]], 0)
        finished = tf.where(index + 1 < count, step, tf.shape(logits)[0])
        return index + 1, logits[finished:], done.write(index, logits[:finished])

    shape = tf.TensorShape([None, None, classes])
    *_, bands = tf.while_loop(
        lambda index, *_: index < count,
        one_band,
        (0, tf.zeros([0, tf.shape(image)[1], classes]), tf.TensorArray(tf.float32, count, infer_shape=False)),
        (tf.TensorShape([]), shape, tf.TensorShape(None)),
        parallel_iterations=1,
    )
    return tf.ensure_shape(bands.concat(), shape)
