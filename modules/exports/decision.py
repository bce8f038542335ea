"""From logits to a mask, inside the graph: thresholds, and then the smallest region that counts."""

import tensorflow as tf

from maskline.modules.exports.card import Card

_FEW_CLASSES = 4


def decide(logits: tf.Tensor, card: Card) -> tf.Tensor:  # [height, width, classes] -> int32 [height, width]
    mask = _likeliest(logits, card.handicaps)
    if not card.min_region:
        return mask
    least = tf.constant([card.min_region.get(item.name, 0) for item in card.classes])
    return tf.where(region_areas(mask, card.background) < tf.gather(least, mask), card.background, mask)


def _likeliest(logits: tf.Tensor, handicaps: list[float]) -> tf.Tensor:
    if len(handicaps) > _FEW_CLASSES:
        return tf.argmax(logits - tf.constant(handicaps) if any(handicaps) else logits, -1, tf.int32)
    # Over so short an axis, argmax and broadcasting are several times slower than whole planes.
    best, *others = (
        plane - shift for plane, shift in zip(tf.unstack(logits, len(handicaps), -1), handicaps, strict=True)
    )
    mask = tf.zeros_like(best, tf.int32)
    for index, plane in enumerate(others, start=1):
        mask, best = tf.maximum(mask, index * tf.cast(plane > best, tf.int32)), tf.maximum(best, plane)
    return mask


def region_areas(mask: tf.Tensor, background: int) -> tf.Tensor:
    """For each pixel outside the background, the area of its 8-connected region.

    TensorFlow has no operation for this. Here the runs in each row are joined by union-find, in a few rounds.
    """
    padded = tf.pad(mask, [[0, 1], [1, 1]], constant_values=background)  # so that no neighbour is in another row
    line, width = tf.reshape(padded, [-1]), tf.shape(padded)[1]
    starts = line != tf.concat([[-1], line[:-1]], 0)
    runs = tf.cumsum(tf.cast(starts, tf.int32)) - 1

    # Where two runs touch, the one that starts later has the other above or below its start, or just before.
    origins = tf.cast(tf.where(starts & (line != background))[:, 0], tf.int32)
    neighbours = tf.maximum(origins[:, None] + tf.stack([-width - 1, -width, width - 1, width]), 0)  # [runs, 4]
    joined = tf.gather(line, neighbours) == tf.gather(line, origins)[:, None]
    pairs = tf.stack([tf.broadcast_to(origins[:, None], tf.shape(neighbours))[joined], neighbours[joined]])
    pairs = tf.gather(runs, pairs)  # [2, joins]

    def apart(roots: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(tf.gather(roots, pairs[0]) != tf.gather(roots, pairs[1]))

    def merge(roots: tf.Tensor) -> list[tf.Tensor]:
        ends = tf.gather(roots, pairs)
        roots = tf.tensor_scatter_nd_min(roots, tf.reduce_max(ends, 0)[:, None], tf.reduce_min(ends, 0))
        return tf.while_loop(lambda up: tf.reduce_any(tf.gather(up, up) != up), lambda up: [tf.gather(up, up)], [roots])

    (roots,) = tf.while_loop(apart, merge, [tf.range(runs[-1] + 1)])
    regions = tf.gather(roots, runs)
    return tf.reshape(tf.gather(tf.math.bincount(regions), regions), tf.shape(padded))[:-1, 1:-1]
