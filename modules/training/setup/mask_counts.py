"""What the planner needs to know of the training masks, in counts that add up."""

from collections.abc import Iterable

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.statistics import class_shapes, shrinking_counts, thickness_counts
from maskline.modules.tasks.counts import class_votes

MaskCounts = tuple[np.ndarray, ...]  # of classes by place, by thickness, and after shrinking


def count_mask(mask: np.ndarray, data: Description) -> MaskCounts:
    regions = _grown(mask) if data.is_scribbled("train") else mask
    classes = len(data.classes)
    return class_votes(mask, classes), thickness_counts(regions, classes), shrinking_counts(regions, classes)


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
    votes, thickness, shrinking = counts
    commonest = tuple(map(tuple, votes.argmax(axis=-1).tolist()))
    return data.model_copy(update={"blind_prediction": commonest, "shapes": class_shapes(thickness, votes, shrinking)})
