"""Runs the frozen encoder on the views that are not in the cache yet."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
import xxhash

from maskline.modules.environment import lone_images_are_slow
from maskline.modules.models.folding import fold_frozen
from maskline.modules.preprocessing.geometry import Size
from maskline.modules.preprocessing.pixels import as_written, normalise
from maskline.modules.training.features.cache import FeatureCache
from maskline.modules.training.features.views import View, Views
from maskline.modules.training.input.augmentation import augment
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import Job

_BATCH_PIXELS, _WAITING_PIXELS = 2**18, 2**23


@dataclass(frozen=True)
class _Piece:
    image: np.ndarray  # raw pixel values
    mask: np.ndarray
    source: int
    place: tuple[int, ...]

    @property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(np.array(self.image.shape).tobytes() + self.image.tobytes())

    def view(self, number: int) -> View:
        digest, labels = self.digest, xxhash.xxh3_64_hexdigest(self.mask.tobytes())
        key = f"{digest.hex()}-{number}"
        return View(key, f"{key}-{labels}", (self.mask.shape[0], self.mask.shape[1]), self.source, self.place)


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
                seed = np.array([int.from_bytes(piece.digest[:4], "big"), 2 * number], np.int64)
                image, mask = self._vary(*map(tf.convert_to_tensor, (piece.image, piece.mask, number, seed)))
                self._cache.write_mask(view.mask, mask)
                if not has_planes:
                    self._enqueue(view, image)
        for size in list(self._waiting):
            self._encode_waiting(size)
        return views

    def finished(self, views: list[View]) -> Views:
        """Those of them that any worker has encoded."""
        cache = self._cache
        whole = [own for own in views if cache.has_planes(own.planes, own.size) and cache.has_mask(own.mask, own.size)]
        return Views(self._job, cache, whole)

    def _pieces(self, records: Records, number: int) -> Iterator[_Piece]:
        data, pieces = self._job.description, records.dataset()
        if records.is_for_training:  # so that if time runs out, those encoded are a fair sample
            pieces = pieces.shuffle(records.shuffle_buffer, seed=1, reshuffle_each_iteration=False)
        options = tf.data.Options()
        options.autotune.enabled = False  # or freeing the iterator waits for its thread, for seconds
        loaded = pieces.map(as_written(lambda own: (own, records.load(own)))).with_options(options)
        for piece, (image, mask) in loaded.as_numpy_iterator():
            # Where the foreground is rare, there is background enough without variants of it.
            if not (number and data.is_sparse) or np.delete(piece["pixels"], data.background).any():
                yield _Piece(image, mask, int(piece["source"]), tuple(piece.get("place", np.zeros(3, int)).tolist()))

    def _varied(self, image: tf.Tensor, mask: tf.Tensor, number: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """View 0 is the image as it is. The flips take turns, so that even two views show both sides."""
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
            self._cache.write_planes(key, {"image": image} | {name: own[at] for name, own in features.items()})
            self.new_images.add(key.partition("-")[0])
        self.new_views += len(waiting)
