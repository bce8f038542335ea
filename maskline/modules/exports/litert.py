"""Converts a SavedModel's network, with its normalisation, to LiteRT."""

import tensorflow as tf

from maskline.modules.serving.saved_model import SavedModel


def to_litert(model: SavedModel) -> bytes:
    geometry = model.card.geometry
    size = geometry.size if geometry.mode == "resize" else (None, None)
    signature = [tf.TensorSpec([1, *size, model.card.channels], name="image")]
    function = tf.function(lambda image: {"logits": model.logits(image)}, signature, autograph=False)
    return tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], function).convert()
