"""What the planner needs to know of the training masks, in counts that add up."""

from collections.abc import Iterable

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.statistics import class_shapes, shrinking_counts, thickness_counts
from maskline.modules.tasks.counts import class_votes
from maskline.modules.tasks.regions import LabelledRegions

MaskCounts = tuple[np.ndarray, ...]  # of classes by place, by thickness, after shrinking, and by their regions' areas
_AREAS = np.unique(np.rint(2 ** np.arange(0, 31, 0.25)).astype(np.int64))  # where each bin of areas starts


def count_mask(mask: np.ndarray, data: Description) -> MaskCounts:
    regions = _grown(mask) if data.is_scribbled("train") else mask
    classes = len(data.classes)
    shapes = thickness_counts(regions, classes), shrinking_counts(regions, classes), _area_counts(regions, classes)
    return class_votes(mask, classes), *shapes


def _area_counts(mask: np.ndarray, classes: int) -> np.ndarray:  # -> [classes, areas] regions
    regions, counts = LabelledRegions(mask), np.zeros((IGNORE + 1, len(_AREAS)), np.int64)
    np.add.at(counts, (regions.classes, np.searchsorted(_AREAS, regions.areas, "right") - 1), 1)
    return counts[:classes].copy()


def _small_area(counts: np.ndarray) -> int | None:
    return int(_AREAS[np.argmax(10 * counts.cumsum() >= counts.sum())]) if counts.any() else None


def _grown(strokes: np.ndarray) -> np.ndarray:
    """Gives each pixel the nearest stroke's class. Otherwise the plan would be for regions as thin as a brush."""
    import cv2

    unlabelled = strokes == IGNORE
    if unlabelled.all():
        return strokes
    _, nearest = cv2.distanceTransformWithLabels(
        unlabelled.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return strokes[~unlabelled][nearest - 1]


def sum_mask_counts(counts: Iterable[MaskCounts]) -> MaskCounts:
    return tuple(np.sum(kind, axis=0) for kind in zip(*counts, strict=True))


def with_shapes(data: Description, counts: MaskCounts) -> Description:
    votes, thickness, shrinking, areas = counts
    commonest = tuple(map(tuple, votes.argmax(axis=-1).tolist()))
    shapes = tuple(
        shape.model_copy(update={"small_area": _small_area(of_class)})
        for shape, of_class in zip(class_shapes(thickness, votes, shrinking), areas, strict=True)
    )
    return data.model_copy(update={"blind_prediction": commonest, "shapes": shapes})
