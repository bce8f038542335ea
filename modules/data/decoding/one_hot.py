"""Masks with a plane for each class, which is on or off at each pixel."""

import numpy as np

from maskline.modules.data.decoding.rasters import Raster


def has_planes(raster: Raster) -> bool:
    pixels, planes = raster.pixels, raster.pixels.shape[2]
    if planes == 1 or (planes == 3 and (raster.rgb or pixels.max() > 1)):  # pure red, green and blue are colours
        return False
    on = pixels > 0
    if ((pixels != 0) & (pixels != pixels.max())).any():
        return False
    if raster.alpha:
        # Writers call a fourth plane alpha unasked. But no drawing has colour only where it is transparent.
        count = on.sum(axis=2, dtype=np.uint8)
        unlike_rgb = count.all() or on[..., 3].any() or pixels.dtype.kind != "u"  # RGB may have an unused alpha of 0
        return bool(planes == 4 and on[..., :3].any() and count.max() == 1 and unlike_rgb)
    return not (on == on[..., :1]).all()  # a grey mask, repeated


def merge_planes(pixels: np.ndarray) -> tuple[np.ndarray, int]:
    """Plane n is the value n, counted from 1, and the smaller lies on top. Also gives how many pixels a plane lost."""
    areas, values = np.count_nonzero(pixels, axis=(0, 1)), np.zeros(pixels.shape[:2], np.uint8)
    for plane in np.argsort(-areas, kind="stable"):
        values[pixels[..., plane] > 0] = plane + 1
    return values, int(areas.sum() - np.count_nonzero(values))
