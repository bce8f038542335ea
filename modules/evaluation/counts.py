"""What is counted in one image. All of it is integers, so sums don't depend on batches, workers or order."""

import math
from typing import NamedTuple

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.evaluation.confusion import count_confusion, count_values
from maskline.modules.evaluation.regions import TrueRegions

_WIDTH = 0.02  # of the image's diagonal
THRESHOLDS = (0.05, 0.125, 0.25, 0.5, 0.75, 0.85, 0.95, 0.99)  # NVIDIA's, on the probability of any foreground
REGION_SIZES = {"tiny": 0, "small": 16**2, "medium": 32**2, "large": 96**2}  # the least area of each
DICE_UNIT = 10**9
_SURE = THRESHOLDS.index(0.85) + 1

# confusion   [classes, classes + 1]
# boundary    [classes, 2]: the intersection and the union of the bands
# regions     [classes, sizes, 2]: true regions that were found, and all of them
# images      [4]: all, with foreground, clean, and clean with a false alarm
# stray       [1]: images in which a region is marked where nothing is labelled
# thresholds  [thresholds, 3]: images with foreground that are flagged, clean ones that are not, and Dice in DICE_UNITs
Counts = dict[str, np.ndarray]


def boundary_band(mask: np.ndarray) -> np.ndarray:  # [height, width] -> bool
    """The pixels that have another label, or the image's edge, within the band's width."""
    reach = max(1, round(_WIDTH * math.hypot(*mask.shape)))
    band = np.ones(mask.shape, bool)
    if min(mask.shape) > 2 * reach:
        low, high = (_over_squares(extreme, mask, 2 * reach + 1) for extreme in (np.minimum, np.maximum))
        band[reach:-reach, reach:-reach] = low != high
    return band


def _over_squares(extreme: np.ufunc, values: np.ndarray, side: int) -> np.ndarray:
    """The window doubles in each round, which is many times quicker than SciPy's filters."""
    covered = 1
    while covered < side:
        step = min(covered, side - covered)
        values = extreme(values[:-step], values[step:])
        values = extreme(values[:, :-step], values[:, step:])
        covered += step
    return values


class Predicted(NamedTuple):
    mask: np.ndarray  # [height, width] uint8
    levels: np.ndarray | None = None  # how many of THRESHOLDS each pixel is above


def levels_of(probabilities: np.ndarray, background: int) -> np.ndarray:
    foreground = 1 - probabilities[..., background]
    levels = np.zeros(foreground.shape, np.uint8)
    for threshold in THRESHOLDS:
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
        """`predicted` is in the data's class indices."""
        confusion = count_confusion(self.mask, predicted.mask, self._classes)
        marked = confusion.sum() > confusion[:, self._background].sum()
        clean = confusion.any() and not self._has_foreground
        counts = {
            "confusion": confusion,
            "boundary": self._count_boundary(predicted.mask),
            "regions": self._count_regions(predicted.mask),
            "images": np.array([1, self._has_foreground, clean, clean and marked], np.int64),
            "stray": np.array([self._has_stray_region(predicted.mask)], np.int64),
        }
        if predicted.levels is not None:
            counts["thresholds"] = self._count_thresholds(predicted.levels) * confusion.any()
        return counts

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

    def _has_stray_region(self, mask: np.ndarray) -> bool:
        """Whether the labels miss a predicted region, by the rule by which a prediction misses a labelled one."""
        marked, labelled = (side != self._background for side in (mask, self.mask))
        regions = TrueRegions(marked.view(np.uint8)).found_by(labelled.view(np.uint8))
        return any((is_marked.astype(bool) & ~found).any() for is_marked, _, found in regions)

    def _count_thresholds(self, levels: np.ndarray) -> np.ndarray:
        def above(where: np.ndarray) -> np.ndarray:  # -> [thresholds] pixels
            return count_values(levels[where & (levels > 0)], len(THRESHOLDS) + 1)[::-1].cumsum()[-2::-1]

        marked, hits, true = above(self._counted), above(self._foreground), np.count_nonzero(self._foreground)
        dice = np.where(marked + true, 2 * hits / np.maximum(marked + true, 1), 1)
        flagged, cleared = (marked > 0) & (true > 0), (marked == 0) & (true == 0)
        return np.stack([flagged, cleared, np.round(dice * DICE_UNIT)], 1).astype(np.int64)

    def doubted_share(self, predictions: list[Predicted]) -> float:
        """Of the image: where, away from any outline, all models agree on another class and none is unsure."""
        first = predictions[0].mask
        doubted = self._counted & ~self._band & (first != self.mask)
        for mask, levels in predictions:
            doubted &= mask == first
            if levels is not None:
                doubted &= (levels >= _SURE) | (levels == 0)
        return np.count_nonzero(doubted) / doubted.size
