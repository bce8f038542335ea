"""What thresholds and smallest regions trade: true regions found, against false alarms."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.evaluation.counts import FOUND_SHARE
from maskline.modules.inference.regions import LabelledRegions

THRESHOLDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)
REGION_SIZES = (0, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class Point:
    """Recall and false alarms are counted as the gate counts them. A share of nothing is None."""

    threshold: float | None
    min_region: int | None
    recall: float | None
    found: int
    regions: int
    false_alarm_rate: float | None
    false_alarms: int  # clean images with anything marked
    clean_images: int
    false_regions: int  # that touch no true region of their class, in any image
    iou: float | None  # the mean over the foreground's classes

    @property
    def quality(self) -> float:
        """IoU and the F1 score of regions, weighed alike."""
        return (self.iou or 0) + 2 * self.found / max(1, self.regions + self.found + self.false_regions)


@dataclass(frozen=True)
class Aim:
    min_recall: float | None = None
    max_false_alarms: float | None = None

    @classmethod
    def of(cls, rules: GateConfig) -> "Aim":
        return cls(
            rules.min_region_recall or None, rules.max_false_alarm_rate if rules.max_false_alarm_rate < 1 else None
        )

    def __bool__(self) -> bool:
        return self != Aim()

    def __str__(self) -> str:
        parts = [f"a region recall of at least {self.min_recall:g}"] if self.min_recall is not None else []
        if self.max_false_alarms is not None:
            parts.append(f"a false-alarm rate of at most {self.max_false_alarms:g}")
        return " and ".join(parts)

    def slack(self, point: Point) -> float:
        """By how many standard errors the point meets the aim; below 0 if it doesn't."""
        slacks = [math.inf]
        for limit, value, count, sign in (
            (self.min_recall, point.recall, point.regions, 1),
            (self.max_false_alarms, point.false_alarm_rate, point.clean_images, -1),
        ):
            if limit is not None:
                error = math.sqrt(max(limit * (1 - limit), 1e-9) / max(count, 1))
                slacks.append(-math.inf if value is None else sign * (value - limit) / error)
        return min(slacks)

    def best_of(self, points: Iterable[Point]) -> Point | None:
        """New images will score a little differently, so one that meets the aim with room to spare comes first."""
        meeting = [point for point in points if self.slack(point) >= 0 and point.found]
        best = max((point.quality for point in meeting), default=0)
        return max(
            (point for point in meeting if point.quality >= best / 2),  # room is not worth useless masks
            key=lambda candidate: (min(self.slack(candidate), 1), candidate.quality - _caution(candidate)),
            default=None,
        )


class Curve:
    """Adds up images. Each is given as one mask for each threshold, with no small region removed yet."""

    def __init__(
        self, classes: int, background: int, thresholds: Sequence[float | None], sizes: Sequence[int | None]
    ) -> None:
        self._classes, self._background, self._thresholds, self._sizes = classes, background, thresholds, sizes
        self._regions = self._clean_images = 0
        self._true_pixels = np.zeros(classes)
        self._counts = np.zeros((len(thresholds), len(sizes), 3), np.int64)  # found, false alarms, false regions
        self._pixels = np.zeros((len(thresholds), len(sizes), 2, classes))  # hit, and predicted

    def add(self, truth: np.ndarray, masks: Iterable[np.ndarray], least: np.ndarray | None = None) -> None:
        """`least` is each class's smallest region in these masks, [sizes, classes]; by default the size itself."""
        if least is None:
            least = np.array([size or 0 for size in self._sizes])[:, None].repeat(self._classes, 1)
        true = LabelledRegions(truth)
        wanted = (true.classes != self._background) & (true.classes != IGNORE)
        is_clean = not wanted.any() and bool((true.classes != IGNORE).any())
        self._regions += int(wanted.sum())
        self._clean_images += is_clean
        self._true_pixels += self._by_class(true.classes, true.areas * wanted)
        for row, mask in enumerate(masks):
            drawn = LabelledRegions(mask)
            # Stretches of a row in which neither mask changes.
            starts = np.union1d(true.starts, drawn.starts)
            ours, theirs = (
                side.region_of_run[np.searchsorted(side.starts, starts, "right") - 1] for side in (drawn, true)
            )
            marked = np.diff(starts, append=truth.size) * (drawn.classes[ours] != self._background)
            marked *= true.classes[theirs] != IGNORE
            hits = marked * (drawn.classes[ours] == true.classes[theirs])
            marked_in, hits_in = np.bincount(ours, marked), np.bincount(ours, hits)
            for column, sizes in enumerate(least):
                kept = drawn.areas >= sizes.take(drawn.classes, mode="clip")
                found = wanted & (np.bincount(theirs, hits * kept[ours]) >= FOUND_SHARE * true.areas)
                false = np.count_nonzero(kept & (marked_in > 0) & (hits_in == 0))
                self._counts[row, column] += found.sum(), is_clean and false > 0, false
                self._pixels[row, column] += [
                    self._by_class(drawn.classes, pixels * kept) for pixels in (hits_in, marked_in)
                ]

    def _by_class(self, classes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        return np.bincount(classes, pixels, self._classes)[: self._classes]

    def points(self) -> list[Point]:
        present, regions, clean = self._true_pixels > 0, self._regions, self._clean_images

        def point(row: int, column: int) -> Point:
            found, alarms, false = self._counts[row, column].tolist()
            hit, predicted = self._pixels[row, column][:, present]
            iou = float(np.mean(hit / (self._true_pixels[present] + predicted - hit))) if regions else None
            recall, rate = found / regions if regions else None, alarms / clean if clean else None
            return Point(
                self._thresholds[row], self._sizes[column], recall, found, regions, rate, alarms, clean, false, iou
            )

        return [point(*place) for place in np.ndindex(self._counts.shape[:2])]


def _caution(point: Point) -> float:
    """New images may hold smaller regions than these, so a larger minimum must earn its place."""
    return 0.01 * math.log2(1 + (point.min_region or 0) / 4) + 0.01 * abs((point.threshold or 0.5) - 0.5)


def frontier(points: Iterable[Point]) -> list[Point]:
    """Those that no other beats: each finds more than the one before, and has more false alarms."""
    best: list[Point] = []
    for point in sorted(points, key=lambda candidate: (false_count(candidate), -candidate.found, -candidate.quality)):
        if point.found > (best[-1].found if best else 0):
            best.append(point)
    return best


def false_count(point: Point) -> int:
    """Where no image is clean, false regions take the place of false alarms."""
    return point.false_alarms if point.clean_images else point.false_regions
