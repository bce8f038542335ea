"""Runs a frozen encoder once on each view, which is one fixed variant of an image, and keeps and reads the results.

Each file is named for the content that it was made from. So a later run finds it, whatever else has changed.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import xxhash

from maskline.modules import events, methods
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.labels.objects import classes_of
from maskline.modules.environment import lone_images_are_slow
from maskline.modules.events import Listener
from maskline.modules.files import atomic_write, digest
from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.folding import fold_frozen
from maskline.modules.models.network import FEATURES_TYPE, Weights, features_name
from maskline.modules.preprocessing.geometry import Size
from maskline.modules.preprocessing.pixels import labels_from, normalise
from maskline.modules.training.input.augmentation import augment
from maskline.modules.training.input.records import Piece, Records
from maskline.modules.training.job import FEATURES_FOLDER, Job
from maskline.modules.wording import counted

_VALUE_BYTES = 2
_LARGEST_FLOAT16 = 65504.0

Planes = dict[str, tf.Tensor]

_BATCH_PIXELS, _WAITING_PIXELS = 2**18, 2**23


@dataclass(frozen=True)
class Plane:
    """An input of the decoder, [height / stride, width / stride, channels]. Sides are rounded up."""

    name: str
    stride: int
    channels: int
    dtype: tf.DType


def view_key(image: np.ndarray, number: int = 0) -> str:
    """Names a view by the float32 pixels that it is made from. View 0 is the image as it is."""
    return f"{xxhash.xxh3_128_hexdigest(np.array(image.shape).tobytes() + image.tobytes())}-{number}"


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
        widths = encoder_named(model.encoder).channels_by_stride(model.stages)
        self._mask_planes = job.description.mask_planes
        self.planes = [Plane("image", 1, job.card.channels, tf.float16)]
        self.planes += [
            Plane(features_name(stride), stride, width, tf.as_dtype(FEATURES_TYPE)) for stride, width in widths.items()
        ]

    def mark_as_used(self) -> None:
        """Touches the folder, since `maskline clean` keeps the one that was used last."""
        self.folder.mkdir(parents=True, exist_ok=True)
        os.utime(self.folder)

    def has_planes(self, key: str, size: Size) -> bool:
        values = sum(math.prod(-(-side // plane.stride) for side in size) * plane.channels for plane in self.planes)
        return self._has(key, _VALUE_BYTES * values)

    def has_mask(self, key: str, size: Size) -> bool:
        return self._has(key, self._mask_planes * math.prod(size))

    def write_planes(self, key: str, planes: dict[str, tf.Tensor]) -> None:
        planes = planes | {"image": tf.clip_by_value(planes["image"], -_LARGEST_FLOAT16, _LARGEST_FLOAT16)}
        self._write(key, [tf.cast(planes[plane.name], plane.dtype) for plane in self.planes])

    def write_mask(self, key: str, mask: tf.Tensor) -> None:
        self._write(key, [tf.cast(mask, tf.uint8) if self._mask_planes == 1 else mask])

    def read_mask(self, key: tf.Tensor | str, size: tf.Tensor | Size) -> tf.Tensor:  # -> int32 [height, width]
        planes = tf.io.decode_raw(self._read(key), tf.uint8)
        return labels_from(tf.reshape(planes, [size[0], size[1], self._mask_planes]))

    def read_planes(self, key: tf.Tensor, size: tf.Tensor, top: tf.Tensor, rows: tf.Tensor) -> dict[str, tf.Tensor]:
        """Reads up to so many rows of pixels, from a `top` that every stride divides."""
        content, start, planes = self._read(key), 0, {}
        for plane in self.planes:
            height, width = tf.unstack(-(-size // plane.stride))
            row_bytes, first = _VALUE_BYTES * width * plane.channels, top // plane.stride
            count = tf.minimum(-(-rows // plane.stride), height - first)
            values = tf.io.decode_raw(
                tf.strings.substr(content, start + first * row_bytes, count * row_bytes), tf.int16
            )
            planes[plane.name] = tf.bitcast(tf.reshape(values, [count, width, plane.channels]), plane.dtype)
            start += height * row_bytes
        return planes

    def read_whole(self, key: tf.Tensor | str, size: tf.Tensor) -> Planes:
        return self.read_planes(key, size, tf.constant(0), size[0])

    def deepest_features(self, key: tf.Tensor | str, size: tf.Tensor) -> tf.Tensor:
        return self.read_whole(key, size)[self.planes[-1].name]

    def _has(self, key: str, length: int) -> bool:
        """Says whether a file is there. One that a power cut left short counts as missing."""
        try:
            return (self.folder / key).stat().st_size == length
        except FileNotFoundError:
            return False

    def _write(self, key: str, tensors: list[tf.Tensor]) -> None:
        with atomic_write(self.folder / key) as partial, partial.open("wb") as file:
            file.writelines(tensor.numpy().tobytes() for tensor in tensors)

    def _read(self, key: tf.Tensor | str) -> tf.Tensor:
        return tf.io.read_file(tf.strings.join([os.fsencode(self.folder), key], os.sep))


@dataclass(frozen=True)
class View:
    planes: str  # its two keys in the cache
    mask: str
    size: Size
    source: int


class Views:
    def __init__(self, job: Job, cache: FeatureCache, views: Sequence[View]) -> None:
        self._job, self.cache, classes = job, cache, len(job.card.classes)
        self.count = self.shuffle_buffer = len(views)
        masks = (classes_of(cache.read_mask(view.mask, view.size).numpy()).ravel() for view in views)
        self._index = {
            "pixels": np.array([np.bincount(mask, minlength=classes)[:classes] for mask in masks], np.int32),
            "source": np.array([view.source for view in views], np.int64),
            **{name: tf.constant([getattr(view, name) for view in views]) for name in ("planes", "mask", "size")},
        }

    def dataset(self) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(self._index)

    def mask(self, piece: Piece) -> tf.Tensor:
        return self.cache.read_mask(piece["mask"], piece["size"])

    def load(self, piece: Piece) -> tuple[Planes, tf.Tensor]:
        return self.cache.read_whole(piece["planes"], piece["size"]), self.mask(piece)

    def window(
        self, piece: Piece, mask: tf.Tensor, place: tf.Tensor, seed: tf.Tensor, dropout: float
    ) -> tuple[Planes, tf.Tensor]:
        """Cuts a training sample that holds the (x, y) `place`. Its corner lies on the coarsest features' grid."""
        size, window, grid = piece["size"], self._job.window, max(plane.stride for plane in self.cache.planes)
        near = place[::-1] - window * tf.random.stateless_uniform([2], seed, 0.2, 0.8)
        last = -(-tf.maximum(size - window, 0) // grid)  # clipped, so that the borders are seen as often as the middle
        top, left = tf.unstack(grid * tf.clip_by_value(tf.cast(tf.round(near / grid), tf.int32), 0, last))

        def cut(rows: tf.Tensor, stride: int, fill: int = 0) -> tf.Tensor:
            height, width = (-(-side // stride) for side in window)
            part = rows[:, left // stride : left // stride + width]
            missing = [[0, height - tf.shape(part)[0]], [0, width - tf.shape(part)[1]], [0, 0]]
            return tf.ensure_shape(tf.pad(part, missing, constant_values=fill), [height, width, rows.shape[-1]])

        bands = self.cache.read_planes(piece["planes"], size, top, tf.constant(window[0]))
        planes = {plane.name: cut(bands[plane.name], plane.stride) for plane in self.cache.planes}
        if dropout:
            for plane in self.cache.planes[1:]:
                kept = tf.random.stateless_uniform([plane.channels], seed + (plane.stride << 40)) >= dropout
                planes[plane.name] *= tf.cast(tf.where(kept, 1 / (1 - dropout), 0), plane.dtype)
        return planes, cut(mask[top : top + window[0], :, None], 1, IGNORE)[..., 0]


@dataclass(frozen=True)
class _Piece:
    image: np.ndarray  # raw pixel values
    mask: np.ndarray
    source: int

    def view(self, number: int) -> View:
        key, labels = view_key(self.image, number), xxhash.xxh3_64_hexdigest(self.mask.tobytes())
        return View(key, f"{key}-{labels}", (self.mask.shape[0], self.mask.shape[1]), self.source)


class Encoding:
    """One worker's part. Workers take turns at the views, and each can then read them all."""

    def __init__(self, job: Job, encoder: keras.Model, cache: FeatureCache, worker: int = 0, workers: int = 1) -> None:
        self._job, self._cache, self._worker, self._workers = job, cache, worker, workers
        self._waiting: defaultdict[Size, dict[str, tf.Tensor]] = defaultdict(dict)  # for others of their size
        self.new_images: set[str] = set()
        self.new_views = 0
        encoder, channels = fold_frozen(encoder), job.card.channels
        self._run_encoder = tf.function(encoder, autograph=False).get_concrete_function(
            tf.TensorSpec([None, None, None, channels])
        )
        signature = [tf.TensorSpec([None, None, channels]), tf.TensorSpec([None, None], tf.int32)]
        signature += [tf.TensorSpec([], tf.int32), tf.TensorSpec([2], tf.int64)]
        self._vary = tf.function(self._varied, autograph=False).get_concrete_function(*signature)

    def encode(self, records: Records, number: int, goes_on: Callable[[], bool] = lambda: True) -> list[View]:
        """Lists this view of every piece, and encodes this worker's for as long as `goes_on`, or at least one."""
        views = []
        for at, piece in enumerate(self._pieces(records, number)):
            views.append(view := piece.view(number))
            has_planes = self._cache.has_planes(view.planes, view.size)
            if at % self._workers != self._worker or (has_planes and self._cache.has_mask(view.mask, view.size)):
                continue
            if has_planes or goes_on() or not (at or number):
                seed = np.array([int(view.planes[:8], 16), 2 * number], np.int64)
                image, mask = self._vary(*map(tf.convert_to_tensor, (piece.image, piece.mask, number, seed)))
                self._cache.write_mask(view.mask, mask)
                if not has_planes:
                    self._enqueue(view, image)
        for size in list(self._waiting):
            self._encode_waiting(size)
        return views

    def encode_views(
        self, sets: Sequence[Records], listener: Listener, goes_on: Callable[[], bool]
    ) -> list[list[View]]:
        """Gives the views of each set. Every set gets its first view before any gets a second."""

        def tell_and_ask() -> bool:
            listener(events.progress("Encoding", note=counted(self.new_views, "view")))
            return goes_on()

        views: list[list[View]] = [[] for _ in sets]
        for number in range(self._job.plan.train.views):
            for of_set, records in zip(views, sets, strict=True):
                of_set += self.encode(records, number, tell_and_ask)
        return views

    def finished(self, views: list[View]) -> Views:
        """Gives those of the views that any worker has encoded."""
        cache = self._cache
        whole = [
            view for view in views if cache.has_planes(view.planes, view.size) and cache.has_mask(view.mask, view.size)
        ]
        return Views(self._job, cache, whole)

    def _pieces(self, records: Records, number: int) -> Iterator[_Piece]:
        data = self._job.description
        for piece, image, mask in records.network_inputs():  # shuffled, so if time runs out, these are a fair sample
            # Where the foreground is rare, there is background enough without variants of it.
            if not (number and data.is_sparse) or np.delete(piece["pixels"], data.background).any():
                yield _Piece(image, mask, int(piece["source"]))

    def _varied(self, image: tf.Tensor, mask: tf.Tensor, number: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Makes a view. View 0 is the image as it is. The flips take turns, so that even two views show both sides."""
        config, normalisation = self._job.plan.train.augment, self._job.card.normalisation
        image = normalise(image, normalisation.mean, normalisation.deviation)
        flips = [axis for axis, on in ((1, config.flip_horizontal), (0, config.flip_vertical)) if on]
        others = config.model_copy(update={"flip_horizontal": False, "flip_vertical": False, "crop": None})

        def varied() -> tuple[tf.Tensor, tf.Tensor]:
            axes = tf.constant(flips, tf.int32)[tf.bitwise.bitwise_and(number, 2 ** tf.range(len(flips))) > 0]
            return augment(tf.reverse(image, axes), tf.reverse(mask, axes), others, seed)

        return tf.cond(number > 0, varied, lambda: (image, mask))

    def _enqueue(self, view: View, image: tf.Tensor) -> None:
        self._waiting[view.size][view.planes] = image
        pixels = {size: math.prod(size) * len(images) for size, images in self._waiting.items()}
        if max(pixels.values()) >= _BATCH_PIXELS or sum(pixels.values()) >= _WAITING_PIXELS or len(pixels) > 8:
            self._encode_waiting(max(pixels, key=pixels.__getitem__))

    def _encode_waiting(self, size: Size) -> None:
        waiting = self._waiting.pop(size)
        images = list(waiting.values()) * (2 if len(waiting) == 1 and lone_images_are_slow() else 1)
        features = self._run_encoder(tf.stack(images))
        for at, (key, image) in enumerate(waiting.items()):
            self._cache.write_planes(key, {"image": image} | {name: batch[at] for name, batch in features.items()})
            self.new_images.add(key.partition("-")[0])
        self.new_views += len(waiting)
