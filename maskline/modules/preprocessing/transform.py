"""Transform's preprocessing_fn. TFX reloads this module, so it holds no classes and no state."""

from typing import Any

import tensorflow as tf
import tensorflow_transform as tft

from maskline.modules.preprocessing.pixels import decode_file, decode_raw, resize_mask, to_working_form

_MEASURED_SIDE = 512  # of a larger image, every nth pixel gives the moments


@tf.autograph.experimental.do_not_convert  # AutoGraph has nothing to do here, and is slow
def preprocessing_fn(inputs: dict[str, tf.Tensor], custom_config: dict[str, Any]) -> dict[str, tf.Tensor]:
    """Gives the resized pixels as raw bytes of their own type, and the constants that normalise them."""
    form, channels, dtype = (custom_config[key] for key in ("form", "channels", "dtype"))
    form = tuple(form) if isinstance(form, list) else form

    def one_pair(fields: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        content, is_file, height, width, png = fields
        image = tf.cond(
            is_file > 0,
            lambda: decode_file(content, channels, dtype),
            lambda: tf.cast(
                decode_raw(tf.io.decode_compressed(content, "ZLIB"), [height, width, channels], dtype),
                tf.float32,
            ),
        )
        image = to_working_form(image, form, dtype)
        size = tf.shape(image)[:2]
        rows, columns = tf.unstack(1 + (size - 1) // _MEASURED_SIDE)
        exact = tf.cast(image[::rows, ::columns], tf.float64)  # float32 loses a faint signal on a 16-bit offset
        moments = tf.concat([tf.reduce_mean(exact, [0, 1]), tf.reduce_mean(exact * exact, [0, 1])], 0)
        mask = resize_mask(tf.io.decode_png(png, 1), size)
        # Serialised tensors: a list of int64 would be several times larger, and slow.
        return tf.io.serialize_tensor(tf.cast(image, dtype)), tf.io.serialize_tensor(mask), moments

    fields = tuple(inputs[name][:, 0] for name in ("image", "is_file", "height", "width", "mask"))
    kinds = (tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.string), tf.TensorSpec([2 * channels], tf.float64))
    images, masks, moments = tf.map_fn(one_pair, fields, fn_output_signature=kinds)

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
        **{name: inputs[name] for name in ("name", "source", "foreground_share")},
    }
