"""Writes the SavedModel, with its preprocessing inside and its two signatures, and reads its weights back."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from maskline.modules.cache import plain_path
from maskline.modules.config.model import ModelConfig
from maskline.modules.exports.card import CARD_FILE, Card, read_card
from maskline.modules.exports.decision import decide
from maskline.modules.exports.export_file import ExportError
from maskline.modules.exports.tiles import in_tiles
from maskline.modules.models.network import (
    ARCHITECTURES,
    Weights,
    build_network,
    deepest_features,
    named_weights,
    set_weights,
)
from maskline.modules.preprocessing.orientation import exif_orientation, upright
from maskline.modules.preprocessing.pixels import decode_file, normalise, to_working_form

_BATCH_FILES, _BATCH_PIXELS = 8, 2**19  # at most, so that memory doesn't grow with the request


def prepare(image: tf.Tensor, card: Card) -> tf.Tensor:
    """Raw pixel values of any size, as the network saw them in training."""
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
    tiled = card.geometry.mode == "tiles"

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
        """At the working size. No signature, but the part that other formats and runtimes take."""
        return raw_to_outputs(images)[0]

    def logits_of(image: tf.Tensor) -> tf.Tensor:
        return run_network(image[None])[0]

    @tf.function(input_signature=[image_spec], autograph=False)
    def segment(image: tf.Tensor) -> tf.Tensor:  # -> logits [height, width, classes]
        prepared = prepare(image, card)
        logits = in_tiles(logits_of, prepared, card.geometry, len(card.classes)) if tiled else logits_of(prepared)
        return tf.image.resize(logits, tf.shape(image)[:2], "bilinear")

    @tf.function(input_signature=[image_spec], autograph=False)
    def pixels(image: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = segment(image)
        return {"mask": decide(logits, card), "probabilities": tf.nn.softmax(logits)}

    def decoded(file: tf.Tensor) -> tf.Tensor:
        return upright(decode_file(file, card.channels, card.dtype), exif_orientation(file))

    def encoded(logits: tf.Tensor) -> tf.Tensor:
        return tf.io.encode_png(tf.cast(decide(logits, card), tf.uint8)[..., None], compression=1)

    def together(files: tf.Tensor) -> tf.Tensor:
        """Whole images share a working size, and a network is quicker on a batch."""

        def before(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            image = decoded(file)
            return prepare(image, card), tf.shape(image)[:2]

        images, sizes = _one_by_one(before, files, (tf.float32, tf.int32))
        logits = run_network(images)
        return _one_by_one(lambda own: encoded(tf.image.resize(*own, "bilinear")), (logits, sizes), tf.string)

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
    tf.io.gfile.makedirs(os.path.dirname(path))
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(card.model_dump_json(indent=2).encode())


def stored_weights(model: Path) -> Weights:
    reader = tf.train.load_checkpoint(str(plain_path(model) / "variables" / "variables"))
    # Such as weights/head-kernel/.ATTRIBUTES/VARIABLE_VALUE. TensorFlow doubles any dot in the name.
    keys = [key for key in reader.get_variable_to_shape_map() if key.startswith("weights/")]
    return {key.split("/")[1].replace("..", "."): reader.get_tensor(key) for key in keys}


def rebuilt_network(model: Path) -> keras.Model:
    """Of a SavedModel's folder."""
    card = read_card(model)
    if card.network.get("architecture", "unet") not in ARCHITECTURES:  # a card may never name code to run
        raise ExportError("the network is not one of Maskline's own")
    network = build_network(ModelConfig(**card.network), card.channels, len(card.classes), padding=card.padding)
    set_weights(network, stored_weights(model))
    return network
