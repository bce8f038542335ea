"""How bright and how sharp an image is, and the range of those in a data set."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from maskline.modules.data.description import UsualRange

RANGES = ("brightness", "highlight", "sharpness")
_BANDS, _REACH = 24, 4  # so many bands of rows are read, each reaching this far from its middle row
_OUTLIERS = 0.01  # of the training images, at each end
_LEAST_CHANGE = 0.15  # however alike they are, a smaller change than this is never unusual


class Appearance(NamedTuple):
    brightness: float  # the mean
    highlight: float  # the brightest pixel, which shows a loss of light even where the subjects vary
    sharpness: float  # fine detail against coarse detail, which no change of light moves
    contrast: float


def appearance_of(rows: Callable[[int, int], np.ndarray], height: int, step: int = 1) -> Appearance:
    """`rows` gives [rows, width, channels] from a top to a bottom. Only every `step`th pixel is looked at."""
    band = min(height, 2 * _REACH * step + 1)
    tops = np.unique(np.linspace(0, height - band, _BANDS).astype(int))
    bands = np.stack([rows(top, top + band)[::step, ::step] for top in tops.tolist()])
    grey = np.einsum("brwc->brw", bands.astype(np.float32)) / bands.shape[-1]
    middle, sharpness = grey.shape[1] // 2, 0.0
    if min(grey.shape[1:]) > 2 * _REACH:
        line = grey[:, middle]  # [bands, width]

        def detail(reach: int) -> float:
            down = grey[:, middle - reach] + grey[:, middle + reach] - 2 * line
            along = line[:, 2 * reach :] + line[:, : -2 * reach] - 2 * line[:, reach:-reach]
            return float(np.abs(down).mean() + np.abs(along).mean())

        sharpness = detail(1) / (detail(_REACH) or 1)
    return Appearance(float(grey.mean()), float(grey.max()), sharpness, float(grey.std()))


def usual_ranges(images: Sequence[Appearance]) -> dict[str, UsualRange]:
    """By the names in RANGES. The fewer the images, the further a new one may lie outside theirs."""
    low, middle, high = np.quantile(np.array(images), [_OUTLIERS, 0.5, 1 - _OUTLIERS], axis=0)
    widening, typical = 1 + 16 / len(images), Appearance(*middle)
    # Values may be signed, so a change of light is measured against their spread too.
    scales = [max(abs(own), typical.contrast) for own in (typical.brightness, typical.highlight)] + [typical.sharpness]

    def usual(at: int, scale: float) -> UsualRange:
        below, above = (max(widening * abs(end[at] - middle[at]), _LEAST_CHANGE * scale, 1e-9) for end in (low, high))
        return UsualRange(low=middle[at] - below, typical=middle[at], high=middle[at] + above)

    return {name: usual(at, scales[at]) for at, name in enumerate(RANGES)}
