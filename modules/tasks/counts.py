"""What is counted in one image. All of it is integers, so sums don't depend on batches, workers or order."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from maskline.modules.data.description import ClassInfo, Description
from maskline.modules.data.labels.mapping import IGNORE, match_classes
from maskline.modules.tasks.regions import LabelledRegions

PIXELS_AT_ONCE = 2**20  # counting takes tens of bytes for each

FOUND_SHARE = 0.1  # of a true region's pixels

_WIDTH = 0.02  # of the image's diagonal
LEVELS = (0.05, 0.125, 0.25, 0.5, 0.75, 0.85, 0.95, 0.99)  # NVIDIA's, on the probability of any foreground
REGION_SIZES = {"tiny": 0, "small": 16**2, "medium": 32**2, "large": 96**2}  # the least area of each
DICE_UNIT = 10**9
_SURE = LEVELS.index(0.85) + 1

# confusion   [classes, classes + 1]
# boundary    [classes, 2]: the intersection and the union of the bands
# regions     [classes, sizes, 2]: true regions that were found, and all of them
# images      [4]: all, with foreground, clean, and clean with a false alarm
# caught      [1]: images in which some foreground is marked, as any class
# stray       [1]: images in which a region is marked where nothing is labelled
# joined      [2]: predicted regions that cover several true ones, and those true ones
# thresholds  [thresholds, 3]: images with foreground that are flagged, clean ones that are not, and Dice in DICE_UNITs
Counts = dict[str, np.ndarray]

GRID = 64


def in_parts(pixels: np.ndarray) -> Iterator[np.ndarray]:
    """Gives the pixels in flat parts of a bounded length."""
    line = pixels.ravel()
    return (line[start : start + PIXELS_AT_ONCE] for start in range(0, len(line), PIXELS_AT_ONCE))


def count_values(values: np.ndarray, length: int) -> np.ndarray:  # -> [length]
    return sum((np.bincount(part, minlength=length) for part in in_parts(values)), np.zeros(length, np.int64))


def count_confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts pixels by [true class, predicted class]. The extra last column is for classes that the data doesn't
    have."""
    parts = (_count_runs(*part, classes) for part in zip(in_parts(truth), in_parts(predicted), strict=True))
    return sum(parts, np.zeros((classes, classes + 1), np.int64))


