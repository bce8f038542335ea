"""How fine a resolution the masks need, by the IoU that they keep when they are shrunk and enlarged again."""

import math

import numpy as np

from maskline.modules.data.description import SCALES, Description

KEPT_IOU = 0.87


def kept_iou(data: Description, scale: float) -> float:
    """Of the deciding class."""
    return float(np.interp(-math.log(scale), *_curve(data)))


def least_logit_scale(data: Description) -> float:
    """The logits for each pixel of the original, along a side, at which KEPT_IOU is kept."""
    steps, kept = _curve(data)
    return math.exp(-np.interp(-KEPT_IOU, -kept, steps))


def least_scale(data: Description) -> float:
    """Of the images, since a decoder predicts every second pixel about as well as every one."""
    return min(1.0, 2 * least_logit_scale(data))


def least_area(data: Description) -> float:
    return math.prod(data.median_size) * least_scale(data) ** 2


def _curve(data: Description) -> tuple[np.ndarray, np.ndarray]:
    """A scene always has some part that is very thin, so the worst quarter of many classes is passed over."""
    by_class = [shape.kept for shape in data.shapes if shape.images and shape.kept] or [(1.0,) * len(SCALES)]
    kept = np.sort(by_class, axis=0)[0 if data.is_sparse else (len(by_class) - 1) // 4]
    return -np.log([1, *SCALES]), np.minimum.accumulate([1, *kept])
