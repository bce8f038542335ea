"""Tells a mask's objects apart, and packs them with their classes into one array of labels.

Labels are [height, width]. Those of classes are bytes. Those of objects are int32: the lowest byte is the class,
the next the pixel's depth in its object, and the upper two the object's number. So they all move together.
"""

from dataclasses import dataclass

import numpy as np

from maskline.modules.data.decoding.masks import RawMask
from maskline.modules.data.labels.mapping import IGNORE

DEEPEST = 255
_IN_ONE_PIECE = 0.75  # of the area, where each value is an object: one may be cut in two by another that covers it


@dataclass(frozen=True)
class LabelledObjects:
    numbers: np.ndarray  # [height, width] int32: from 1 without gaps, and 0 outside
    covered: int = 0  # how many lie partly under another
    are_regions: bool = False  # their mask does not tell them apart, so objects that touch are one

    @property
    def areas(self) -> np.ndarray:  # [objects]
        return np.bincount(self.numbers.ravel())[1:]


def objects_in(raw: RawMask | None, mask: np.ndarray, background: int, is_numbered: bool) -> LabelledObjects:
    """Finds the objects: the shapes, the numbered values, or else the connected regions. `mask` has class indices."""
    inside = (mask != background) & (mask != IGNORE)
    if raw and raw.shapes:
        numbers, covered = raw.shapes.numbered()
        if not raw.shapes.may_hold_several:
            return LabelledObjects(renumbered(numbers * inside), covered)
    else:
        numbers, covered = raw.values if raw and is_numbered else mask.astype(np.int32) + 1, 0
    numbers = renumbered(numbers * inside)
    regions, is_whole = _regions(numbers)
    if is_whole and raw and (is_numbered or raw.shapes):
        return LabelledObjects(numbers, covered)
    return LabelledObjects(regions, covered, are_regions=True)


def _regions(numbers: np.ndarray) -> tuple[np.ndarray, bool]:
    """Gives the 8-connected regions of equal numbers. Also says whether each number is nearly all in one."""
    from skimage import measure

    regions = measure.label(numbers).astype(np.int32)
    areas, largest = np.bincount(regions.ravel()), np.zeros(numbers.max() + 1)
    np.maximum.at(largest, owners_of(regions, numbers), areas)
    return regions, bool(largest[1:].sum() >= _IN_ONE_PIECE * areas[1:].sum())


def owners_of(numbers: np.ndarray, values: np.ndarray) -> np.ndarray:  # -> [1 + objects]
    """Gives each object's value, where all its pixels have the same."""
    owners = np.zeros(numbers.max() + 1, values.dtype)
    owners[numbers] = values
    return owners


def renumbered(numbers: np.ndarray) -> np.ndarray:
    """Closes the gaps between the numbers. 0 stays."""
    inside, result = numbers != 0, np.zeros(numbers.shape, np.int32)
    result[inside] = 1 + np.unique(numbers[inside], return_inverse=True)[1]
    return result


def outlines_of(numbers: np.ndarray) -> np.ndarray:  # -> [height, width] bool
    """Gives the pixels that have another number above, below or beside them."""
    outlines = np.zeros(numbers.shape, bool)
    for before, after in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        differs = numbers[before] != numbers[after]
        outlines[before] |= differs
        outlines[after] |= differs
    return outlines


def depths_of(numbers: np.ndarray) -> np.ndarray:  # -> [height, width] float32
    """Gives each pixel's distance from its object's outline, as a share of the greatest in that object.

    The image's edge is no outline, since the object goes on beyond it.
    """
    import cv2

    inside = numbers > 0
    distances = cv2.distanceTransform(
        (inside & ~outlines_of(numbers)).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE
    )
    distances, deepest = np.minimum(distances + 0.5, max(numbers.shape)), np.full(numbers.max() + 1, 0.5, np.float32)
    np.maximum.at(deepest, numbers[inside], distances[inside])
    return inside * distances / deepest[numbers]


def packed(mask: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    depths = np.rint(DEEPEST * depths_of(numbers)).astype(np.uint32)
    return (mask | depths << 8 | numbers.astype(np.uint32) << 16).view(np.int32)


def classes_of(labels: np.ndarray) -> np.ndarray:
    return labels.astype(np.uint8, copy=False)


def numbers_of(labels: np.ndarray) -> np.ndarray:
    return (labels.astype(np.int32, copy=False) >> 16) & 0xFFFF
