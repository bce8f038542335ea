"""Turns one image's logits into its mask, its regions and its score, by the card's operating point."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.exports.card import SCORE_TEMPERATURE, Card

if TYPE_CHECKING:
    from maskline.modules.tasks.regions import Patch

Rows = Callable[[int, int], np.ndarray]  # top, bottom -> [rows, width, channels]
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
    id: int = 0  # from 1, the largest first
    # In pixels, where the image's top left corner is 0, 0.
    centre_x: float = 0.0
    centre_y: float = 0.0
    mean_intensity: Sequence[float] = ()  # of each channel
    max_intensity: Sequence[float] = ()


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
    The bonus stops at that of `area` pixels, or large false alarms would outrank small defects.
    """

    def __init__(self, background: int, area: float | None) -> None:
        self._background, self._peak, self._soft = background, -math.inf, -math.inf
        self._most_bonus = SCORE_TEMPERATURE * math.log(area or math.inf)

    def add(self, logits: np.ndarray) -> None:
        lead = margins(logits, self._background)
        self._peak = max(self._peak, peak := float(lead.max()))
        if 0 < peak < math.inf:
            weights = np.exp((lead[lead > 0] - np.float32(peak)) / np.float32(SCORE_TEMPERATURE))
            self._soft = float(np.logaddexp(self._soft, peak / SCORE_TEMPERATURE + math.log(weights.sum())))

    @property
    def value(self) -> float:
        soft = max(self._peak, SCORE_TEMPERATURE * self._soft)
        return round(min(soft, self._peak + self._most_bonus), 4)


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
        self.card, self._with_regions = card, with_regions
        self._packed: list[bytes] = []
        self.last_band = np.zeros((0, 0), np.uint8)
        self._tracker, self.score = None, PartScore(card.background, card.score_area)
        if with_regions or any(card.min_region.values()):
            from maskline.modules.tasks.regions import RegionTracker

            self._tracker = RegionTracker(card.background, [card.min_region.get(name, 0) for name in card.class_names])

    def add(self, logits: np.ndarray) -> None:
        if self.last_band.size:
            self._packed.append(zlib.compress(self.last_band.data, 1))
        self.last_band = mask = likeliest(logits, self.card.logit_offsets)
        self.score.add(logits)
        if self._tracker:
            confidence = np.take_along_axis(softmax(logits), mask[None], 0)[0] if self._with_regions else None
            self._tracker.add(mask, confidence)

    def _added(self) -> Iterator[np.ndarray]:
        for packed in self._packed:
            yield np.frombuffer(zlib.decompress(packed), np.uint8).reshape(-1, self.last_band.shape[1])
        yield self.last_band

    def bands(self) -> Iterator[np.ndarray]:
        """Gives the finished mask in bands of [rows, width] class indices."""
        for number, mask in enumerate(self._added()):
            if self.is_passed:
                yield np.full_like(mask, self.card.background)
            else:
                yield self._tracker.without_small_regions(number, mask) if self._tracker else mask

    def mask(self) -> np.ndarray:
        return np.concatenate(list(self.bands()))

    def objects(self) -> np.ndarray | None:
        """Gives the whole image's object numbers, if the model keeps objects apart."""
        return None

    @property
    def is_passed(self) -> bool:
        return self.card.min_score is not None and self.score.value < self.card.min_score

    def judgement(self) -> Judgement:
        if self._tracker and not self.is_passed:
            return Judgement(self.score.value, self._tracker.count())
        return Judgement(self.score.value, count_regions(self.bands(), self.card.background))

    def numbers(self) -> Iterator[np.ndarray]:
        """Gives each pixel's region by its id, or 0, in the same bands as the mask."""
        assert self._tracker and self._with_regions
        for number, mask in enumerate(self._added()):
            yield np.zeros(mask.shape, np.int32) if self.is_passed else self._tracker.numbered(number, mask)

    def patches(self) -> Iterator["Patch"]:
        """Cuts out the regions, in the order of their ids."""
        from maskline.modules.tasks.regions import Patch, Regions

        assert self._tracker and self._with_regions
        regions = [] if self.is_passed else self._tracker.kept()
        mask = self.mask() if regions else self.last_band
        for index, area, left, top, right, bottom, _ in regions:
            inside = mask[top:bottom, left:right] == index
            if np.count_nonzero(inside) > area:  # other regions reach into the box
                found = Regions.of(inside)
                inside = found.labels == 1 + np.flatnonzero(found.areas == area)[0]
            yield Patch(index, top, left, inside)

    def regions(self, rows: Rows, most: int | None = None) -> list[Region]:
        """Measures the regions, and gives the largest first. `rows` reads the image."""
        regions = self._described(most)
        return _with_pixels(regions, self.numbers(), rows) if regions else []

    def confidences(self) -> list[float]:
        """Gives the regions' mean probabilities, in the order of their ids."""
        assert self._tracker
        return [] if self.is_passed else [confidence for *_, confidence in self._tracker.kept()]

    def _described(self, most: int | None) -> list[Region]:
        return [
            described(self.card.class_names[patch.index], patch, confidence)
            for confidence, patch in zip(self.confidences()[:most], self.patches(), strict=False)
        ]


def described(name: str, patch: "Patch", confidence: float) -> Region:
    """Measures what the shape alone can tell."""
    from maskline.modules.tasks.regions import measure_region

    (height, width), area = patch.inside.shape, int(np.count_nonzero(patch.inside))
    length = mean = greatest = perimeter = None
    if height * width <= _MOST_MEASURED_PIXELS:
        length, mean, greatest, perimeter = (round(float(value), 1) for value in measure_region(patch.inside))
    box = patch.left, patch.top, width, height
    return Region(name, area, *box, round(confidence, 4), length, mean, greatest, perimeter)


def _with_pixels(regions: list[Region], bands: Iterable[np.ndarray], rows: Rows) -> list[Region]:
    """Adds each region's id, centre and intensities. `bands` are the image's ids."""
    count, channels, top = len(regions), rows(0, 1).shape[2], 0
    sums, peaks = np.zeros((2 + channels, count)), np.full((channels, count), -np.inf)
    for band in bands:
        down, across = np.nonzero((band > 0) & (band <= count))
        if len(down):
            owners, values = band[down, across] - 1, rows(top, top + len(band))[down, across].T.astype(float)
            sums += [np.bincount(owners, plane, count) for plane in (across + 0.5, top + down + 0.5, *values)]
            for of_channel, plane in zip(peaks, values, strict=True):
                np.maximum.at(of_channel, owners, plane)
        top += len(band)

    def completed(at: int) -> Region:
        x, y, *means = (sums[:, at] / regions[at].area).tolist()
        mean, most = ([float(f"{value:.7g}") for value in values] for values in (means, peaks[:, at]))
        centre = {"centre_x": round(x, 2), "centre_y": round(y, 2)}
        return replace(regions[at], id=at + 1, **centre, mean_intensity=mean, max_intensity=most)  # type: ignore[arg-type]

    return list(map(completed, range(count)))
