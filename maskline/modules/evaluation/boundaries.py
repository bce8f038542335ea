"""The band along each outline, within which Boundary IoU counts (Cheng and others, 2021)."""

import math

import numpy as np

_WIDTH = 0.02  # of the image's diagonal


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
