"""What a model says of one image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.exports.card import Card


@dataclass(frozen=True)
class Prediction:
    mask: NDArray[np.uint8]  # [height, width], positions in class_names
    probabilities: NDArray[np.float32]  # [height, width, classes]
    class_names: tuple[str, ...]


class Segmenter(Protocol):
    card: Card

    @property
    def network(self) -> Callable[[np.ndarray], np.ndarray]: ...  # raw pixels at the working size -> logits

    def segment(self, raster: Raster) -> Prediction: ...
