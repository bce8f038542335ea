"""Writes files of records, and reads Transform's at the working resolution: as whole images, or in pieces."""

import glob
import itertools
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from maskline.modules.cache import cached_folder
from maskline.modules.data.records import Record
from maskline.modules.exports.card import Normalisation
from maskline.modules.inference.predictor import tile_spans
from maskline.modules.preprocessing.pixels import as_written, labels_from, resize_image, resize_mask, scaled_size
from maskline.modules.training.job import Job

# `source`, the `pixels` of each class, and either the serialised `image` and `mask` or their `index` in memory.
Piece = dict[str, tf.Tensor]
_MEMORY_CACHE_BYTES = 512e6
_SHUFFLE_BYTES, _SHUFFLE_PIECES = 128e6, 1024


def serialise(record: Record) -> bytes:
    example = tf.train.Example()
    for name, values in record.items():
        kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(values[0])]
        getattr(example.features.feature[name], kind).value.extend(values)
    return example.SerializeToString(deterministic=True)


def record_writer(file: str) -> tf.io.TFRecordWriter:
    """Opens a file for records. TFX expects GZIP, but nothing is compressed: training plans its memory by file
    sizes."""
    return tf.io.TFRecordWriter(file, tf.io.TFRecordOptions("GZIP", compression_level=0))


def list_files(patterns: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(file for pattern in patterns for file in glob.glob(pattern)))


def _fields(record: tf.Tensor, **types: tf.DType) -> dict[str, tf.Tensor]:
    return tf.io.parse_single_example(record, {name: tf.io.FixedLenFeature([], kind) for name, kind in types.items()})


def key_of(source: int, name: bytes) -> str:
    """Names a record among those of all sources."""
    return f"{source}/{name.decode()}"


def _is_among(record: tf.Tensor, keys: Iterable[str]) -> tf.Tensor:
    fields = _fields(record, name=tf.string, source=tf.int64)
    key = tf.strings.join([tf.strings.as_string(fields["source"]), fields["name"]], "/")  # as key_of
    return tf.reduce_any(key == tf.constant(sorted(keys), tf.string))


def count_with_foreground(files: Sequence[str]) -> int:
    records = tf.data.TFRecordDataset(list(files), "GZIP")
    return sum(
        1 for _ in records.filter(lambda item: _fields(item, foreground_share=tf.float32)["foreground_share"] > 0)
    )


def first_images(files: Sequence[str], dtype: str, count: int) -> Iterator[tf.Tensor]:
    """Gives some images as Transform stored them. Those with foreground come first."""
    for wanted in (True, False):
        for record in tf.data.TFRecordDataset(list(files), "GZIP"):
            fields = _fields(record, image=tf.string, foreground_share=tf.float32)
            if bool(fields["foreground_share"] > 0) == wanted:
                yield tf.io.parse_tensor(fields["image"], dtype)
                if not (count := count - 1):
                    return


def read_statistics(files: Sequence[str]) -> Normalisation:
    """Gives the mean and deviation that Transform's analyzers found, which the first record holds."""
    record = next(tf.data.TFRecordDataset(list(files), "GZIP").as_numpy_iterator())
    features = tf.train.Example.FromString(record).features.feature
    return Normalisation(**{name: tuple(features[name].float_list.value) for name in ("mean", "deviation")})


