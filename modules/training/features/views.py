"""Reads encoded views, as `Records` reads pixels. Only their names are in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.preprocessing.geometry import Size
from maskline.modules.training.features.cache import FeatureCache
from maskline.modules.training.input.records import Piece
from maskline.modules.training.job import Job

Planes = dict[str, tf.Tensor]


@dataclass(frozen=True)
class View:
    planes: str  # its two keys in the cache
    mask: str
    size: Size
    source: int
    place: tuple[int, ...]  # as a piece's


class Views:
    def __init__(self, job: Job, cache: FeatureCache, views: Sequence[View]) -> None:
        self._job, self._cache, classes = job, cache, len(job.card.classes)
        self.count = self.shuffle_buffer = len(views)
        masks = (cache.read_mask(view.mask, view.size).numpy().ravel() for view in views)
        self._index = {
            "pixels": np.array([np.bincount(mask, minlength=classes)[:classes] for mask in masks], np.int32),
            "source": np.array([view.source for view in views], np.int64),
            **{
                name: tf.constant([getattr(view, name) for view in views])
                for name in ("planes", "mask", "size", "place")
            },
        }

    def dataset(self) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(self._index)

    def mask(self, piece: Piece) -> tf.Tensor:
        return self._cache.read_mask(piece["mask"], piece["size"])

    def load(self, piece: Piece) -> tuple[Planes, tf.Tensor]:
        """The whole view."""
        planes = self._cache.read_planes(piece["planes"], piece["size"], tf.constant(0), piece["size"][0])
        return planes, self.mask(piece)

    def deepest_features(self, piece: Piece) -> tf.Tensor:
        return self.load(piece)[0][self._cache.planes[-1].name]

    def window(
        self, piece: Piece, mask: tf.Tensor, place: tf.Tensor, seed: tf.Tensor, dropout: float | None
    ) -> tuple[Planes, tf.Tensor]:
        """A training sample that holds the (x, y) `place`. Its corner lies on the coarsest features' grid."""
        size, window, grid = piece["size"], self._job.window, max(own.stride for own in self._cache.planes)
        near = place[::-1] - window * tf.random.stateless_uniform([2], seed, 0.2, 0.8)
        last = -(-tf.maximum(size - window, 0) // grid)  # clipped, so that the borders are seen as often as the middle
        top, left = tf.unstack(grid * tf.clip_by_value(tf.cast(tf.round(near / grid), tf.int32), 0, last))

        def cut(rows: tf.Tensor, stride: int, fill: int = 0) -> tf.Tensor:
            height, width = (-(-side // stride) for side in window)
            part = rows[:, left // stride : left // stride + width]
            missing = [[0, height - tf.shape(part)[0]], [0, width - tf.shape(part)[1]], [0, 0]]
            return tf.ensure_shape(tf.pad(part, missing, constant_values=fill), [height, width, rows.shape[-1]])

        bands = self._cache.read_planes(piece["planes"], size, top, tf.constant(window[0]))
        planes = {own.name: cut(bands[own.name], own.stride) for own in self._cache.planes}
        if dropout:
            for own in self._cache.planes[1:]:
                kept = tf.random.stateless_uniform([own.channels], seed + (own.stride << 40)) >= dropout
                planes[own.name] *= tf.cast(tf.where(kept, 1 / (1 - dropout), 0), own.dtype)
        return planes, cut(mask[top : top + window[0], :, None], 1, IGNORE)[..., 0]
