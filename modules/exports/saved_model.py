"""Writes the SavedModel, with decoding, tiling, thresholds and the removal of small regions inside its graph."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from maskline.modules.cache import plain_path
from maskline.modules.exports.card import CARD_FILE, SCORE_TEMPERATURE, Card
from maskline.modules.models.layers import margin_of
from maskline.modules.models.network import Weights, deepest_features, named_weights
from maskline.modules.preprocessing.geometry import TILE_ALIGNMENT, Geometry
from maskline.modules.preprocessing.pixels import decode_file, exif_orientation, normalise, to_working_form, upright

Logits = Callable[[tf.Tensor], tf.Tensor]  # [height, width, channels] -> [height, width, classes]

_FEW_CLASSES = 4

_BATCH_FILES, _BATCH_PIXELS = 8, 2**19  # at most, so that memory doesn't grow with the request


def in_tiles(logits_of: Logits, image: tf.Tensor, geometry: Geometry, classes: int) -> tf.Tensor:
    def turned(pixels: tf.Tensor) -> tf.Tensor:
        return tf.transpose(pixels, [1, 0, 2])

    def of_band(band: tf.Tensor) -> tf.Tensor:
        def of_tile(tile: tf.Tensor) -> tf.Tensor:
            return turned(logits_of(turned(tile)))

        return turned(_in_bands(of_tile, turned(band), geometry.width, geometry.overlap, classes))

    return _in_bands(of_band, image, geometry.height, geometry.overlap, classes)


def _in_bands(logits_of: Logits, image: tf.Tensor, most: int, overlap: int, classes: int) -> tf.Tensor:
    """Predicts in bands of about equal height, each fading into the next. `most` is at least three overlaps."""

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


def decide(logits: tf.Tensor, card: Card) -> tf.Tensor:  # [height, width, classes] -> int32 [height, width]
    mask = _likeliest(logits, card.logit_offsets)
    if card.min_score is not None:
        mask = tf.where(part_score(logits, card) < card.min_score, card.background, mask)
    if not card.min_region:
        return mask
    least = tf.constant([card.min_region.get(item.name, 0) for item in card.classes])
    return tf.where(region_areas(mask, card.background) < tf.gather(least, mask), card.background, mask)


def part_score(logits: tf.Tensor, card: Card) -> tf.Tensor:
    """As PartScore in tasks/decoding.py."""
    margin = margin_of(tf.ensure_shape(logits, [None, None, len(card.classes)]), card.background)
    peak = tf.reduce_max(margin)
    weights = tf.where(margin > 0, tf.exp((margin - peak) / SCORE_TEMPERATURE), 0)
    area = tf.clip_by_value(tf.reduce_sum(weights), 1, card.score_area or tf.float32.max)
    return peak + SCORE_TEMPERATURE * tf.math.log(area)


def _likeliest(logits: tf.Tensor, logit_offsets: list[float]) -> tf.Tensor:
    if len(logit_offsets) > _FEW_CLASSES:
        return tf.argmax(logits - tf.constant(logit_offsets) if any(logit_offsets) else logits, -1, tf.int32)
    # Over so short an axis, argmax and broadcasting are several times slower than whole planes.
    best, *others = (
        plane - shift for plane, shift in zip(tf.unstack(logits, len(logit_offsets), -1), logit_offsets, strict=True)
    )
    mask = tf.zeros_like(best, tf.int32)
    for index, plane in enumerate(others, start=1):
        mask, best = tf.maximum(mask, index * tf.cast(plane > best, tf.int32)), tf.maximum(best, plane)
    return mask


def region_areas(mask: tf.Tensor, background: int) -> tf.Tensor:
    """Gives, for each pixel outside the background, the area of its 8-connected region.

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


def prepare(image: tf.Tensor, card: Card) -> tf.Tensor:
    """Resizes and normalises raw pixel values of any size, as training did."""
    geometry = card.geometry
    form = geometry.size if geometry.mode == "resize" else geometry.scale
    resized = to_working_form(image, form, card.dtype, geometry.multiple)
    return normalise(resized, card.normalisation.mean, card.normalisation.deviation)


def _one_by_one(function: Callable[[Any], Any], elements: Any, types: Any) -> Any:
    return tf.map_fn(function, elements, fn_output_signature=types, parallel_iterations=1)


def _in_batches(function: Callable[[tf.Tensor], tf.Tensor], files: tf.Tensor, size: int) -> tf.Tensor:
    def one_more(done: tf.Tensor) -> list[tf.Tensor]:
        return [tf.concat([done, function(files[tf.size(done) : tf.size(done) + size])], 0)]

    start, shapes = [files[:0]], [tf.TensorShape([None])]
    return tf.while_loop(lambda done: tf.size(done) < tf.size(files), one_more, start, shapes, parallel_iterations=1)[0]


