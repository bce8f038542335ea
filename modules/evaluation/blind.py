"""The predictor that ignores the image, and gives the commonest training class at each position."""

import numpy as np

from maskline.modules.data.labels.mapping import IGNORE

GRID = 64


def _nearest(array: np.ndarray, height: int, width: int) -> np.ndarray:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip((height, width), array.shape, strict=True)
    )
    return array[:, columns][rows]


def votes(mask: np.ndarray, classes: int) -> np.ndarray:  # [GRID, GRID, classes], to be summed over masks
    return np.eye(IGNORE + 1, classes, dtype=np.int32)[_nearest(mask, GRID, GRID)]


def predict_blind(commonest: np.ndarray, height: int, width: int) -> np.ndarray:
    return _nearest(commonest, height, width)
