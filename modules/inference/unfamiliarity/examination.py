"""Scores one image, from the features that the network computes for its mask anyway."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskline.modules.data.appearance import RANGES, appearance_of
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.exports.training_summary import embedding_of
from maskline.modules.inference.bands import segment_whole
from maskline.modules.inference.model import Model
from maskline.modules.inference.prediction import Prediction
from maskline.modules.inference.scenes import Scene

_OTHER_SIZE = 1.5  # times the side
_MOST = 999.0


@dataclass(frozen=True)
class Unfamiliarity:
    score: float  # 0 for a typical training image, and above 1 for an unfamiliar one
    ways: tuple[str, ...] = ()  # in which it differs: darker, brighter, blurred, other content, another size

    @property
    def is_unfamiliar(self) -> bool:
        return self.score > 1


def fields_of(found: Unfamiliarity | None) -> dict[str, Any]:
    """For JSON."""
    return {"unfamiliarity": found and found.score, "unfamiliar": found and found.is_unfamiliar}


class Examination:
    """Stands in for the model while one image is segmented."""

    def __init__(self, model: Model) -> None:
        self._model, self.card = model, model.card
        self.embeddings: list[np.ndarray] = []  # of each tile

    def network(self, images: np.ndarray) -> np.ndarray:
        logits, *features = self._model.outputs(images)
        self.embeddings += [embedding_of(own[0]) for own in features]
        return logits

    def segment(self, raster: Raster) -> Prediction:
        return segment_whole(self, raster)

    def result(self, scene: Scene) -> Unfamiliarity | None:
        """Once the scene is segmented. None for a model that has no summary of its training images."""
        if not (summary := self.card.training_summary):
            return None
        smallest, side, largest = (
            math.prod(size) ** 0.5 for size in (summary.smallest_size, scene.size, summary.largest_size)
        )
        # A model that shrinks each image doesn't mind if a larger one is soft from pixel to pixel.
        step = max(1, round(side / largest)) if self.card.geometry.mode == "resize" else 1
        own, usual = appearance_of(scene.rows, scene.size[0], step), summary.appearance
        brightness, highlight, sharpness = (usual[name].place_of(getattr(own, name)) for name in RANGES)
        scores = {"darker": -min(brightness, highlight), "brighter": brightness, "blurred": -sharpness}
        if summary.neighbours and self.embeddings:
            known = summary.neighbours
            distance = float(np.median([known.distance(embedding) for embedding in self.embeddings]))
            scores["other content"] = (distance - known.typical) / (known.limit - known.typical)
        scores = {way: round(min(score, _MOST), 2) for way, score in scores.items()}
        ways = [way for way, score in scores.items() if score > 1]
        if not smallest / _OTHER_SIZE <= side <= largest * _OTHER_SIZE:
            ways.append("another size")
        return Unfamiliarity(max(0.0, *scores.values()), tuple(ways))
