"""A model's masks for test images, kept so that the live model never predicts an image twice.

Only masks are kept. They are counted anew in each run, by today's code and against today's labels.
"""

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import tensorflow as tf

from maskline.modules.cache import file_digest
from maskline.modules.data.rasters import Raster
from maskline.modules.data.records import decode_mask, decode_raw_image, encode_mask
from maskline.modules.fingerprint import digest
from maskline.modules.serving.card import read_card
from maskline.modules.serving.model import Model

_CHECKSUM_BYTES = 32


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

    def of(self, content: bytes, is_file: bool, size: tuple[int, int], dtype: str) -> np.ndarray:
        """Takes a record's image, and gives the model's class indices."""
        path = os.path.join(self._folder, digest([hashlib.sha256(content).hexdigest(), size, dtype])[:32])
        with suppress(tf.errors.OpError), tf.io.gfile.GFile(path, "rb") as file:
            kept = file.read()
            if hashlib.sha256(kept[_CHECKSUM_BYTES:]).digest() == kept[:_CHECKSUM_BYTES]:
                return decode_mask(kept[_CHECKSUM_BYTES:])
        with self._loading:
            model = self._model = self._model or Model(self._path)
        if is_file:
            png = model.segment_file(content)
        else:
            png = encode_mask(model.segment(Raster(decode_raw_image(content, *size, dtype))).mask)
        with suppress(tf.errors.OpError), tf.io.gfile.GFile(path, "wb") as file:
            file.write(hashlib.sha256(png).digest() + png)
        return decode_mask(png)
