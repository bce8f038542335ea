"""Turns one image's logits into its mask, its regions and its score, by the card's operating point."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.exports.card import SCORE_TEMPERATURE, Card

_MOST_MEASURED_PIXELS = 2**24  # in a region's box


@dataclass(frozen=True)
class Region:
    name: str  # of its class
    area: int
    left: int
    top: int
    width: int
    height: int
    confidence: float  # the mean probability of its class
    # In pixels. None if the region's box is too large.
    length: float | None  # along its skeleton
    mean_thickness: float | None
    max_thickness: float | None
    perimeter: float | None


def softmax(logits: np.ndarray) -> np.ndarray:  # [classes, rows, width]
    powers = np.exp(logits - logits.max(0))
    powers /= powers.sum(0)
    return powers


def likeliest(logits: np.ndarray, logit_offsets: list[float]) -> np.ndarray:
    """Picks each pixel's class. It goes plane by plane, which is several times as quick as argmax."""
    planes = (plane - np.float32(shift) if shift else plane for plane, shift in zip(logits, logit_offsets, strict=True))
    best = next(planes).copy()
    mask = np.zeros(best.shape, np.uint8)
    for index, plane in enumerate(planes, start=1):
        np.maximum(mask, (plane > best).view(np.uint8) * np.uint8(index), out=mask)
        np.maximum(best, plane, out=best)
    if not np.isfinite(best.max()):
        raise UnreadableError("makes the model answer NaN or infinity")
    return mask


def margins(logits: np.ndarray, background: int) -> np.ndarray:  # [classes, rows, width] -> [rows, width]
    """Says by how much the likeliest foreground class leads the background."""
    return reduce(np.maximum, (plane for at, plane in enumerate(logits) if at != background)) - logits[background]


class PartScore:
    """How likely a part is to have a defect: the highest margin of any pixel, plus a bonus for the area that is marked.

    It is a soft maximum over the pixels whose margin is above 0. So a small, clear defect and a large, faint one both
    score high, and a faint speck does not. With no such pixel it is the highest margin, which is below 0.
    """

    def __init__(self, background: int) -> None:
        self._background, self._peak, self._soft = background, -math.inf, -math.inf

    def add(self, logits: np.ndarray) -> None:
        lead = margins(logits, self._background)
        self._peak = max(self._peak, peak := float(lead.max()))
        if 0 < peak < math.inf:
            weights = np.exp((lead[lead > 0] - np.float32(peak)) / np.float32(SCORE_TEMPERATURE))
            self._soft = float(np.logaddexp(self._soft, peak / SCORE_TEMPERATURE + math.log(weights.sum())))

    @property
    def value(self) -> float:
        return round(max(self._peak, SCORE_TEMPERATURE * self._soft), 4)


class Judgement(NamedTuple):
    """Of one image."""

    score: float
    regions: int

    def fields(self) -> dict[str, Any]:
        return {"verdict": "flagged" if self.regions else "clean", "score": self.score, "count": self.regions}


def count_regions(bands: Iterable[np.ndarray], background: int) -> int:
    tracker = None
    for band in bands:
        if tracker or (band != background).any():  # so that a clean image needs no SciPy
            from maskline.modules.tasks.regions import RegionTracker

            tracker = tracker or RegionTracker(background)
            tracker.add(band, None)
    return tracker.count() if tracker else 0


class MaskBuilder:
    """One image's mask. It is kept packed until the last band is in, since a region may reach across all of them."""

    def __init__(self, card: Card, with_regions: bool = False) -> None:
        self._card, self._with_regions = card, with_regions
        self._packed: list[bytes] = []
        self._last = np.zeros((0, 0), np.uint8)
        self._tracker, self._score = None, PartScore(card.background)
        if with_regions or any(card.min_region.values()):
            from maskline.modules.tasks.regions import RegionTracker

            self._tracker = RegionTracker(card.background, [card.min_region.get(name, 0) for name in card.class_names])

    def add(self, logits: np.ndarray) -> None:
        if self._last.size:
            self._packed.append(zlib.compress(self._last.data, 1))
        self._last = mask = likeliest(logits, self._card.logit_offsets)
        self._score.add(logits)
        if self._tracker:
            confidence = np.take_along_axis(softmax(logits), mask[None], 0)[0] if self._with_regions else None
            self._tracker.add(mask, confidence)

    def bands(self) -> Iterator[np.ndarray]:
        """Gives the finished mask in bands of [rows, width] class indices."""
        for number, packed in enumerate([*self._packed, None]):
            mask = self._last
            if packed:
                mask = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(-1, mask.shape[1])
            if self._is_passed:
                yield np.full_like(mask, self._card.background)
            else:
                yield self._tracker.without_small_regions(number, mask) if self._tracker else mask

    @property
    def _is_passed(self) -> bool:
        return self._card.min_score is not None and self._score.value < self._card.min_score

    def judgement(self) -> Judgement:
        if self._tracker and not self._is_passed:
            return Judgement(self._score.value, self._tracker.count())
        return Judgement(self._score.value, count_regions(self.bands(), self._card.background))

    def regions(self, most: int | None = None) -> list[Region]:
        """Measures the regions, and gives the largest first."""
        assert self._tracker and self._with_regions
        regions = [] if self._is_passed else self._tracker.kept()[:most]
        mask = np.concatenate(list(self.bands())) if regions else self._last
        return [
            Region(
                *(self._card.class_names[index], area, left, top, right - left, bottom - top, round(confidence, 4)),
                *_measured(mask[top:bottom, left:right], index, area),
            )
            for index, area, left, top, right, bottom, confidence in regions
        ]


def _measured(box: np.ndarray, index: int, area: int) -> tuple[float | None, float | None, float | None, float | None]:
    if box.size > _MOST_MEASURED_PIXELS:
        return None, None, None, None
    from maskline.modules.tasks.regions import Regions, measure_region

    regions = Regions.of(box == index)  # other regions may reach into the box
    labels, number = regions.labels, 1 + np.flatnonzero(regions.areas == area)[0]
    length, mean, greatest, perimeter = (round(float(value), 1) for value in measure_region(labels == number))
    return length, mean, greatest, perimeter
