"""What the planner needs to know of the training masks, in counts that add up."""

from collections.abc import Iterable

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.labels.objects import classes_of, numbers_of
from maskline.modules.data.statistics import class_shapes, diameters_of, shrinking_counts, thickness_counts
from maskline.modules.tasks.counts import class_votes
from maskline.modules.tasks.regions import LabelledRegions

# Of classes by place, by thickness, after shrinking, and by their regions' areas; and of objects by their areas.
MaskCounts = tuple[np.ndarray, ...]
_AREAS = np.unique(np.rint(2 ** np.arange(0, 31, 0.25)).astype(np.int64))  # where each bin of areas starts


def count_mask(labels: np.ndarray, data: Description) -> MaskCounts:
    mask, objects = classes_of(labels), np.bincount(numbers_of(labels).ravel())[1:] if data.has_objects else np.zeros(0)
    regions = _grown(mask) if data.is_scribbled("train") else mask
    classes = len(data.classes)
    shapes = thickness_counts(regions, classes), shrinking_counts(regions, classes), _area_counts(regions, classes)
    return class_votes(mask, classes), *shapes, np.bincount(_bins_of(objects), minlength=len(_AREAS))


def _bins_of(areas: np.ndarray) -> np.ndarray:
    return np.searchsorted(_AREAS, areas, "right") - 1


def _area_counts(mask: np.ndarray, classes: int) -> np.ndarray:  # -> [classes, areas] regions
    regions, counts = LabelledRegions(mask), np.zeros((IGNORE + 1, len(_AREAS)), np.int64)
    np.add.at(counts, (regions.classes, _bins_of(regions.areas)), 1)
    return counts[:classes].copy()


def _area_at(counts: np.ndarray, percent: int) -> int | None:
    return int(_AREAS[np.argmax(100 * counts.cumsum() >= percent * counts.sum())]) if counts.any() else None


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
    votes, thickness, shrinking, areas, objects = counts
    commonest = tuple(map(tuple, votes.argmax(axis=-1).tolist()))
    shapes = tuple(
        shape.model_copy(update={"small_area": _area_at(of_class, 10)})
        for shape, of_class in zip(class_shapes(thickness, votes, shrinking), areas, strict=True)
    )
    diameters = None
    if objects.any():
        diameters = tuple(diameters_of(np.array([_area_at(objects, at) for at in (10, 50, 90)])).round(1).tolist())
    return data.model_copy(update={"blind_prediction": commonest, "shapes": shapes, "object_diameters": diameters})
