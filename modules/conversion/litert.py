"""Converts a SavedModel's network, with its normalisation, to LiteRT."""

import tensorflow as tf

from maskline.modules.exports.export_file import ExportError, in_one_line
from maskline.modules.inference.tensorflow_runtime import SavedModel


def to_litert(model: SavedModel) -> bytes:
    geometry = model.card.geometry
    size = geometry.size if geometry.mode == "resize" else (None, None)
    signature = [tf.TensorSpec([1, *size, model.card.channels], name="image")]
    function = tf.function(lambda image: {"logits": model.logits(image)}, signature, autograph=False)
    try:
        return tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], function).convert()
    except Exception as error:  # the converter's own kind is private
        raise ExportError(f"TensorFlow can't convert this network ({in_one_line(error)})") from error
