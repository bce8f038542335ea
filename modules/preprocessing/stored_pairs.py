"""From Ingest's records to the pixels that Transform stores."""

from collections.abc import Callable
from functools import cache

import tensorflow as tf

from maskline.modules.preprocessing.geometry import Size
from maskline.modules.preprocessing.pixels import decode_file, decode_raw, resize_mask, to_working_form


@cache  # Transform traces its preprocessing_fn five times
def pair_resizer(form: Size | float, channels: int, dtype: str) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
    """Takes a batch of `image`, `is_file`, `height`, `width` and `mask`. Gives serialised tensors: a list of int64
    would be several times larger, and slow."""

    def one_pair(fields: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        content, is_file, height, width, png = fields
        image = tf.cond(
            is_file > 0,
            lambda: decode_file(content, channels, dtype),
            lambda: tf.cast(
                decode_raw(tf.io.decode_compressed(content, "ZLIB"), [height, width, channels], dtype), tf.float32
            ),
        )
        image = to_working_form(image, form, dtype)
        mask = resize_mask(tf.io.decode_png(png, 1), tf.shape(image)[:2])
        return tf.io.serialize_tensor(tf.cast(image, dtype)), tf.io.serialize_tensor(mask)

    signature = [tf.TensorSpec([None], kind) for kind in (tf.string, tf.int64, tf.int64, tf.int64, tf.string)]

    @tf.function(input_signature=signature, autograph=False)
    def resize_pairs(*fields: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.map_fn(one_pair, fields, fn_output_signature=(tf.string, tf.string))

    return resize_pairs
