"""Counts by connected region, which sees the small defects that a pooled IoU can't."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph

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
        return cls(labels, np.bincount(labels[inside], minlength=count + 1)[1:])

    def covered_by(self, other: np.ndarray) -> np.ndarray:  # -> [N] pixels
        return np.bincount(self.labels[other], minlength=len(self.areas) + 1)[1:]

    def found_by(self, predicted: np.ndarray) -> np.ndarray:  # -> [N] bool
        return self.covered_by(predicted) >= FOUND_SHARE * self.areas


class LabelledRegions:
    """The regions of all classes at once. It joins runs of equal pixels, which is ten times as quick as labelling."""

    def __init__(self, mask: np.ndarray) -> None:
        self._line, width = mask.ravel(), mask.shape[1]
        begins = np.concatenate([[True], self._line[1:] != self._line[:-1]])
        begins[::width] = True
        self.starts = starts = np.flatnonzero(begins)
        # Where two runs touch, the one that starts later has the other above or below its start, or just before.
        places = starts[:, None] + np.array([-width, width, -width - 1, width - 1])  # [runs, 4]
        inside = (places >= 0) & (places < mask.size)
        inside[starts % width == 0, 2:] = False
        runs, sides = np.nonzero(inside & (self._line.take(places, mode="clip") == self._line[starts, None]))
        others = np.searchsorted(starts, places[runs, sides], "right") - 1
        joins = sparse.coo_matrix((np.ones(len(runs), bool), (runs, others)), (len(starts),) * 2)
        count, self.region_of_run = csgraph.connected_components(joins, directed=False)
        self.lengths = np.diff(starts, append=mask.size)
        self.areas = np.bincount(self.region_of_run, self.lengths)  # [regions]
        self.classes = np.zeros(count, mask.dtype)
        self.classes[self.region_of_run] = self._line[starts]

    def found_by(self, predicted: np.ndarray) -> np.ndarray:  # class indices -> [regions] bool
        hits = np.add.reduceat(predicted.ravel() == self._line, self.starts, dtype=np.int32)
        return np.bincount(self.region_of_run, hits) >= FOUND_SHARE * self.areas
