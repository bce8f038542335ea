"""Transform's preprocessing_fn. TFX reloads this module, so it holds no classes and no state."""

from typing import Any

import tensorflow as tf
import tensorflow_transform as tft

from maskline.modules.preprocessing.pixels import decode_file, decode_raw, resize_image, resize_mask


def preprocessing_fn(inputs: dict[str, tf.Tensor], custom_config: dict[str, Any]) -> dict[str, tf.Tensor]:
    """Gives the resized pixels as raw bytes of their own type, and the constants that normalise them."""
    size, channels, dtype = tuple(custom_config["size"]), custom_config["channels"], custom_config["dtype"]

    def one_image(fields: tuple[tf.Tensor, ...]) -> tf.Tensor:
        content, is_file, height, width = fields
        image = tf.cond(
            is_file > 0,
            lambda: decode_file(content, channels, dtype),
            lambda: tf.cast(
                decode_raw(tf.io.decode_compressed(content, "ZLIB"), [height, width, channels], dtype),
                tf.float32,
            ),
        )
        return resize_image(image, size, dtype)

    fields = tuple(inputs[name][:, 0] for name in ("image", "is_file", "height", "width"))
    images = tf.map_fn(one_image, fields, fn_output_signature=tf.TensorSpec([*size, channels], tf.float32))
    masks = tf.map_fn(
        lambda png: resize_mask(tf.io.decode_png(png, 1), size),
        inputs["mask"][:, 0],
        fn_output_signature=tf.TensorSpec([*size, 1], tf.uint8),
    )

    exact = tf.cast(images, tf.float64)  # float32 loses a faint signal on a 16-bit offset
    moments = tf.concat([tf.reduce_mean(exact, [1, 2]), tf.reduce_mean(exact**2, [1, 2])], axis=1)
    mean, mean_square = tf.split(tft.mean(moments, reduce_instance_dims=False), 2)  # [channels] each
    deviation = tf.sqrt(tf.maximum(mean_square - mean**2, 0))
    deviation = tf.where(deviation > 1e-7 * tf.abs(mean), deviation, 1)  # a constant channel

    def for_each_record(constant: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.tile(tf.cast(constant, tf.float32)[None], [tf.shape(images)[0], 1]), [None, channels])

    return {
        "image": _as_bytes(tf.cast(images, dtype)),
        "mask": _as_bytes(masks),
        "mean": for_each_record(mean),
        "deviation": for_each_record(deviation),
        **{name: inputs[name] for name in ("name", "source", "foreground_share")},
    }


def _as_bytes(batch: tf.Tensor) -> tf.Tensor:
    """One serialised tensor for each record: a list of int64 would be several times larger, and slow."""
    return tf.map_fn(tf.io.serialize_tensor, batch, fn_output_signature=tf.TensorSpec([], tf.string))[:, None]
