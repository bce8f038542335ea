"""Counts by connected region, which sees the small defects that a pooled IoU can't."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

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
