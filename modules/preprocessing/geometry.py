"""How images are brought to a network, whole or in tiles, and how fine a resolution the masks need."""

import math
from typing import Literal

import numpy as np

from maskline.modules.data.description import SCALES, Description, Stored
from maskline.modules.wording import percentage

KEPT_IOU = 0.92

Size = tuple[int, int]  # height, width
# What a network adds below and to the right of an image whose sides don't halve evenly. `zeros` are the data's mean
# colour: beside a bright part they make an edge, which the network takes for a defect. A mirror image is no cure, as it
# turns a dark border into a line like a crack. With `none`, each halving rounds up, and the decoder crops the excess.
Padding = Literal["zeros", "none"]
PADDING: Padding = "none"  # of every model that is trained now

LEAST_WIDTH = 1.5  # pixels across, below which a region is lost
_AMPLE_WIDTH = 8.0  # and above which more resolution adds little
_MOST_WHOLE_AREA = 160 * 160  # if thin regions need more than this, patches are the cheaper way
_STORED_AREAS = (256 * 256, 320 * 320)  # of whole images
_ANOMALY_AREA, _MOST_ENLARGED = 384 * 384, 2
_LEAST_OBJECT, _LEAST_SIDE = 10.0, 128  # pixels across a small object, and along an image
_SMALL_SLICE = 96 * 96
TILE = 768  # the usual side
TILE_ALIGNMENT = 32  # tiles start at multiples of this, so a strided network meets each pixel in the same phase
# Added before resized pixels are rounded. Many are exactly half-way, where each library's float errors would decide.
TIE_BREAK = 0.021
RARE_SHARE = 0.05  # of the pixels


def kept_iou(data: Description, scale: float) -> float:
    """Gives the mIoU of a model that is perfect at this scale."""
    return float(np.interp(-math.log(scale), *_curve(data)))


def least_logit_scale(data: Description) -> float:
    """Gives the logits for each pixel of the original, along a side, at which KEPT_IOU is kept."""
    steps, kept = _curve(data)
    return math.exp(-np.interp(-KEPT_IOU, -kept, steps))


def least_scale(data: Description) -> float:
    """Gives the least scale of the images: twice that of the logits, as every second pixel is nearly as good as
    each."""
    scale = 2 * least_logit_scale(data)
    return scale if scale < 0.95 else 1.0  # to resample for less would blur, and save little


def least_area(data: Description) -> float:
    return math.prod(data.median_size) * least_scale(data) ** 2


def _curve(data: Description) -> tuple[np.ndarray, np.ndarray]:
    by_class = [shape.kept for shape in data.shapes if shape.images and shape.kept] or [(1.0,) * len(SCALES)]
    return -np.log([1, *SCALES]), np.minimum.accumulate([1, *np.mean(by_class, axis=0)])


class Geometry(Stored):
    """`resize` brings the whole image to the height and width. `tiles` scales it, and cuts it into tiles of at
    most that size, which overlap."""

    mode: Literal["resize", "tiles"] = "resize"
    height: int
    width: int
    scale: float = 1.0
    overlap: int = 0
    # A scaled side is rounded to a multiple of this, if it is at least twice as long. Patches halve evenly, so a
    # network has met the bottom and right edges in no other way, and elsewhere it draws false regions there.
    multiple: int = 1

    @property
    def size(self) -> Size:
        return self.height, self.width


def stored_form(
    data: Description, input_size: Size | None, patch_size: Size | None, scale: float | None, tile_size: int | None
) -> Size | float:
    """Gives the size, or else the scale, at which Transform stores images: the most that training can use."""
    if input_size:
        return input_size
    if scale:
        return scale
    if data.task == "anomalies":
        if patch_size or tile_size:
            return 1.0
        if outgrows_prototypes(data):
            return size_with_area(data, min(math.prod(data.median_size), TILE**2))
        return anomaly_size(data)
    if data.object_diameters:
        return object_scale(data)
    area, ample = math.prod(data.median_size), min(1.0, max(_AMPLE_WIDTH / data.thin_class[1], least_scale(data)))
    if patch_size or tile_size or why_patches(data):
        return 1.0 if ample > 0.7 else round(max(ample, min(1, math.sqrt(_STORED_AREAS[1] / area))), 2)
    return size_with_area(data, min(area, max(_STORED_AREAS[0], min(area * ample**2, _STORED_AREAS[1]))))


def object_scale(data: Description) -> float:
    """Gives the scale at which small objects can still be told apart. At a larger one, the network would see less of
    the large ones."""
    assert data.object_diameters
    scale = min(_MOST_ENLARGED, max(_LEAST_OBJECT / data.object_diameters[0], _LEAST_SIDE / min(data.median_size)))
    return 1.0 if 0.85 < scale < 1.25 else round(scale, 2)  # to resample for less would only blur


def has_small_slices(data: Description) -> bool:
    """Says whether the slices are too small for a pretrained encoder, which begins by shrinking them four times."""
    return data.has_volumes and math.prod(data.median_size) < _SMALL_SLICE


def anomaly_size(data: Description, shrink: float = 1.0) -> Size:
    """Gives the size at which images are compared with good parts. Small ones are enlarged, for finer patches."""
    return size_with_area(data, shrink**2 * min(_ANOMALY_AREA, _MOST_ENLARGED**2 * math.prod(data.median_size)))


def outgrows_prototypes(data: Description) -> bool:
    """Says whether half of an image's pixels, or more, are lost at the size at which it is compared."""
    return math.prod(data.median_size) >= 2 * _ANOMALY_AREA


def why_patches(data: Description) -> str | None:
    if data.has_objects:
        return "objects must keep their shapes and sizes"
    if data.has_volumes:
        return "what a volume shows must keep its real size"
    (name, width), area = data.thin_class, math.prod(data.median_size)
    if area * min(1, LEAST_WIDTH / width) ** 2 > _MOST_WHOLE_AREA:
        return f"{name} is often only {width:g} pixels across, and would vanish in a small copy of the image"
    if least_area(data) > _STORED_AREAS[1]:
        return "the masks have fine detail, which a small copy of the image would lose"
    if area > _STORED_AREAS[0] and data.rarest_class[1] < RARE_SHARE:
        name, share = data.rarest_class
        return f"{name} is {percentage(share)} of the pixels, and patches can be aimed at it"
    return None


def size_with_area(data: Description, area: float) -> Size:
    """Gives a size of this area and about the median image's shape, in sides that halve evenly."""
    # Where orientations are mixed, a square distorts the worst-fitting images least.
    height, width = (1, 1) if data.mixed_orientation else data.median_size
    step = 32 if area >= 96 * 96 else 16
    rows = max(step, round(min(math.sqrt(area * height / width), area / step) / step) * step)
    columns = min(rows * width / height, 1.3 * area / rows)  # rounding a few rows up must not multiply the area
    return rows, max(step, round(columns / step) * step)
