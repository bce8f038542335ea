"""Random changes that move an image and its mask together. A seed fixes them."""

import math

import tensorflow as tf

from maskline.modules.config.train import PlannedAugment
from maskline.modules.data.labels.mapping import IGNORE


def augment(
    image: tf.Tensor, mask: tf.Tensor, config: PlannedAugment, seed: tf.Tensor, place: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Takes a z-scored [height, width, channels] image and its mask. A crop will hold the (x, y) `place`."""
    draws = tf.unstack(tf.random.stateless_uniform([12], seed, -1, 1))
    flips = config.flip_horizontal or config.flip_vertical or config.quarter_turns
    if flips or config.rotation or config.zoom or config.crop:
        image, mask = _move(image, mask, config, [*draws[:7], draws[11]], place)
    return _relight(image, config, draws[7:11], seed + 1), mask


def _move(
    image: tf.Tensor, mask: tf.Tensor, config: PlannedAugment, draws: list[tf.Tensor], place: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Moves image and mask by one map from output to input pixels, so that they are resampled at most once."""
    mirror, flip, quarter, turn, zoom, across, down, warp = draws
    turn, zoom = (tf.where(warp < 2 * config.warped_share - 1, draw, 0) for draw in (turn, zoom))
    window = config.crop or tuple(image.shape[axis] or tf.shape(image)[axis] for axis in (0, 1))
    angle = math.radians(config.rotation) * turn + (tf.floor(2 * quarter) * math.pi / 2 if config.quarter_turns else 0)
    cosine, sine = tf.cos(angle), tf.sin(angle)
    if not config.rotation:
        cosine, sine = tf.round(cosine), tf.round(sine)
    signs = [
        tf.where((draw < 0) & on, -1.0, 1.0)
        for draw, on in ((mirror, config.flip_horizontal), (flip, config.flip_vertical))
    ]
    matrix = tf.stack([[cosine, -sine], [sine, cosine]]) * tf.stack(signs) / (1 + config.zoom * zoom)  # on (x, y)

    source_centre, window_centre = ((tf.cast(size[::-1], tf.float32) - 1) / 2 for size in (tf.shape(mask), window))
    reach = tf.linalg.matvec(tf.abs(matrix), window_centre)
    slack = tf.maximum(source_centre - reach, 0)
    shift = slack * tf.stack([across, down])
    if place is not None:  # clipped, so that the image's borders are seen as often as its middle
        shift = tf.clip_by_value(place - source_centre + 0.6 * reach * tf.stack([across, down]), -slack, slack)
    # Whole pixels, so that flips, quarter turns and crops blur nothing.
    offset = tf.round(source_centre + shift - tf.linalg.matvec(matrix, window_centre))
    transform = tf.concat([matrix[0], offset[:1], matrix[1], offset[1:], [0, 0]], 0)[None]

    def resample(pixels: tf.Tensor, interpolation: str, fill: float) -> tf.Tensor:
        moved = tf.raw_ops.ImageProjectiveTransformV3(
            images=pixels[None], transforms=transform, output_shape=window, interpolation=interpolation, fill_value=fill
        )
        return tf.ensure_shape(moved[0], [*(config.crop or image.shape[:2]), pixels.shape[-1]])

    # Beyond the image lie zeros, which a convolution also sees past any edge; the loss ignores those pixels.
    # A mirror image there gave more false regions along the edges.
    exact = not (config.rotation or config.zoom)
    return resample(image, "NEAREST" if exact else "BILINEAR", 0), resample(mask[..., None], "NEAREST", IGNORE)[..., 0]


def _relight(image: tf.Tensor, config: PlannedAugment, draws: list[tf.Tensor], seed: tf.Tensor) -> tf.Tensor:
    brightness, contrast, gamma, noise = draws
    if config.gamma:
        low, span = tf.reduce_min(image), tf.reduce_max(image) - tf.reduce_min(image)
        image = low + span * tf.math.divide_no_nan(image - low, span) ** (1 + config.gamma * gamma)
    if config.contrast:
        middle = tf.reduce_mean(image, [0, 1])
        image = middle + (image - middle) * (1 + config.contrast * contrast)
    if config.noise:
        image += config.noise * tf.abs(noise) * tf.random.stateless_normal(tf.shape(image), seed)
    return image + config.brightness * brightness if config.brightness else image
