"""A model's masks for test images, kept so that the live model never predicts an image twice.

Only masks are kept. They are counted anew in each run, by today's code and against today's labels.
"""

import hashlib
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from maskline.modules.cache import file_digest
from maskline.modules.data.rasters import Raster
from maskline.modules.data.records import decode_mask, decode_raw_image, encode_mask
from maskline.modules.fingerprint import digest
from maskline.modules.serving.card import read_card
from maskline.modules.serving.model import Model

_CHECKSUM_BYTES = 32


class RecordImage(NamedTuple):
    content: bytes
    is_file: bool
    size: tuple[int, int]
    dtype: str


def _model_digest(model: Path) -> str:
    return digest([file_digest(file) for file in (model / "saved_model.pb", *sorted(model.glob("variables/*")))])[:24]


def forget_other_models(root: str, models: Iterable[Path]) -> None:
    known = {name.rstrip("/") for name in tf.io.gfile.listdir(root)} if tf.io.gfile.isdir(root) else set()
    for name in known and known - set(map(_model_digest, models)):
        with suppress(tf.errors.OpError):
            tf.io.gfile.rmtree(os.path.join(root, name))


class PredictedMasks:
    """Threads may share one. The model is loaded only if an image is new to it."""

    def __init__(self, model: Path, root: str) -> None:
        self.card = read_card(model)
        self._path, self._folder = model, os.path.join(root, _model_digest(model))
        self._model: Model | None = None
        self._loading = threading.Lock()
        tf.io.gfile.makedirs(self._folder)

    def of(self, images: Sequence[RecordImage]) -> list[np.ndarray]:
        """The model's class indices for each."""
        pngs = {image: self._kept(image) for image in images}
        if new := [image for image, png in pngs.items() if not png]:
            pngs |= self._predict(new)
        return [decode_mask(pngs[image]) for image in images]

    def _place(self, image: RecordImage) -> str:
        name = digest([hashlib.sha256(image.content).hexdigest(), image.size, image.dtype])[:32]
        return os.path.join(self._folder, name)

    def _kept(self, image: RecordImage) -> bytes:
        """Empty, unless a whole one is there."""
        with suppress(tf.errors.OpError), tf.io.gfile.GFile(self._place(image), "rb") as file:
            checksum, png = file.read(_CHECKSUM_BYTES), file.read()
            if hashlib.sha256(png).digest() == checksum:
                return png
        return b""

    def _predict(self, images: list[RecordImage]) -> dict[RecordImage, bytes]:
        with self._loading:
            model = self._model = self._model or Model(self._path)
        files = [image for image in images if image.is_file]
        pngs = dict(zip(files, model.segment_files([file.content for file in files]) if files else [], strict=True))
        for image in images:
            if not image.is_file:
                pixels = decode_raw_image(image.content, *image.size, image.dtype)
                pngs[image] = encode_mask(model.segment(Raster(pixels)).mask)
            with suppress(tf.errors.OpError), tf.io.gfile.GFile(self._place(image), "wb") as kept:
                kept.write(hashlib.sha256(pngs[image]).digest() + pngs[image])
        return pngs
