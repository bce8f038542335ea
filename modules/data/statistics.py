"""Measures what the plan and the drift check need: the images' brightness and sharpness, and the regions' shapes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from maskline.modules.data.description import SCALES, ClassShape, UsualRange

RANGES = ("brightness", "highlight", "sharpness", "detail")
_BANDS, _REACH = 24, 4  # so many bands of rows are read, each reaching this far from its middle row
_OUTLIERS = 0.01  # of the training images, at each end
_DETAIL_SCALE = 5  # so that half of the usual detail is never unusual
_LEAST_CHANGE = 0.15  # however alike they are, a smaller change than this is never unusual

_BINS_AN_OCTAVE, _BINS = 4, 56
_MOSTLY = 0.6
_MOST_PIXELS = 2**20  # that are looked at in one mask


class Appearance(NamedTuple):
    brightness: float  # the mean
    highlight: float  # the brightest pixel, which shows a loss of light even where the subjects vary
    sharpness: float  # fine detail against coarse detail, which no change of light moves
    detail: float  # the logarithm of coarse detail against the contrast; it goes on falling once fine detail is gone
    contrast: float


def appearance_of(rows: Callable[[int, int], np.ndarray], height: int, step: int = 1) -> Appearance:
    """Measures an image's appearance from every `step`th pixel. `rows` gives [rows, width, channels] from top to
    bottom."""
    band = min(height, 2 * _REACH * step + 1)
    tops = np.unique(np.linspace(0, height - band, _BANDS).astype(int))
    bands = np.stack([rows(top, top + band)[::step, ::step] for top in tops.tolist()])
    grey = np.einsum("brwc->brw", bands.astype(np.float32)) / bands.shape[-1]
    middle, fine, coarse = grey.shape[1] // 2, 0.0, 0.0
    if min(grey.shape[1:]) > 2 * _REACH:
        line = grey[:, middle]  # [bands, width]

        def detail(reach: int) -> float:
            down = grey[:, middle - reach] + grey[:, middle + reach] - 2 * line
            along = line[:, 2 * reach :] + line[:, : -2 * reach] - 2 * line[:, reach:-reach]
            return float(np.abs(down).mean() + np.abs(along).mean())

        fine, coarse = detail(1), detail(_REACH)
    contrast = float(grey.std())
    share = max(coarse / (contrast or 1), 1e-3)
    return Appearance(float(grey.mean()), float(grey.max()), fine / (coarse or 1), math.log(share), contrast)


def median_and_deviation(values: np.ndarray) -> tuple[float, float]:
    """Gives a mean and a standard deviation that a few outliers don't move."""
    median = float(np.median(values))
    return median, 1.48 * float(np.median(np.abs(values - median)))


def usual_ranges(images: Sequence[Appearance]) -> dict[str, UsualRange]:
    """Finds the usual range of each of RANGES. The fewer the images, the further a new one may lie outside theirs."""
    low, middle, high = np.quantile(np.array(images), [_OUTLIERS, 0.5, 1 - _OUTLIERS], axis=0)
    widening, typical = 1 + 16 / len(images), Appearance(*middle)
    # Values may be signed, so a change of light is measured against their spread too.
    scales = [max(abs(level), typical.contrast) for level in (typical.brightness, typical.highlight)]
    scales += [typical.sharpness, _DETAIL_SCALE]

    def usual(at: int, scale: float) -> UsualRange:
        below, above = (max(widening * abs(end[at] - middle[at]), _LEAST_CHANGE * scale, 1e-9) for end in (low, high))
        return UsualRange(low=middle[at] - below, typical=middle[at], high=middle[at] + above)

    return {name: usual(at, scales[at]) for at, name in enumerate(RANGES)}


def diameters_of(areas: np.ndarray) -> np.ndarray:
    """Gives the diameters of discs with these areas."""
    return 2 * np.sqrt(areas / np.pi)


def thickness_counts(mask: np.ndarray, classes: int) -> np.ndarray:  # -> [classes, bins], a 1 for each class there
    """Thickness is twice the area over the outline: a line's width, or half a square's side."""
    outline = np.zeros(256, np.int64)
    for before, after in ((mask[:-1], mask[1:]), (mask[:, :-1], mask[:, 1:])):
        differ = before != after
        outline += np.bincount(np.concatenate([before[differ], after[differ]]), minlength=256)
    area = np.array(Image.fromarray(mask).histogram())  # several times as quick as bincount
    present = np.flatnonzero(area[:classes])
    thickness = np.clip(2 * area[present] / np.maximum(outline[present], 1), 1, min(mask.shape))
    counts = np.zeros((classes, _BINS), np.int32)
    counts[present, np.minimum(np.round(_BINS_AN_OCTAVE * np.log2(thickness)).astype(int), _BINS - 1)] = 1
    return counts


def shrinking_counts(mask: np.ndarray, classes: int) -> np.ndarray:  # -> [classes, scales, 2]
    """Counts each class's intersection and union with the same mask, shrunk to each of SCALES and enlarged again."""
    step = 2 * (mask.size // (2 * _MOST_PIXELS)) + 1  # odd, so that the rows meet each scale's grid in every phase
    rows, counts = np.arange(0, len(mask), step), np.zeros((256, len(SCALES), 2), np.int64)
    band = mask[rows]
    area = np.array(Image.fromarray(band).histogram())
    for at, scale in enumerate(SCALES):
        restored = mask[_there_and_back(len(mask), scale)[rows]].take(_there_and_back(mask.shape[1], scale), 1)
        differ = restored != band
        lost, gained = (np.bincount(values[differ], minlength=256) for values in (band, restored))
        counts[:, at] = np.stack([area - lost, area + gained], 1)
    return step * counts[:classes]


def looks_inverted(foreground: np.ndarray) -> np.ndarray:
    """Says, from each mask's share of foreground, which are mostly foreground in a set where that is rare."""
    usual, large = np.quantile(foreground, [0.5, 0.9])
    return ((foreground > _MOSTLY) & (large < _MOSTLY / 2)) | ((foreground > 0.9) & (usual < 0.1))


def _there_and_back(side: int, scale: float) -> np.ndarray:
    """Gives, for each pixel along a side, the one whose value it gets."""
    small = max(1, round(side * scale))
    return ((((np.arange(side) + 0.5) * small / side).astype(int) + 0.5) * side / small).astype(int)


def class_shapes(counts: np.ndarray, votes: np.ndarray, shrinking: np.ndarray) -> tuple[ClassShape, ...]:
    """Describes each class. `votes` is [rows, columns, classes]: how often it lies at each place in the image."""

    def quantile(row: np.ndarray, share: float) -> float:
        return round(2 ** (int(np.searchsorted(np.cumsum(row), share * row.sum())) / _BINS_AN_OCTAVE), 1)

    half, whole = len(votes) // 2, votes.sum((0, 1)) + 2  # so that a class with no votes lies in the middle
    top, left = ((part.sum((0, 1)) + 1) / whole for part in (votes[:half], votes[:, :half]))
    return tuple(
        ClassShape(
            images=int(row.sum()),
            thin=quantile(row, 0.2),
            thick=quantile(row, 0.8),
            top_share=round(float(top[index]), 3),
            left_share=round(float(left[index]), 3),
            kept=tuple(round(float(shared / max(1, union)), 3) for shared, union in shrinking[index]),
        )
        for index, row in enumerate(counts)
    )
