"""What thresholds and smallest regions trade: true regions found, against false alarms."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.exports.card import Evidence
from maskline.modules.tasks.counts import FOUND_SHARE
from maskline.modules.tasks.matching import Matching, counting_merit
from maskline.modules.tasks.regions import LabelledRegions

THRESHOLDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)
MIN_REGIONS = (0, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
USUAL_FALSE_ALARMS, _LEAST_FALSE_ALARMS = 0.05, 0.001
_FALSE_ALARM_COST = 2  # a further 1% of good parts flagged must catch a further 2% of the defects
_TAIL = 5  # highest scores, from which the rest of the tail is guessed
_GAIN_FOR_A_STEP = {False: 0.002, True: 0.01}  # that a threshold needs for each step away from 0.5, by `by_regions`
_GAIN_FOR_A_CHANGE = 0.01  # in the objects' F1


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
    unit: Literal["region", "object", "part"] = "region"  # what `found` and `regions` count
    min_score: float | None = None  # only for parts
    count_error: float | None = None  # only for objects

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
        return self.describe("region")

    def describe(self, unit: str) -> str:
        parts = [f"a {unit} recall of at least {self.min_recall:g}"] if self.min_recall is not None else []
        if self.max_false_alarms is not None:
            parts.append(f"a false-alarm rate of at most {self.max_false_alarms:g}")
        return " and ".join(parts)

    def false_alarms_to_aim_at(self, good_parts: int) -> float:
        """Keeps below a stated limit by one standard error, or by half of it, as new parts will score differently.

        With none, it keeps half a standard error below the usual aim, since photos of one part count for less than
        their number. But few good parts raise that aim: a limit far above them all is a guess that costs defects.
        """
        if (limit := self.max_false_alarms) is None:
            usual = USUAL_FALSE_ALARMS - _standard_error(USUAL_FALSE_ALARMS, good_parts) / 2
            return float(np.clip(1 / (good_parts + 1), usual, 2 * USUAL_FALSE_ALARMS))
        return max(limit - _standard_error(limit, good_parts), limit / 2, _LEAST_FALSE_ALARMS)

    def slack(self, point: Point) -> float:
        """Says by how many standard errors the point meets the aim; below 0 if it doesn't."""
        slacks = [math.inf]
        for limit, value, count, sign in (
            (self.min_recall, point.recall, point.regions, 1),
            (self.max_false_alarms, point.false_alarm_rate, point.clean_images, -1),
        ):
            if limit is not None:
                error = _standard_error(limit, count)
                slacks.append(-math.inf if value is None else sign * (value - limit) / error)
        return min(slacks)

    def best_of(self, points: Iterable[Point]) -> Point | None:
        """Picks the best point that meets the aim. One with room to spare comes first, as new images will score
        differently."""
        meeting = [point for point in points if self.slack(point) >= 0 and point.found]
        best = max((point.quality for point in meeting), default=0)
        return max(
            (point for point in meeting if point.quality >= best / 2),  # room is not worth useless masks
            key=lambda candidate: (min(self.slack(candidate), 1), candidate.quality - _caution(candidate)),
            default=None,
        )


def _standard_error(share: float, count: int) -> float:
    return math.sqrt(max(share * (1 - share), 1e-9) / max(count, 1))


def least_score(evidence: Evidence, false_alarms: float) -> float:
    """Gives the score that this share of new good parts will reach.

    Of n good parts, the k-th highest score is reached by k / (n + 1) of new ones. Beyond the highest, the scores are
    taken to thin out exponentially.
    """
    scores = np.array(evidence.good[::-1])
    rank = false_alarms * (len(scores) + 1)
    if rank >= 1 or len(scores) < 2:
        return round(float(np.interp(rank, 1 + np.arange(len(scores)), scores)), 3)
    tail = scores[: _TAIL + 1]
    return round(float(scores[0] - np.mean(tail[:-1] - tail[-1]) * math.log(rank)), 3)


def aimed_score(evidence: Evidence, aim: Aim) -> tuple[float, float]:
    """Gives the least score that `run` and `tune` choose, and the share of good parts that it is expected to flag."""
    share = aim.false_alarms_to_aim_at(len(evidence.good))
    is_stated = aim.max_false_alarms is not None
    score, share = (least_score(evidence, share), share) if is_stated else worthwhile_score(evidence, share)
    if score < 0:  # few good parts have anything marked, so lower thresholds must earn their false alarms
        score = min((missed for missed in evidence.defective if score <= missed < 0), default=0.0)
    return score, share


