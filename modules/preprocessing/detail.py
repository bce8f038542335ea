"""How fine a resolution the masks need, by the IoU that they keep when they are shrunk and enlarged again."""

import math

import numpy as np

from maskline.modules.data.description import SCALES, Description

KEPT_IOU = 0.92


def kept_iou(data: Description, scale: float) -> float:
    """The mean over the classes: the score of a model that is perfect at this scale."""
    return float(np.interp(-math.log(scale), *_curve(data)))


def least_logit_scale(data: Description) -> float:
    """The logits for each pixel of the original, along a side, at which KEPT_IOU is kept."""
    steps, kept = _curve(data)
    return math.exp(-np.interp(-KEPT_IOU, -kept, steps))


def least_scale(data: Description) -> float:
    """Of the images, since a decoder predicts every second pixel about as well as every one."""
    scale = 2 * least_logit_scale(data)
    return scale if scale < 0.95 else 1.0  # to resample for less would blur, and save little


def least_area(data: Description) -> float:
    return math.prod(data.median_size) * least_scale(data) ** 2


def _curve(data: Description) -> tuple[np.ndarray, np.ndarray]:
    by_class = [shape.kept for shape in data.shapes if shape.images and shape.kept] or [(1.0,) * len(SCALES)]
    return -np.log([1, *SCALES]), np.minimum.accumulate([1, *np.mean(by_class, axis=0)])
