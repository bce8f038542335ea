"""A model's masks for test images, kept so that the live model never predicts an image twice.

Only predictions are kept. They are counted anew in each run, by today's code and against today's labels.
"""

import hashlib
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import tensorflow as tf

from maskline.modules.data.description import Description
from maskline.modules.data.records import decode_mask, encode_mask
from maskline.modules.digests import digest
from maskline.modules.evaluation.confusion import translation
from maskline.modules.evaluation.counts import THRESHOLDS, Predicted
from maskline.modules.evaluation.examples import Example
from maskline.modules.evaluation.scoring import predict_for_scoring
from maskline.modules.exports.card import model_digest, read_card
from maskline.modules.inference.bands import fits_whole
from maskline.modules.inference.tensorflow_runtime import SavedModel

_CHECKSUM_BYTES = 32


def forget_other_models(root: str, models: Iterable[Path]) -> None:
    known = {name.rstrip("/") for name in tf.io.gfile.listdir(root)} if tf.io.gfile.isdir(root) else set()
    for name in known and known - set(map(model_digest, models)):
        with suppress(tf.errors.OpError):
            tf.io.gfile.rmtree(os.path.join(root, name))


class PredictedMasks:
    """Threads may share one. The model is loaded only if an image is new to it."""

    def __init__(self, model: Path, root: str, data: Description) -> None:
        self._card, self._path, self._folder = read_card(model), model, os.path.join(root, model_digest(model))
        self._columns = translation(self._card.classes, data.classes)
        # Only the slower signature gives probabilities, and "is there anything?" is no question in a whole scene.
        self._with_levels = data.is_sparse or len(data.classes) == 2
        self._model: SavedModel | None = None
        self._loading = threading.Lock()
        tf.io.gfile.makedirs(self._folder)

    def of(self, examples: Sequence[Example]) -> list[Predicted]:
        """In the data's class indices."""
        pngs = [self._kept(example) for example in examples]
        new = [at for at, png in enumerate(pngs) if not png]
        for at, png in zip(new, self._predict([examples[at] for at in new]) if new else [], strict=True):
            pngs[at] = png
            with suppress(tf.errors.OpError), tf.io.gfile.GFile(self._place(examples[at]), "wb") as kept:
                kept.write(hashlib.sha256(png).digest() + png)
        planes = (np.split(decode_mask(png), 1 + self._with_levels) for png in pngs)  # the levels lie below the mask
        return [Predicted(self._columns[mask], *levels) for mask, *levels in planes]

    def _place(self, example: Example) -> str:
        about = [example.mask.shape, example.dtype, self._with_levels and THRESHOLDS]
        return os.path.join(self._folder, digest([hashlib.sha256(example.content).hexdigest(), *about])[:32])

    def _kept(self, example: Example) -> bytes:
        """Empty, unless a whole one is there."""
        with suppress(tf.errors.OpError), tf.io.gfile.GFile(self._place(example), "rb") as file:
            checksum, png = file.read(_CHECKSUM_BYTES), file.read()
            if hashlib.sha256(png).digest() == checksum:
                return png
        return b""

    def _predict(self, examples: list[Example]) -> list[bytes]:
        with self._loading:
            model = self._model = self._model or SavedModel(self._path)

        def from_pixels(example: Example) -> bytes:
            mask, levels = predict_for_scoring(model, example.raster())
            return encode_mask(np.concatenate([mask, levels]) if self._with_levels else mask)

        def goes_as_file(example: Example) -> bool:
            return example.is_file and not self._with_levels and fits_whole(self._card, example.mask.shape)

        files = [at for at, example in enumerate(examples) if goes_as_file(example)]
        pngs = (
            dict(zip(files, model.segment_files([examples[at].content for at in files]), strict=True)) if files else {}
        )
        return [pngs.get(at) or from_pixels(example) for at, example in enumerate(examples)]
