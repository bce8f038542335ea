"""Reads Transform's records."""

import os
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from maskline.modules.cache import cached_folder
from maskline.modules.config.train import InputConfig
from maskline.modules.serving.card import Normalisation
from maskline.modules.training.job import Job

_MEMORY_CACHE_BYTES = 512e6


def list_files(patterns: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(file for pattern in patterns for file in tf.io.gfile.glob(pattern)))


def field(record: tf.Tensor, name: str, dtype: tf.DType) -> tf.Tensor:
    return tf.io.parse_single_example(record, {name: tf.io.FixedLenFeature([], dtype)})[name]


def has_foreground(record: tf.Tensor) -> tf.Tensor:
    return field(record, "foreground_share", tf.float32) > 0


def count_with_foreground(files: Sequence[str]) -> int:
    return sum(1 for _ in tf.data.TFRecordDataset(list(files), "GZIP").filter(has_foreground))


def read_statistics(files: Sequence[str]) -> Normalisation:
    """The mean and deviation that Transform's analyzers found, which it puts in every record."""
    record = next(tf.data.TFRecordDataset(list(files), "GZIP").as_numpy_iterator())
    features = tf.train.Example.FromString(record).features.feature
    return Normalisation(**{name: tuple(features[name].float_list.value) for name in ("mean", "deviation")})


def parse(record: tf.Tensor, job: Job) -> tuple[tf.Tensor, tf.Tensor]:
    """Raw pixel values as float32 [height, width, channels], and class indices as int32 [height, width]."""
    fields = tf.io.parse_single_example(record, dict.fromkeys(("image", "mask"), tf.io.FixedLenFeature([], tf.string)))
    image = tf.ensure_shape(tf.io.parse_tensor(fields["image"], job.card.dtype), [*job.size, job.card.channels])
    mask = tf.ensure_shape(tf.io.parse_tensor(fields["mask"], tf.uint8), [*job.size, 1])
    return tf.cast(image, tf.float32), tf.cast(mask[..., 0], tf.int32)


class Records:
    """Serialised records, before any shuffling. Made once, since filling a cache takes time."""

    def __init__(self, files: Sequence[str], config: InputConfig) -> None:
        self._config, self._files = config, list(files)
        sizes = [tf.io.gfile.stat(file).length for file in files]
        self._content = None
        if config.cache == "memory" or (config.cache == "auto" and sum(sizes) <= _MEMORY_CACHE_BYTES):
            # Sorted, so that the order in which Beam's workers wrote them doesn't matter.
            self._content = tf.constant(sorted(self.dataset().as_numpy_iterator(), key=_identity), tf.string)
        elif config.cache == "disk":
            stamps = [tf.io.gfile.stat(file).mtime_nsec for file in files]
            folder = cached_folder("training-records", repr((files, sizes, stamps)), self._copy_to)
            self._files = [str(folder / os.path.basename(file)) for file in files]

    def _copy_to(self, folder: Path) -> None:
        for file in self._files:
            tf.io.gfile.copy(file, str(folder / os.path.basename(file)))

    @property
    def in_memory(self) -> bool:
        return self._content is not None

    def dataset(self) -> tf.data.Dataset:
        if self._content is not None:
            return tf.data.Dataset.from_tensor_slices(self._content)
        return tf.data.Dataset.from_tensor_slices(self._files).interleave(
            lambda file: tf.data.TFRecordDataset(file, "GZIP"),
            self._config.interleave_cycle,
            self._config.interleave_block,
        )


def _identity(record: bytes) -> tuple[int, bytes]:
    features = tf.train.Example.FromString(record).features.feature
    return features["source"].int64_list.value[0], features["name"].bytes_list.value[0]
