"""Draws flaws on good surfaces: lines and spots. They teach a U-Net what defects may look like."""

import math

import tensorflow as tf

from maskline.modules.data.labels.mapping import IGNORE

_FLAWED_SHARE, _LINE_SHARE, _TEXTURED_SHARE, _DARK_SHARE = 0.55, 0.5, 0.3, 0.65
# In pixels of the sample, from the flaw's middle to its edge.
_LINE_LENGTHS, _LINE_WIDTHS, _SPOT_WIDTHS = (16.0, 96.0), (0.7, 3.0), (2.5, 32.0)
_LEAST_TEXTURED_WIDTH = 5.0
_RIM = 0.2  # the opacity from which a pixel no longer counts as good
_CONTRASTS = (0.15, 0.7)  # of the surface's brightness
# In deviations of the data. On an even, bright surface, a share of all its light would make every flaw glaring.
_VISIBLE, _MOST_LIGHT = 0.1, 4.0


def perhaps_flawed(image: tf.Tensor, mask: tf.Tensor, black: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Draws a flaw on about half of the samples.

    The image is z-scored, [height, width, channels], and `black` are its values where there is no light. A flaw has no
    class, so the mask ignores it, but the mask's second byte gives its kind: 1 for a line, and 2 for a spot.
    """
    seeds = tf.unstack(tf.random.split(seed, 3))
    choice, kind = tf.unstack(tf.random.stateless_uniform([2], seeds[0]))
    is_line = kind < _LINE_SHARE

    def flawed() -> tuple[tf.Tensor, tf.Tensor]:
        opacity, width = _shape(tf.shape(mask), is_line, seeds[1])
        opacity *= tf.cast(mask != IGNORE, tf.float32)[..., None]
        change = opacity * _fill(image - tf.maximum(black, -_MOST_LIGHT), opacity, width, seeds[2])
        inside, strength = opacity[..., 0] > 0.5, tf.reduce_max(tf.abs(change), -1)
        # A dark line can't be seen on black, so it is labelled only where it changes something nearby.
        seen = tf.nn.max_pool2d(strength[None, ..., None], 5, 1, "SAME")[0, ..., 0] > _VISIBLE
        labels = tf.where(opacity[..., 0] > _RIM, IGNORE, mask)
        labels += tf.where(inside & seen, tf.where(is_line, 1 << 8, 2 << 8), 0)
        is_visible = tf.reduce_mean(strength[inside]) > _VISIBLE  # false for the NaN of a flaw with no pixel
        return tf.where(is_visible, image + change, image), tf.where(is_visible, labels, mask)

    return tf.cond(choice < _FLAWED_SHARE, flawed, lambda: (image, mask))


def _shape(size: tf.Tensor, is_line: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Gives the opacity of a bent, ragged ellipse, [height, width, 1], and half its width. A line is a narrow one."""
    seeds = tf.unstack(tf.random.split(seed, 4))
    row, column, turn, long, wide, bend, soft = tf.unstack(tf.random.stateless_uniform([7], seeds[0]))
    width = tf.where(is_line, _between(*_LINE_WIDTHS, wide), _between(*_SPOT_WIDTHS, wide))
    length = tf.where(is_line, _between(*_LINE_LENGTHS, long), width * _between(1, 3, long))
    rows, columns = (
        tf.range(side) - (0.1 + 0.8 * place) * side
        for side, place in zip(tf.unstack(tf.cast(size, tf.float32)), (row, column), strict=True)
    )
    rows, columns, cosine, sine = rows[:, None, None], columns[:, None], tf.cos(math.pi * turn), tf.sin(math.pi * turn)
    along, across = columns * cosine + rows * sine, rows * cosine - columns * sine
    across += bend * (0.15 * length * _noise(size, 26, seeds[1]) + 2.4 * _noise(size, 8, seeds[2]))
    radius = tf.sqrt(tf.square(along / length) + tf.square(across / width)) + 0.2 * _noise(size, 11, seeds[3])
    edge = tf.maximum(0.25 / width, 0.1) * (1 + 1.5 * soft)
    return tf.sigmoid((1 - radius) / edge), width


def _fill(light: tf.Tensor, opacity: tf.Tensor, width: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Gives the change that makes the surface darker or lighter, or that turns its grain crosswise."""
    seeds, size = tf.unstack(tf.random.split(seed, 3)), tf.shape(light)[:2]
    kind, side, contrast, grain, level = tf.unstack(tf.random.stateless_uniform([5], seeds[0]))

    def shade() -> tf.Tensor:
        tint = tf.random.stateless_uniform([light.shape[-1]], seeds[1], 0.8, 1.2)
        share = _between(*_CONTRASTS, contrast) * tint * (1 + 0.3 * grain * _noise(size, 4, seeds[2]))
        return share * tf.where(side < _DARK_SHARE, -light, tf.maximum(light, 1))

    def texture() -> tf.Tensor:
        crosswise = tf.image.resize(tf.transpose(light, [1, 0, 2]), size)
        own, other = (
            tf.math.divide_no_nan(tf.reduce_sum(opacity * pixels, [0, 1]), tf.reduce_sum(opacity))
            for pixels in (light, crosswise)
        )
        return (crosswise - other) * _between(0.7, 3, grain) + own * _between(0.7, 1.2, level) - light

    return tf.cond((kind < _TEXTURED_SHARE) & (width >= _LEAST_TEXTURED_WIDTH), texture, shade)


def _between(low: float, high: float, draw: tf.Tensor) -> tf.Tensor:
    """Spreads a draw from 0 to 1 evenly over the logarithms."""
    return low * (high / low) ** draw


def _noise(size: tf.Tensor, spacing: int, seed: tf.Tensor) -> tf.Tensor:  # -> [height, width, 1]
    """Gives random values that change over about `spacing` pixels."""
    return tf.image.resize(tf.random.stateless_normal([size[0] // spacing + 1, size[1] // spacing + 1, 1], seed), size)
