"""Draws polygons and run-length masks as the COCO tools do."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from maskline.modules.data.rasters import UnreadableError


def checked_points(numbers: Any, height: int, width: int) -> np.ndarray:  # -> [points, 2] as x, y
    try:
        points = np.array(numbers, float).reshape(-1, 2)
    except (TypeError, ValueError) as error:
        raise UnreadableError("has a shape whose points are not pairs of numbers") from error
    # Drawing takes time and memory in proportion to the outline's length.
    if not (np.abs(points) <= 4 * max(height, width) + 100).all():
        raise UnreadableError(f"has a shape that lies far outside its {width}x{height} image")
    return points


def fill_polygons(polygons: list[Any], height: int, width: int) -> np.ndarray:  # -> [height, width] bool
    outlines = [checked_points(polygon, height, width).ravel().tolist() for polygon in polygons]
    outlines = [outline for outline in outlines if len(outline) >= 6]  # fewer points enclose nothing
    if not outlines:
        return np.zeros((height, width), bool)
    return _decode(coco_masks.merge(coco_masks.frPyObjects(outlines, height, width)))


def fill_runs(runs: dict[str, Any], height: int, width: int) -> np.ndarray:  # -> [height, width] bool
    counts = runs.get("counts")
    if runs.get("size") != [height, width]:
        raise UnreadableError(f"has a run-length mask of size {runs.get('size')}, not [{height}, {width}]")
    try:
        encoded = coco_masks.frPyObjects(runs, height, width) if isinstance(counts, list) else runs
        # Runs that stop short would leave the rest of the mask as whatever was in memory.
        if _length(counts) != height * width:
            raise ValueError("its runs don't add up to the image")
        return _decode(encoded)
    except (TypeError, ValueError, OverflowError) as error:
        raise UnreadableError(f"has a damaged run-length mask ({error})") from error


def _length(counts: Any) -> int:
    """The pixels that the runs cover. As text, each run is in 5-bit groups, less the run two before it."""
    if isinstance(counts, list):
        return sum(counts)
    runs: list[int] = []
    value = shift = 0
    for character in counts:
        bits = ord(character) - 48
        value, shift = value | (bits & 0x1F) << shift, shift + 5
        if not bits & 0x20:
            value -= (1 << shift) if bits & 0x10 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return sum(runs) if min(runs, default=0) >= 0 and not shift else -1


def _decode(encoded: Any) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools under NumPy 2
        return coco_masks.decode(encoded).astype(bool)


def paint(regions: Iterable[tuple[int, np.ndarray]], height: int, width: int) -> np.ndarray:
    """Takes values with their regions. Where they overlap the smaller wins, as a cup does over its table."""
    values = np.zeros((height, width), np.int32)
    areas = np.full((height, width), height * width, np.int32)
    for value, region in regions:
        area = np.count_nonzero(region)
        on_top = region & (areas >= area)
        values[on_top], areas[on_top] = value, area
    return values
