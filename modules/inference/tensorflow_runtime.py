"""Calls a SavedModel, as any client would."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maskline.modules.cache import plain_path
from maskline.modules.data.decoding.images import conform
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.environment import tensorflow_environment
from maskline.modules.errors import InputError
from maskline.modules.exports.card import read_card
from maskline.modules.inference.prediction import Prediction


class SavedModel:
    def __init__(self, path: Path) -> None:
        self.path, self.card = path, read_card(path)

        os.environ.update(tensorflow_environment() | os.environ)
        import tensorflow as tf  # only now, so that a wrong path is refused at once

        try:
            self._loaded = tf.saved_model.load(str(plain_path(path)))
        except Exception as error:  # TensorFlow raises many kinds for a damaged folder
            raise InputError(
                f"{path} can't be loaded, so its files may be damaged: {error}\n"
                "Restore it from a backup, or choose another version with --model."
            ) from error
        self.logits = self._loaded.logits  # the network alone, as exports/saved_model.py describes it

    def network(self, images: np.ndarray) -> np.ndarray:
        """A method, so that whoever holds it keeps the model's variables alive."""
        return self.logits(images).numpy()

    def outputs(self, images: np.ndarray) -> list[np.ndarray]:
        if not self.card.keeps_features:
            return [self.network(images)]
        return [own.numpy() for own in self._loaded.outputs(images)]

    def segment(self, raster: Raster) -> Prediction:
        pixels = conform(raster, self.card.channels, self.card.dtype).astype(np.float32)
        outputs = self._loaded.signatures["pixels"](image=pixels)
        mask, probabilities = outputs["mask"].numpy().astype(np.uint8), outputs["probabilities"].numpy()
        return Prediction(mask, probabilities, self.card.class_names)

    def segment_files(self, contents: Sequence[bytes]) -> list[bytes]:
        """JPEG or PNG files in, PNGs of class indices out."""
        files = np.array(contents, dtype=object)
        return self._loaded.signatures["serving_default"](image_bytes=files)["mask_bytes"].numpy().tolist()
