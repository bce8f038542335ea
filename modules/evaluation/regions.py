"""Counts by connected region, which sees the small defects that a pooled IoU can't."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph

from maskline.modules.evaluation.confusion import PIXELS_AT_ONCE, count_values
from maskline.modules.inference.regions import LabelledRegions

FOUND_SHARE = 0.1  # of a true region's pixels


@dataclass(frozen=True)
class Regions:
    labels: np.ndarray  # [height, width]: 0 outside, and 1 to N inside
    areas: np.ndarray  # [N]

    @classmethod
    def of(cls, inside: np.ndarray) -> "Regions":
        """Pixels that touch at a corner are one region."""
        if not inside.any():
            return cls(np.zeros(inside.shape, np.int32), np.zeros(0, np.int64))
        labels, count = ndimage.label(inside, np.ones((3, 3)))
        return cls(labels, count_values(labels[inside], count + 1)[1:])

    def covered_by(self, other: np.ndarray) -> np.ndarray:  # -> [N] pixels
        return np.bincount(self.labels[other], minlength=len(self.areas) + 1)[1:]

    def found_by(self, predicted: np.ndarray) -> np.ndarray:  # -> [N] bool
        return self.covered_by(predicted) >= FOUND_SHARE * self.areas


class TrueRegions:
    """The regions of a mask of any size. A large one is labelled in bands, as it may have millions of runs."""

    def __init__(self, mask: np.ndarray) -> None:
        self._mask, self._whole = mask, LabelledRegions(mask) if mask.size <= PIXELS_AT_ONCE else None

    def found_by(self, predicted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each region's class, its area and whether it was found, for some regions at a time."""
        if self._whole:
            yield self._whole.classes, self._whole.areas, self._whole.hits(predicted) >= FOUND_SHARE * self._whole.areas
            return
        for classes, areas, hits in self._in_bands(predicted):
            yield classes.astype(np.uint8), areas, hits >= FOUND_SHARE * areas

    def _in_bands(self, predicted: np.ndarray) -> Iterator[np.ndarray]:  # -> [3, regions]: class, area and hits
        """Each band starts with the last row of the one before, which ties it to the regions that are unfinished."""
        height, width = self._mask.shape
        step = max(1, PIXELS_AT_ONCE // width)
        unfinished, above = np.zeros((3, 0)), np.zeros(0, np.int64)  # and the region of each run in the shared row
        for top in range(0, height, step):
            rows = slice(max(top - 1, 0), top + step)
            band = LabelledRegions(self._mask[rows])
            is_new = np.arange(len(band.starts)) >= len(above)
            sums = [
                np.bincount(band.region_of_run, own * is_new)
                for own in (band.lengths, band.hits_by_run(predicted[rows]))
            ]
            parts = np.hstack([unfinished, [band.classes, *sums]])
            part_of_run = band.region_of_run + unfinished.shape[1]
            joins = sparse.coo_matrix((np.ones(len(above), bool), (above, part_of_run[~is_new])), (parts.shape[1],) * 2)
            count, owners = csgraph.connected_components(joins, directed=False)
            regions = np.stack([np.zeros(count), *(np.bincount(owners, own) for own in parts[1:])])
            regions[0, owners] = parts[0]
            in_last_row = band.starts >= self._mask[rows].size - width
            going_on, above = np.unique(owners[part_of_run[in_last_row]], return_inverse=True)
            unfinished = regions[:, going_on]
            yield np.delete(regions, going_on, axis=1)
        yield unfinished