def export_model(network: keras.Model, card: Card, folder: str) -> None:
    image_spec = tf.TensorSpec([None, None, card.channels], tf.float32, name="image")
    tiled, classes = card.geometry.mode == "tiles", len(card.classes)

    features = deepest_features(network) if card.keeps_features else None
    whole = network if features is None else keras.Model(network.input, [network.output, features])

    @tf.function(input_signature=[tf.TensorSpec([None, None, None, card.channels])], autograph=False)
    def logits_and_features(images: tf.Tensor) -> list[tf.Tensor]:
        return tf.nest.flatten(whole(images, training=False))

    def run_network(images: tf.Tensor) -> tf.Tensor:
        return logits_and_features(images)[0]

    @tf.function(input_signature=logits_and_features.input_signature, autograph=False)
    def raw_to_outputs(images: tf.Tensor) -> list[tf.Tensor]:
        return logits_and_features(normalise(images, card.normalisation.mean, card.normalisation.deviation))

    @tf.function(input_signature=logits_and_features.input_signature, autograph=False)
    def raw_to_logits(images: tf.Tensor) -> tf.Tensor:
        """Runs the network at the working size. It is no signature, but the part that other formats take."""
        return raw_to_outputs(images)[0]

    def logits_of(image: tf.Tensor) -> tf.Tensor:
        return run_network(image[None])[0]

    @tf.function(input_signature=[image_spec], autograph=False)
    def segment(image: tf.Tensor) -> tf.Tensor:  # -> [height, width, outputs]
        prepared = prepare(image, card)
        logits = in_tiles(logits_of, prepared, card.geometry, len(card.outputs)) if tiled else logits_of(prepared)
        return tf.image.resize(logits, tf.shape(image)[:2], "bilinear")

    @tf.function(input_signature=[image_spec], autograph=False)
    def pixels(image: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = segment(image)
        logits, maps = outputs[..., :classes], {"maps": outputs[..., classes:]} if card.objects else {}
        return {"mask": decide(logits, card), "probabilities": tf.nn.softmax(logits), **maps}

    def decoded(file: tf.Tensor) -> tf.Tensor:
        return upright(decode_file(file, card.channels, card.dtype), exif_orientation(file))

    def encoded(logits: tf.Tensor) -> tf.Tensor:
        return tf.io.encode_png(tf.cast(decide(logits[..., :classes], card), tf.uint8)[..., None], compression=1)

    def together(files: tf.Tensor) -> tf.Tensor:
        """Predicts files in one batch, which is quicker. Whole images share a working size."""

        def before(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            image = decoded(file)
            return prepare(image, card), tf.shape(image)[:2]

        images, sizes = _one_by_one(before, files, (tf.float32, tf.int32))
        logits = run_network(images)
        return _one_by_one(
            lambda arguments: encoded(tf.image.resize(*arguments, "bilinear")), (logits, sizes), tf.string
        )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="image_bytes")], autograph=False)
    def serving_default(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        if tiled:
            return {"mask_bytes": _one_by_one(lambda file: encoded(segment(decoded(file))), image_bytes, tf.string)}
        batch_size = max(1, min(_BATCH_FILES, _BATCH_PIXELS // math.prod(card.geometry.size)))
        return {"mask_bytes": _in_batches(together, image_bytes, batch_size)}

    # Only the variables are tracked: Keras's own objects would need Keras to load.
    module = tf.Module()
    module.weights = {name: weight.value for name, weight in named_weights(network).items()}
    module.logits, module.outputs = raw_to_logits, raw_to_outputs
    tf.saved_model.save(
        module,
        folder,
        signatures={"serving_default": serving_default, "pixels": pixels},
        options=tf.saved_model.SaveOptions(experimental_custom_gradients=False),
    )
    path = os.path.join(folder, CARD_FILE)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(card.model_dump_json(indent=2).encode())


def stored_weights(model: Path) -> Weights:
    reader = tf.train.load_checkpoint(str(plain_path(model) / "variables" / "variables"))
    # Such as weights/head-kernel/.ATTRIBUTES/VARIABLE_VALUE. TensorFlow doubles any dot in the name.
    keys = [key for key in reader.get_variable_to_shape_map() if key.startswith("weights/")]
    return {key.split("/")[1].replace("..", "."): reader.get_tensor(key) for key in keys}
