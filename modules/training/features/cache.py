"""The files of encoded views. A view is one fixed variant of an image: mirrored, zoomed or brighter.

Each file is named for the content that it was made from. So a later run finds it, whatever else has changed.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf
import xxhash

from maskline.modules import methods
from maskline.modules.digests import digest
from maskline.modules.files import whole_or_not_at_all
from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.network import FEATURES_TYPE, Weights, features_name
from maskline.modules.preprocessing.geometry import Size
from maskline.modules.training.job import FEATURES_FOLDER, Job

_VALUE_BYTES = 2
_LARGEST_FLOAT16 = 65504.0


@dataclass(frozen=True)
class Plane:
    """An input of the decoder, [height / stride, width / stride, channels]. Sides are rounded up."""

    name: str
    stride: int
    channels: int
    dtype: tf.DType


class FeatureCache:
    """A view has two files: its mask, and its planes one after the other. So a corrected label encodes nothing."""

    def __init__(self, job: Job, frozen: Weights) -> None:
        model, weights = job.plan.model, xxhash.xxh3_128()
        for name in sorted(frozen):
            weights.update(frozen[name].tobytes())
        changes = job.plan.train.augment.model_dump(exclude={"crop", "feature_dropout"})
        about = [methods.TRAINING, model.encoder, weights.hexdigest(), job.plan.runtime.precision, changes]
        about.append(job.card.model_dump(include={"normalisation", "geometry"}))
        self.folder = Path(job.folder).with_name(FEATURES_FOLDER) / digest(about)[:16]
        widths = encoder_named(model.encoder).channels_by_stride(model.encoder_stages or 4)
        self.planes = [Plane("image", 1, job.card.channels, tf.float16)]
        self.planes += [
            Plane(features_name(stride), stride, width, tf.as_dtype(FEATURES_TYPE)) for stride, width in widths.items()
        ]

    def mark_as_used(self) -> None:
        """`maskline clean` keeps the folder that was used last."""
        self.folder.mkdir(parents=True, exist_ok=True)
        os.utime(self.folder)

    def has_planes(self, key: str, size: Size) -> bool:
        values = sum(math.prod(-(-side // own.stride) for side in size) * own.channels for own in self.planes)
        return self._has(key, _VALUE_BYTES * values)

    def has_mask(self, key: str, size: Size) -> bool:
        return self._has(key, math.prod(size))

    def write_planes(self, key: str, planes: dict[str, tf.Tensor]) -> None:
        planes = planes | {"image": tf.clip_by_value(planes["image"], -_LARGEST_FLOAT16, _LARGEST_FLOAT16)}
        self._write(key, [tf.cast(planes[own.name], own.dtype) for own in self.planes])

    def write_mask(self, key: str, mask: tf.Tensor) -> None:
        self._write(key, [tf.cast(mask, tf.uint8)])

    def read_mask(self, key: tf.Tensor | str, size: tf.Tensor | Size) -> tf.Tensor:  # -> int32 [height, width]
        return tf.cast(tf.reshape(tf.io.decode_raw(self._read(key), tf.uint8), size), tf.int32)

    def read_planes(self, key: tf.Tensor, size: tf.Tensor, top: tf.Tensor, rows: tf.Tensor) -> dict[str, tf.Tensor]:
        """Up to so many rows of pixels, from a `top` that every stride divides."""
        content, start, planes = self._read(key), 0, {}
        for own in self.planes:
            height, width = tf.unstack(-(-size // own.stride))
            row_bytes, first = _VALUE_BYTES * width * own.channels, top // own.stride
            count = tf.minimum(-(-rows // own.stride), height - first)
            values = tf.io.decode_raw(
                tf.strings.substr(content, start + first * row_bytes, count * row_bytes), tf.int16
            )
            planes[own.name] = tf.bitcast(tf.reshape(values, [count, width, own.channels]), own.dtype)
            start += height * row_bytes
        return planes

    def _has(self, key: str, length: int) -> bool:
        """A file that a power cut left short counts as missing."""
        try:
            return (self.folder / key).stat().st_size == length
        except FileNotFoundError:
            return False

    def _write(self, key: str, tensors: list[tf.Tensor]) -> None:
        with whole_or_not_at_all(self.folder / key) as partial, partial.open("wb") as file:
            file.writelines(tensor.numpy().tobytes() for tensor in tensors)

    def _read(self, key: tf.Tensor | str) -> tf.Tensor:
        return tf.io.read_file(tf.strings.join([os.fsencode(self.folder), key], os.sep))
