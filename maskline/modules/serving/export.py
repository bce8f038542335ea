"""Writes the SavedModel, with its preprocessing inside and its two signatures."""

import os

import keras
import tensorflow as tf

from maskline.modules.models.network import named_weights
from maskline.modules.preprocessing.orientation import exif_orientation, upright
from maskline.modules.preprocessing.pixels import decode_file, normalise, resize_image
from maskline.modules.serving.card import CARD_FILE, Card


def prepare(image: tf.Tensor, card: Card) -> tf.Tensor:
    """Raw pixel values of any size, as the network saw them in training."""
    resized = resize_image(image, (card.geometry.height, card.geometry.width), card.dtype)
    return normalise(resized, card.normalisation.mean, card.normalisation.deviation)


def export_model(network: keras.Model, card: Card, folder: str) -> None:
    image_spec = tf.TensorSpec([None, None, card.channels], tf.float32, name="image")

    @tf.function(input_signature=[image_spec], autograph=False)
    def segment(image: tf.Tensor) -> tf.Tensor:  # -> logits [height, width, classes]
        logits = network(prepare(image, card)[None], training=False)[0]
        return tf.image.resize(logits, tf.shape(image)[:2], "bilinear")

    @tf.function(input_signature=[image_spec], autograph=False)
    def pixels(image: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = segment(image)
        return {"mask": tf.argmax(logits, -1, tf.int32), "probabilities": tf.nn.softmax(logits)}

    def one_file(file: tf.Tensor) -> tf.Tensor:
        image = upright(decode_file(file, card.channels, card.dtype), exif_orientation(file))
        mask = tf.cast(tf.argmax(segment(image), -1, tf.int32), tf.uint8)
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
