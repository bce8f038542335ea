"""What a model says of one image."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.overlays import class_colours
from maskline.modules.exports.card import Card


@dataclass(frozen=True)
class Prediction:
    mask: NDArray[np.uint8]  # [height, width], positions in class_names
    probabilities: NDArray[np.float32]  # [height, width, classes]
    class_names: tuple[str, ...]

    def _repr_png_(self) -> bytes:
        """For a notebook: the mask in colours, with the commonest class white."""
        background, file = int(np.bincount(self.mask.ravel()).argmax()), io.BytesIO()
        Image.fromarray(class_colours(len(self.class_names), background)[self.mask]).save(file, "PNG")
        return file.getvalue()


class Segmenter(Protocol):
    card: Card

    @property
    def network(self) -> Callable[[np.ndarray], np.ndarray]: ...  # raw pixels at the working size -> logits

    def segment(self, raster: Raster) -> Prediction: ...
