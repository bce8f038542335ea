"""Transform's preprocessing_fn. TFX reloads this module, so it holds no classes and no state."""

from typing import Any

import tensorflow as tf
import tensorflow_transform as tft

from maskline.modules.data.records import KEPT_FEATURES
from maskline.modules.preprocessing.pixels import RESIZER_INPUTS, as_written, pair_resizer


@as_written
def preprocessing_fn(inputs: dict[str, tf.Tensor], custom_config: dict[str, Any]) -> dict[str, tf.Tensor]:
    """Gives the resized pixels as raw bytes of their own type, and the constants that normalise them."""
    form, channels, dtype = (custom_config[key] for key in ("form", "channels", "dtype"))
    form = tuple(form) if isinstance(form, list) else form

    fields = [inputs[name][:, 0] for name in RESIZER_INPUTS]
    images, masks = pair_resizer(form, channels, dtype, custom_config["mask_planes"])(*fields)

    # From Ingest's moments, so that the analyzer's pass decodes nothing. Squares in float32 would lose a faint
    # signal on a 16-bit offset.
    means, variances = tf.split(tf.cast(inputs["moments"], tf.float64), 2, axis=1)  # [records, channels] each
    moments = tf.concat([means, variances + means**2], 1)
    mean, mean_square = tf.split(tft.mean(moments, reduce_instance_dims=False), 2)  # [channels] each
    deviation = tf.sqrt(tf.maximum(mean_square - mean**2, 0))
    deviation = tf.where(deviation > 1e-7 * tf.abs(mean), deviation, 1)  # a constant channel

    def for_each_record(constant: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.tile(tf.cast(constant, tf.float32)[None], [tf.shape(images)[0], 1]), [None, channels])

    return {
        "image": images[:, None],
        "mask": masks[:, None],
        "mean": for_each_record(mean),
        "deviation": for_each_record(deviation),
        **{name: inputs[name] for name in KEPT_FEATURES},
    }
