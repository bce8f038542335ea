"""Writes the SavedModel, with its preprocessing inside and its two signatures."""

import os

import keras
import tensorflow as tf

from maskline.modules.models.network import named_weights
from maskline.modules.preprocessing.orientation import exif_orientation, upright
from maskline.modules.preprocessing.pixels import decode_file, normalise, to_working_form
from maskline.modules.serving.card import CARD_FILE, Card
from maskline.modules.serving.decision import decide
from maskline.modules.serving.tiles import in_tiles


def prepare(image: tf.Tensor, card: Card) -> tf.Tensor:
    """Raw pixel values of any size, as the network saw them in training."""
    geometry = card.geometry
    resized = to_working_form(image, geometry.size if geometry.mode == "resize" else geometry.scale, card.dtype)
    return normalise(resized, card.normalisation.mean, card.normalisation.deviation)


def export_model(network: keras.Model, card: Card, folder: str) -> None:
    image_spec = tf.TensorSpec([None, None, card.channels], tf.float32, name="image")

    def logits_of(image: tf.Tensor) -> tf.Tensor:
        return network(image[None], training=False)[0]

    @tf.function(input_signature=[image_spec], autograph=False)
    def segment(image: tf.Tensor) -> tf.Tensor:  # -> logits [height, width, classes]
        prepared, tiled = prepare(image, card), card.geometry.mode == "tiles"
        logits = in_tiles(logits_of, prepared, card.geometry, len(card.classes)) if tiled else logits_of(prepared)
        return tf.image.resize(logits, tf.shape(image)[:2], "bilinear")

    @tf.function(input_signature=[image_spec], autograph=False)
    def pixels(image: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = segment(image)
        return {"mask": decide(logits, card), "probabilities": tf.nn.softmax(logits)}

    def one_file(file: tf.Tensor) -> tf.Tensor:
        image = upright(decode_file(file, card.channels, card.dtype), exif_orientation(file))
        mask = tf.cast(decide(segment(image), card), tf.uint8)
        return tf.io.encode_png(mask[..., None], compression=1)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="image_bytes")], autograph=False)
    def serving_default(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        # One at a time, so that memory doesn't grow with the request.
        return {"mask_bytes": tf.map_fn(one_file, image_bytes, parallel_iterations=1)}

    # Only the variables are tracked: Keras's own objects would need Keras to load.
    module = tf.Module()
    module.weights = {name: weight.value for name, weight in named_weights(network).items()}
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