class Records:
    """Pieces, before any shuffling. Made once, since filling a cache takes time.

    For training, a large image is cut into several. For validation it stays whole, and the predictor tiles it.
    """

    def __init__(self, job: Job, files: Sequence[str], training: bool, only: Sequence[str] | None = None) -> None:
        """Those for training leave out the good parts that are held back. `only` are keys."""
        self._job, self._files, self.is_for_training, self._only = job, list(files), training, only
        config, geometry = job.plan.train.input, job.card.geometry
        sizes = [os.path.getsize(file) for file in files]
        if isinstance(job.stored, tuple):
            self._shrink = math.sqrt(math.prod(geometry.size) / math.prod(job.stored))
        else:
            self._shrink = geometry.scale / job.stored
        size = sum(sizes) * self._shrink**2
        self._index: Piece | None = None
        if only is not None or config.cache == "memory" or (config.cache == "auto" and size <= _MEMORY_CACHE_BYTES):
            self._fill_memory()
        elif config.cache == "disk":
            stamps = [os.stat(file).st_mtime_ns for file in files]
            folder = cached_folder("training-records", repr((files, sizes, stamps)), self._copy_to)
            self._files = [str(folder / os.path.basename(file)) for file in files]
        self.count = job.train_records
        if training and (geometry.mode == "tiles" or job.held_back or not set(files) <= set(job.train_files)):
            self.count = int(self.dataset().reduce(0, as_written(lambda count, _: count + 1)))
        fitting = int(np.clip(_SHUFFLE_BYTES * self.count / max(size, 1), 16, _SHUFFLE_PIECES))
        self.shuffle_buffer = config.shuffle_buffer or (self.count if self._index else fitting)

    def _copy_to(self, folder: Path) -> None:
        for file in self._files:
            shutil.copyfile(file, folder / os.path.basename(file))

    def _fill_memory(self) -> None:
        # Sorted, so that the order in which Beam's workers wrote them doesn't matter.
        pieces = sorted(self.dataset().as_numpy_iterator(), key=lambda piece: (piece["source"], piece["name"]))
        arrays = ("image", *self._job.task.targets)
        self._content = {key: tf.constant([piece.pop(key) for piece in pieces], tf.string) for key in arrays}
        self._index = {key: tf.constant(np.array([piece[key] for piece in pieces])) for key in ("source", "pixels")}
        self._index["index"] = tf.range(len(pieces))
        self.keys = [key_of(piece["source"], piece["name"]) for piece in pieces]

    def dataset(self) -> tf.data.Dataset:
        if self._index:
            return tf.data.Dataset.from_tensor_slices(self._index)
        config = self._job.plan.train.input
        records = tf.data.Dataset.from_tensor_slices(self._files).interleave(
            as_written(lambda file: tf.data.TFRecordDataset(file, "GZIP")),
            config.interleave_cycle,
            config.interleave_block,
        )
        if (only := self._only) is not None:
            records = records.filter(as_written(lambda record: _is_among(record, only)))
        if self.is_for_training and self._job.held_back:
            records = records.filter(as_written(lambda record: ~_is_among(record, self._job.held_back)))
        return records.map(self._at_working_size, config.parallelism or None).flat_map(self._cut)

    def load(self, piece: Piece) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives raw pixel values as float32 [height, width, channels], and the labels as int32 [height, width]."""
        if self._index:
            piece = {key: tf.gather(content, piece["index"]) for key, content in self._content.items()}
        geometry = self._job.card.geometry
        image, mask = self._parse(piece, geometry.size if geometry.mode == "resize" else (None, None))
        return tf.cast(image, tf.float32), labels_from(mask)

    def arrays(self, pieces: tf.data.Dataset) -> Iterator[tuple[Piece, tuple[np.ndarray, np.ndarray]]]:
        """Loads these pieces of `dataset()`, for NumPy."""
        options = tf.data.Options()
        options.autotune.enabled = False  # or freeing the iterator waits for its thread, for seconds
        return pieces.map(as_written(lambda piece: (piece, self.load(piece)))).with_options(options).as_numpy_iterator()

    def network_inputs(self) -> Iterator[tuple[Piece, np.ndarray, np.ndarray]]:
        """Gives each training piece, or each tile of the validation images, with its mask. The order is shuffled."""
        pieces = self.dataset().shuffle(self.shuffle_buffer, seed=1, reshuffle_each_iteration=False)
        for piece, (image, mask) in self.arrays(pieces):
            if self.is_for_training:
                yield piece, image, mask
                continue
            yield from ((piece, image[window], mask[window]) for window in tile_windows(self._job, image))

    def _parse(self, fields: Piece, size: tuple[int | None, int | None]) -> tuple[tf.Tensor, tf.Tensor]:
        card = self._job.card
        image = tf.ensure_shape(tf.io.parse_tensor(fields["image"], card.dtype), [*size, card.channels])
        return image, tf.ensure_shape(
            tf.io.parse_tensor(fields["mask"], tf.uint8), [*size, self._job.description.mask_planes]
        )

    @as_written
    def _at_working_size(self, record: tf.Tensor) -> Piece:
        fields, card = _fields(record, image=tf.string, mask=tf.string, name=tf.string, source=tf.int64), self._job.card
        image, mask = self._parse(fields, (None, None))
        if self._job.stored not in (card.geometry.size, card.geometry.scale):
            geometry = card.geometry
            size = geometry.size if geometry.mode == "resize" else scaled_size(image, self._shrink, geometry.multiple)
            image = tf.cast(resize_image(tf.cast(image, tf.float32), size, card.dtype), card.dtype)
            mask = resize_mask(mask, size)
        return fields | {"image": image, "mask": mask}

    @as_written
    def _cut(self, whole: Piece) -> tf.data.Dataset:
        """Cuts a training image into pieces that overlap by half a patch, so that no patch loads a whole scene."""
        geometry, classes = self._job.card.geometry, len(self._job.card.classes)
        overlap = tf.constant(self._job.window) // 2 if geometry.mode == "tiles" else 0
        span = tf.maximum(tf.shape(whole["image"])[:2] - overlap, 1)
        counts = -(-span // (tf.constant(geometry.size) - overlap))  # rows and columns
        counts = counts if self.is_for_training else tf.ones_like(counts)

        @as_written
        def piece(number: tf.Tensor) -> Piece:
            place = tf.stack([number // counts[1], number % counts[1]])
            start, end = span * place // counts, span * (place + 1) // counts + overlap
            image, mask = (whole[key][start[0] : end[0], start[1] : end[1]] for key in ("image", "mask"))
            pixels = tf.math.bincount(tf.cast(mask[..., 0], tf.int32), minlength=classes, maxlength=classes)
            parts = {"image": tf.io.serialize_tensor(image), "mask": tf.io.serialize_tensor(mask)}
            return whole | parts | {"pixels": tf.ensure_shape(pixels, [classes])}

        return tf.data.Dataset.from_tensor_slices(tf.range(counts[0] * counts[1])).map(piece)


def tile_windows(job: Job, image: np.ndarray) -> list[tuple[slice, slice]]:
    """Gives the tiles in which the predictor cuts this image."""
    spans = tile_spans((len(image), image.shape[1]), job.card.geometry)
    return [(slice(*rows), slice(*columns)) for rows, columns in itertools.product(*spans)]
