"""Scores how unlike the training images an image is, and warns when many in a batch are."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.statistics import RANGES, appearance_of
from maskline.modules.exports.card import embedding_of
from maskline.modules.inference.model import Model
from maskline.modules.inference.predictor import segment_whole
from maskline.modules.inference.runtimes import Prediction
from maskline.modules.inference.scenes import Scene
from maskline.modules.wording import counted

_OTHER_SIZE = 1.5  # times the side
_MOST = 999.0

_BY_CHANCE, _LEAST_SHARE = 0.05, 0.15  # of the images that are unfamiliar
_WORDS = {"other content": "different in content", "another size": "of another size"}


@dataclass(frozen=True)
class Unfamiliarity:
    score: float  # 0 for a typical training image, and above 1 for an unfamiliar one
    ways: tuple[str, ...] = ()  # in which it differs: darker, brighter, blurred, other content, another size

    @property
    def is_unfamiliar(self) -> bool:
        return self.score > 1


def fields_of(found: Unfamiliarity | None) -> dict[str, Any]:
    """Gives the fields for a reply's JSON."""
    return {"unfamiliarity": found and found.score, "unfamiliar": found and found.is_unfamiliar}


class Examination:
    """Stands in for the model while one image is segmented."""

    def __init__(self, model: Model) -> None:
        self._model, self.card = model, model.card
        self.embeddings: list[np.ndarray] = []  # of each tile

    def network(self, images: np.ndarray) -> np.ndarray:
        logits, *features = self._model.outputs(images)
        self.embeddings += [embedding_of(feature[0]) for feature in features]
        return logits

    def segment(self, raster: Raster) -> Prediction:
        return segment_whole(self, raster)

    def result(self, scene: Scene) -> Unfamiliarity | None:
        """Scores the scene, once it is segmented. Gives None for a model that has no summary of its training images."""
        if not (summary := self.card.training_summary):
            return None
        smallest, side, largest = (
            math.prod(size) ** 0.5 for size in (summary.smallest_size, scene.size, summary.largest_size)
        )
        # A model that shrinks each image doesn't mind if a larger one is soft from pixel to pixel.
        step = max(1, round(side / largest)) if self.card.geometry.mode == "resize" else 1
        appearance, usual = appearance_of(scene.rows, scene.size[0], step), summary.appearance
        places = (usual[name].place_of(getattr(appearance, name)) if name in usual else 0 for name in RANGES)
        brightness, highlight, sharpness, detail = places
        scores = {"darker": -min(brightness, highlight), "brighter": brightness, "blurred": -min(sharpness, detail)}
        if summary.neighbours and self.embeddings:
            known = summary.neighbours
            distance = float(np.median([known.distance(embedding) for embedding in self.embeddings]))
            scores["other content"] = (distance - known.typical) / (known.limit - known.typical)
        scores = {way: round(min(score, _MOST), 2) for way, score in scores.items()}
        ways = [way for way, score in scores.items() if score > 1]
        if not smallest / _OTHER_SIZE <= side <= largest * _OTHER_SIZE:
            ways.append("another size")
        return Unfamiliarity(max(0.0, *scores.values()), tuple(ways))


def drift_warnings(results: Iterable[Unfamiliarity | None]) -> list[str]:
    """Warns if more images are unfamiliar than chance would give. A few in any batch are."""
    images = [result for result in results if result]
    strange, expected = [image for image in images if image.is_unfamiliar], _BY_CHANCE * len(images)
    if len(strange) > max(expected + 2.5 * expected**0.5, _LEAST_SHARE * len(images)):
        ways = Counter(way for result in strange for way in result.ways).most_common()
        if len(images) == 1:
            how = " and ".join(_WORDS.get(way, way) for way, _ in ways)
            return [f"This image is unlike those that the model was trained on: it is {how}. Its mask may be wrong."]
        how = ", ".join(f"{count:,} {_verb(count)} {_WORDS.get(way, way)}" for way, count in ways)
        return [
            f"{len(strange):,} of {len(images):,} images are unlike those that the model was trained on: {how}. "
            "Their masks may be wrong, however sure the model is. Check the camera and the light. "
            "If these images are as they should be, label some of them and train again."
        ]
    if 2 * (resized := sum("another size" in image.ways for image in images)) > len(images):
        return [
            f"{counted(resized, 'image')} {_verb(resized)} of another size than those that the model was trained on. "
            "If things in them also look larger or smaller, the masks may be wrong."
        ]
    return []


def _verb(count: int) -> str:
    return "is" if count == 1 else "are"