def worthwhile_score(evidence: Evidence, false_alarms: float) -> tuple[float, float]:
    """Gives the least score for about this share of false alarms, and the share that it is expected to flag.

    The photos of one odd part can fill the share by themselves, and lift the score above most defects. So up to twice
    the share is allowed, where that catches many more of the defects.
    """
    usual = least_score(evidence, false_alarms)
    lowest = max(0.0, least_score(evidence, 2 * min(false_alarms, USUAL_FALSE_ALARMS)))

    def worth(score: float) -> tuple[float, float]:
        point = point_at(evidence, score)
        return (point.recall or 0.0) - _FALSE_ALARM_COST * (point.false_alarm_rate or 0.0), score

    best = max([usual, *(score for score in evidence.defective if lowest <= score < usual)], key=worth)
    reached = point_at(evidence, best).false_alarms + 0.5  # it lies between two good parts' scores
    return best, false_alarms if best == usual else max(false_alarms, reached / (len(evidence.good) + 1))


def point_at(evidence: Evidence, min_score: float) -> Point:
    """Counts the parts that reach a least score."""
    found, alarms = (sum(score >= min_score for score in side) for side in (evidence.defective, evidence.good))
    defects, good = len(evidence.defective), len(evidence.good)
    recall = found / defects if defects else None
    return Point(None, None, recall, found, defects, alarms / good, alarms, good, alarms, None, "part", min_score)