def _count_runs(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    # By runs of equal pixels, which are far fewer than the pixels.
    starts = np.flatnonzero(np.concatenate([[True], (truth[1:] != truth[:-1]) | (predicted[1:] != predicted[:-1])]))
    cells = truth[starts].astype(np.int32) * (classes + 1) + predicted[starts]
    counts = np.bincount(cells, np.diff(starts, append=truth.size), (IGNORE + 1) * (classes + 1))
    return counts.reshape(-1, classes + 1)[:classes].astype(np.int64)


def translation(of_model: Sequence[ClassInfo], of_data: Sequence[ClassInfo]) -> np.ndarray:
    """Maps a model's class indices to the columns of the data's confusion matrix."""
    return np.array([len(of_data) if match is None else match for match in match_classes(of_model, of_data)], np.uint8)


def score(confusion: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Computes the pixel scores. A class that is not in the truth scores None, and is left out of the means."""
    hits = np.diag(confusion)
    true, predicted = confusion.sum(axis=1), confusion.sum(axis=0)[: len(names)]

    def by_class(numerators: np.ndarray, denominators: np.ndarray) -> dict[str, float | None]:
        return {name: float(numerators[at] / denominators[at]) if true[at] else None for at, name in enumerate(names)}

    iou, dice = by_class(hits, true + predicted - hits), by_class(2 * hits, true + predicted)
    return {
        "miou": mean_of(iou.values()),
        "iou": iou,
        "mean_dice": mean_of(dice.values()),
        "dice": dice,
        "pixel_accuracy": float(hits.sum() / true.sum()) if true.any() else None,
        "pixels": dict(zip(names, true.tolist(), strict=True)),
    }


def mean_of(scores: Iterable[float | None]) -> float | None:
    known = [value for value in scores if value is not None]
    return sum(known) / len(known) if known else None


class TrueRegions:
    """The regions of a mask of any size. A large one is labelled in bands, as it may have millions of runs."""

    def __init__(self, mask: np.ndarray) -> None:
        self._mask, self._whole = mask, LabelledRegions(mask) if mask.size <= PIXELS_AT_ONCE else None

    def found_by(self, predicted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Gives each region's class, its area and whether it was found, for some regions at a time."""
        if self._whole:
            yield self._whole.classes, self._whole.areas, self._whole.hits(predicted) >= FOUND_SHARE * self._whole.areas
            return
        for classes, areas, hits in self._in_bands(predicted):
            yield classes.astype(np.uint8), areas, hits >= FOUND_SHARE * areas

    def _in_bands(self, predicted: np.ndarray) -> Iterator[np.ndarray]:  # -> [3, regions]: class, area and hits
        """Finds the regions band by band. Each starts with the last row of the one before, which joins unfinished
        regions."""
        height, width = self._mask.shape
        step = max(1, PIXELS_AT_ONCE // width)
        unfinished, above = np.zeros((3, 0)), np.zeros(0, np.int64)  # and the region of each run in the shared row
        for top in range(0, height, step):
            rows = slice(max(top - 1, 0), top + step)
            band = LabelledRegions(self._mask[rows])
            is_new = np.arange(len(band.starts)) >= len(above)
            sums = [
                np.bincount(band.region_of_run, per_run * is_new)
                for per_run in (band.lengths, band.hits_by_run(predicted[rows]))
            ]
            parts = np.hstack([unfinished, [band.classes, *sums]])
            part_of_run = band.region_of_run + unfinished.shape[1]
            joins = sparse.coo_matrix((np.ones(len(above), bool), (above, part_of_run[~is_new])), (parts.shape[1],) * 2)
            count, owners = csgraph.connected_components(joins, directed=False)
            regions = np.stack([np.zeros(count), *(np.bincount(owners, part) for part in parts[1:])])
            regions[0, owners] = parts[0]
            in_last_row = band.starts >= self._mask[rows].size - width
            going_on, above = np.unique(owners[part_of_run[in_last_row]], return_inverse=True)
            unfinished = regions[:, going_on]
            yield np.delete(regions, going_on, axis=1)
        yield unfinished


def boundary_band(mask: np.ndarray) -> np.ndarray:  # [height, width] -> bool
    """Gives the pixels that have another label, or the image's edge, within the band's width."""
    reach = max(1, round(_WIDTH * math.hypot(*mask.shape)))
    band = np.ones(mask.shape, bool)
    if min(mask.shape) > 2 * reach:
        low, high = (_over_squares(extreme, mask, 2 * reach + 1) for extreme in (np.minimum, np.maximum))
        band[reach:-reach, reach:-reach] = low != high
    return band


def _over_squares(extreme: np.ufunc, values: np.ndarray, side: int) -> np.ndarray:
    """Takes the extreme over each square. The window doubles in each round, which is much quicker than SciPy's
    filters."""
    covered = 1
    while covered < side:
        step = min(covered, side - covered)
        values = extreme(values[:-step], values[step:])
        values = extreme(values[:, :-step], values[:, step:])
        covered += step
    return values


class Predicted(NamedTuple):
    mask: np.ndarray  # [height, width] uint8
    levels: np.ndarray | None = None  # how many of LEVELS each pixel is above
    objects: np.ndarray | None = None  # [height, width] numbers, if the model keeps objects apart

    def translated(self, columns: np.ndarray) -> "Predicted":
        """Gives it in the data's class indices. `columns` are from `translation`."""
        return Predicted(columns[self.mask], self.levels, self.objects)


def levels_of(probabilities: np.ndarray, background: int) -> np.ndarray:
    foreground = 1 - probabilities[..., background]
    levels = np.zeros(foreground.shape, np.uint8)
    for threshold in LEVELS:
        levels += foreground > threshold
    return levels


def add_counts(total: Counts, more: Counts) -> Counts:
    return total | {name: total[name] + array if name in total else array for name, array in more.items()}


class Truth:
    """One image's labels, with all that any prediction of it is held against."""

    def __init__(self, mask: np.ndarray, data: Description) -> None:
        self.mask, self._classes, self._background = mask, len(data.classes), data.background
        self._counted = mask != IGNORE
        self._foreground = self._counted & (mask != data.background)
        self._band = boundary_band(mask) & self._counted
        self._band_pixels = self._by_class(mask[self._band])
        self._regions, self._has_foreground = TrueRegions(mask), bool(self._foreground.any())

    def _by_class(self, values: np.ndarray) -> np.ndarray:
        return count_values(values, IGNORE + 1)[: self._classes]

    def count(self, predicted: Predicted) -> Counts:
        """Counts a prediction, which is in the data's class indices."""
        confusion = count_confusion(self.mask, predicted.mask, self._classes)
        marked = confusion.sum() > confusion[:, self._background].sum()
        clean = confusion.any() and not self._has_foreground
        counts = {
            "confusion": confusion,
            "boundary": self._count_boundary(predicted.mask),
            "regions": self._count_regions(predicted.mask),
            "images": np.array([1, self._has_foreground, clean, clean and marked], np.int64),
            "caught": np.array([self._is_caught(confusion)], np.int64),
            "joined": self._count_joined(predicted.mask),
            "stray": np.array([self._has_stray_region(predicted.mask)], np.int64),
        }
        if predicted.levels is not None:
            counts["thresholds"] = self._count_thresholds(predicted.levels) * confusion.any()
        return counts

    def _is_caught(self, confusion: np.ndarray) -> bool:
        """Says whether the mask touches a defect, as whichever class."""
        return bool(np.delete(np.delete(confusion, self._background, 0), self._background, 1).any())

    def _count_boundary(self, mask: np.ndarray) -> np.ndarray:
        # Ignored pixels give both masks the same outline.
        band = boundary_band(np.maximum(mask, ~self._counted * np.uint8(IGNORE))) & self._counted
        both = self._by_class(mask[band & self._band & (mask == self.mask)])
        return np.stack([both, self._band_pixels + self._by_class(mask[band]) - both], 1)

    def _count_regions(self, mask: np.ndarray) -> np.ndarray:
        counts = np.zeros((IGNORE + 1, len(REGION_SIZES), 2), np.int64)
        for classes, areas, found in self._regions.found_by(mask):
            sizes = np.searchsorted(list(REGION_SIZES.values()), areas, "right") - 1
            np.add.at(counts[..., 0], (classes, sizes), found)
            np.add.at(counts[..., 1], (classes, sizes), 1)
        counts[self._background] = 0
        return counts[: self._classes].copy()

    def _count_joined(self, mask: np.ndarray) -> np.ndarray:
        """Counts in bands, so in a huge mask a region that crosses their edge may count twice."""
        counts, step = np.zeros(2, np.int64), max(1, PIXELS_AT_ONCE // mask.shape[1])
        for top in range(0, len(mask), step) if self._has_foreground else ():
            true, drawn = (LabelledRegions(side[top : top + step]) for side in (self.mask, mask))
            theirs, ours, pixels = true.overlaps(drawn)
            classes = true.classes[theirs]
            covers = (
                (classes == drawn.classes[ours]) & (classes != self._background) & (2 * pixels > true.areas[theirs])
            )
            covered = np.bincount(ours[covers])
            counts += np.count_nonzero(covered > 1), covered[covered > 1].sum()
        return counts

    def _has_stray_region(self, mask: np.ndarray) -> bool:
        """Says whether the labels miss a predicted region, by the rule by which a prediction misses a labelled one."""
        marked, labelled = (side != self._background for side in (mask, self.mask))
        regions = TrueRegions(marked.view(np.uint8)).found_by(labelled.view(np.uint8))
        return any((is_marked.astype(bool) & ~found).any() for is_marked, _, found in regions)

    def _count_thresholds(self, levels: np.ndarray) -> np.ndarray:
        def above(where: np.ndarray) -> np.ndarray:  # -> [thresholds] pixels
            return count_values(levels[where & (levels > 0)], len(LEVELS) + 1)[::-1].cumsum()[-2::-1]

        marked, hits, true = above(self._counted), above(self._foreground), np.count_nonzero(self._foreground)
        dice = np.where(marked + true, 2 * hits / np.maximum(marked + true, 1), 1)
        flagged, cleared = (marked > 0) & (true > 0), (marked == 0) & (true == 0)
        return np.stack([flagged, cleared, np.round(dice * DICE_UNIT)], 1).astype(np.int64)

    def doubted_share(self, predictions: list[Predicted]) -> float:
        """Gives the share of the image where, away from any outline, all models agree on another class and none is
        unsure."""
        first = predictions[0].mask
        doubted = self._counted & ~self._band & (first != self.mask)
        for mask, levels, _ in predictions:
            doubted &= mask == first
            if levels is not None:
                doubted &= (levels >= _SURE) | (levels == 0)
        return np.count_nonzero(doubted) / doubted.size


def _nearest(array: np.ndarray, height: int, width: int) -> np.ndarray:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip((height, width), array.shape, strict=True)
    )
    return array[:, columns][rows]


def class_votes(mask: np.ndarray, classes: int) -> np.ndarray:  # [GRID, GRID, classes], to be summed over masks
    return np.eye(IGNORE + 1, classes, dtype=np.int32)[_nearest(mask, GRID, GRID)]


def predict_blind(commonest: np.ndarray, height: int, width: int) -> np.ndarray:
    """Predicts without the image: the class that is commonest at each position in the training masks."""
    return _nearest(commonest, height, width)