class Curve:
    """Counts what each threshold and each smallest region gives, and picks the best. Run and `tune` both use it.

    Images go into two halves by turns, so that a gain can be told from luck.
    """

    def __init__(
        self,
        counted: Sequence[bool],
        thresholds: Sequence[float | None],
        sizes: Sequence[int | None],
        least: np.ndarray | None = None,
        area_ratio: float = 1.0,
    ) -> None:
        """`counted` says which classes are scored. `least` is each class's smallest region, [sizes, classes], if
        that is not the size itself. One pixel of a mask stands for `area_ratio` pixels of the original image."""
        self._thresholds, self._sizes, self._area_ratio, self._classes = thresholds, sizes, area_ratio, len(counted)
        self._counted = np.pad(np.array(counted), (0, IGNORE + 1 - len(counted)))
        self._least = np.array([[size or 0] for size in sizes]) if least is None else least
        self._images = Counter[bool]()  # with and without true regions
        self._true_areas: list[list[float]] = [[], []]
        self._clean_images, self._true_pixels = np.zeros(2, np.int64), np.zeros((2, self._classes))
        self._counts = np.zeros((2, len(thresholds), len(sizes), 3), np.int64)  # found, false alarms, false regions
        self._pixels = np.zeros((2, len(thresholds), len(sizes), 2, self._classes))  # hit, and predicted

    def add(self, truth: np.ndarray, masks: Iterable[np.ndarray]) -> None:
        """Adds one image, which has a mask for each threshold. No small region is removed from those yet."""
        true = LabelledRegions(truth)
        wanted = self._counted[true.classes]
        has_regions = bool(wanted.any())
        is_clean, half = not has_regions and bool((true.classes != IGNORE).any()), self._images[has_regions] % 2
        self._images[has_regions] += 1
        self._true_areas[half].extend(true.areas[wanted] * self._area_ratio)
        self._clean_images[half] += is_clean
        self._true_pixels[half] += self._by_class(true.classes, true.areas * wanted)
        for row, mask in enumerate(masks):
            if not self._counted.take(mask).any():
                continue
            drawn = LabelledRegions(mask)
            ours, theirs, lengths = drawn.stretches(true)
            marked = lengths * self._counted[drawn.classes[ours]]
            marked *= true.classes[theirs] != IGNORE
            hits = marked * (drawn.classes[ours] == true.classes[theirs])
            marked_in, hits_in = np.bincount(ours, marked), np.bincount(ours, hits)
            for column, sizes in enumerate(self._least):
                kept = drawn.areas * self._area_ratio >= sizes.take(drawn.classes, mode="clip")
                found = wanted & (np.bincount(theirs, hits * kept[ours]) >= FOUND_SHARE * true.areas)
                false = np.count_nonzero(kept & (marked_in > 0) & (hits_in == 0))
                self._counts[half, row, column] += found.sum(), is_clean and false > 0, false
                self._pixels[half, row, column] += [
                    self._by_class(drawn.classes, pixels * kept) for pixels in (hits_in, marked_in)
                ]

    def _by_class(self, classes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        return np.bincount(classes, pixels, self._classes)[: self._classes]

    def points(self, halves: slice = slice(None)) -> list[Point]:
        """Gives a point for each threshold and size, with the sizes of one threshold together."""
        counts, pixels, true_pixels = (
            array[halves].sum(0) for array in (self._counts, self._pixels, self._true_pixels)
        )
        regions, clean = sum(map(len, self._true_areas[halves])), int(self._clean_images[halves].sum())
        present = true_pixels > 0

        def point(row: int, column: int) -> Point:
            found, alarms, false = counts[row, column].tolist()
            hit, predicted = pixels[row, column][:, present]
            iou = float(np.mean(hit / (true_pixels[present] + predicted - hit))) if regions else None
            recall, rate = found / regions if regions else None, alarms / clean if clean else None
            return Point(
                self._thresholds[row], self._sizes[column], recall, found, regions, rate, alarms, clean, false, iou
            )

        return [point(*place) for place in np.ndindex(counts.shape[:2])]

    def best(self, aim: Aim, by_regions: bool = True, small_area: float = math.inf) -> Point | None:
        """Picks the point that meets the aim best. With no aim, it picks the one with the best masks.

        Those are judged by IoU, and with `by_regions` also by the regions that are found and that are false.
        `small_area` is that of a small training region: a few validation images may show only large ones.
        """
        points = self.points()
        if aim or not any(point.found for point in points):
            return aim.best_of(points)

        def scores_in(halves: slice) -> np.ndarray:  # -> [thresholds, sizes]
            classes = np.count_nonzero(self._true_pixels.sum(0))  # one class's gain is spread over the mean
            scores = [point.quality if by_regions else classes * (point.iou or 0) for point in self.points(halves)]
            return np.reshape(scores, (len(self._thresholds), -1))

        scores, *in_halves = map(scores_in, (slice(None), slice(0, 1), slice(1, 2)))
        if len(self._sizes) > 1:
            # No found region is given up for a cleaner mask. New regions may be smaller than these, hence the half.
            found, small_area = (
                self._counts.sum(0)[..., 0],
                min(small_area, np.quantile(np.concatenate(self._true_areas), 0.1)),
            )
            scores[(found < found[:, :1]) | (np.array(self._sizes) > small_area / 2)] = -np.inf
        row, rows, columns = 0, np.arange(len(scores)), scores.argmax(1)
        if len(rows) > 1:
            usual, of_rows = self._thresholds.index(0.5), scores.max(1)
            if by_regions:  # a lone peak is luck, so neighbouring thresholds are averaged
                of_rows = np.convolve(np.pad(of_rows, 1, "edge"), [0.25, 0.5, 0.25], "valid")
            of_rows -= _GAIN_FOR_A_STEP[by_regions] * np.abs(rows - usual)
            for half in in_halves:  # a threshold that loses in either half has gained by luck
                of_rows[half[rows, columns] < half[usual, columns[usual]]] = -np.inf
            row = int(of_rows.argmax())
        return points[row * len(self._sizes) + columns[row]]


class ObjectCurve:
    """Counts the objects that each threshold and each smallest size gives."""

    def __init__(self, thresholds: Sequence[float | None], sizes: Sequence[int | None]) -> None:
        self._thresholds, self._sizes, self._true = thresholds, sizes, 0
        self._counts = np.zeros((len(thresholds), len(sizes), 3), np.int64)  # found, predicted, miscounted

    def add(self, labels: np.ndarray, predictions: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Adds one image, which has a mask and its objects' numbers for each threshold."""
        least = np.array([[size or 1] for size in self._sizes])
        for row, (mask, numbers) in enumerate(predictions):
            matching = Matching.of(labels, mask, numbers)
            true, kept = np.count_nonzero(matching.true.areas), matching.predicted.areas >= least  # [sizes, objects]
            found, predicted = (kept & (matching.predicted.partners > 0)).sum(1), kept.sum(1)
            self._counts[row] += np.stack([found, predicted, abs(predicted - true)], 1)
        self._true += int(true)

    def points(self) -> list[Point]:
        def point(row: int, column: int) -> Point:
            found, predicted, miscounted = self._counts[row, column].tolist()
            recall, error = (count / self._true if self._true else None for count in (found, miscounted))
            settings, false = (self._thresholds[row], self._sizes[column]), predicted - found
            return Point(*settings, recall, found, self._true, None, 0, 0, false, None, "object", count_error=error)

        return [point(*place) for place in np.ndindex(self._counts.shape[:2])]

    def best(self, current: Point) -> Point | None:
        """Picks the point that counts best. The `current` one stays, unless another gains more than luck would."""

        def merit(point: Point) -> float:
            miscounted = (point.count_error or 0) * point.regions
            earned = counting_merit(point.regions, point.found, point.found + point.false_regions, miscounted)
            return earned if point is current else earned - _GAIN_FOR_A_CHANGE - _caution(point) / 2

        return max((point for point in (current, *self.points()) if point.found), key=merit, default=None)


def _caution(point: Point) -> float:
    """Gives a point's penalty. New images may hold smaller regions than these, so a larger minimum must gain more."""
    return 0.01 * math.log2(1 + (point.min_region or 0) / 4) + 0.01 * abs((point.threshold or 0.5) - 0.5)


def frontier(points: Iterable[Point]) -> list[Point]:
    """Picks the points that no other beats: each finds more than the one before, and has more false alarms."""
    best: list[Point] = []
    for point in sorted(points, key=lambda candidate: (false_count(candidate), -candidate.found, -candidate.quality)):
        if point.found > (best[-1].found if best else 0):
            best.append(point)
    return best


def false_count(point: Point) -> int:
    """Counts a point's false alarms, or its false regions where no image is clean."""
    return point.false_alarms if point.clean_images else point.false_regions
