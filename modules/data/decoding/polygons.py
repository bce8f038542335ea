"""Draws polygons and run-length masks as the COCO tools do, in time that follows the shapes' size."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.limits import MAX_IMAGE_OUTLINE, MAX_SHAPE_OUTLINE, MAX_SHAPE_POINTS

Runs = np.ndarray  # [runs, 2]: where each starts and ends, with pixels counted down each column in turn
_SIMPLIFY = "export the shapes with fewer points, or as mask images"


class Outlines:
    """Checks the shapes of one image against the limits. Call it for all of them before any is drawn."""

    def __init__(self, height: int, width: int, most_points: int = MAX_SHAPE_POINTS) -> None:
        self._height, self._width, self._most_points = height, width, most_points
        self._length = 0.0

    def checked(self, numbers: Any) -> np.ndarray:  # -> [points, 2] as x, y
        try:
            points = np.array(numbers, float).reshape(-1, 2)
        except (TypeError, ValueError, OverflowError) as error:
            raise UnreadableError("has a shape whose points are not pairs of numbers") from error
        if len(points) > self._most_points:
            raise UnreadableError(
                f"has a shape of {len(points):,} points, past the limit of {self._most_points:,}; {_SIMPLIFY}"
            )
        if not (np.abs(points) <= 4 * max(self._height, self._width) + 100).all():
            raise UnreadableError(f"has a shape that lies far outside its {self._width}x{self._height} image")
        length = np.abs(np.diff(points, axis=0, append=points[:1])).max(axis=1).sum()
        if length > MAX_SHAPE_OUTLINE:
            raise UnreadableError(
                f"has a shape whose outline is {length:,.0f} pixels long, "
                f"past the limit of {MAX_SHAPE_OUTLINE:,}; {_SIMPLIFY}"
            )
        self._length += length
        if self._length > MAX_IMAGE_OUTLINE:
            raise UnreadableError(
                f"has shapes whose outlines are together past the limit of {MAX_IMAGE_OUTLINE:,} pixels "
                f"for one image; {_SIMPLIFY}"
            )
        return points


def polygon_runs(polygons: list[np.ndarray], height: int, width: int) -> Runs:
    """The pixels that lie in any of these checked polygons."""
    outlines = [points.ravel().tolist() for points in polygons if len(points) >= 3]  # fewer enclose nothing
    encoded = coco_masks.frPyObjects(outlines, height, width) if outlines else []
    parts = [_runs(_counts(own["counts"].decode())) for own in encoded]
    if len(parts) == 1:
        return parts[0]
    # The COCO tools' own merge takes time in the square of the polygons' number.
    runs = np.concatenate([np.empty((0, 2), np.int64), *parts])
    runs = runs[runs[:, 0].argsort()]
    runs[:, 1] = np.maximum.accumulate(runs[:, 1])
    runs[1:, 0] = np.maximum(runs[1:, 0], runs[:-1, 1])
    return runs


def encoded_runs(encoded: dict[str, Any], height: int, width: int) -> Runs:
    if encoded.get("size") != [height, width]:
        raise UnreadableError(
            f"has a run-length mask of size {encoded.get('size')}, but the image's is [{height}, {width}]"
        )
    try:
        written = encoded.get("counts", "")
        counts = [int(count) for count in written] if isinstance(written, list) else _counts(written)
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError("its runs don't add up to the image")
    except (TypeError, ValueError, OverflowError) as error:
        raise UnreadableError(f"has a damaged run-length mask ({error})") from error
    return _runs(counts)


def _counts(text: str) -> list[int]:
    """As text, each run's length is in 5-bit groups, less that of the run two before it."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value, shift = value | (bits & 0x1F) << shift, shift + 5
        if not bits & 0x20:
            value -= (1 << shift) if bits & 0x10 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
        elif shift > 64:
            break
    if shift:
        raise ValueError("one of its numbers never ends")
    return counts


def _runs(counts: list[int]) -> Runs:
    """Counts alternate between pixels outside and inside, and start outside."""
    return np.cumsum(counts[: len(counts) // 2 * 2], dtype=np.int64).reshape(-1, 2)


def paint(regions: Iterable[tuple[int, Runs]], height: int, width: int) -> np.ndarray:  # -> [height, width]
    """Takes values with their regions. Where they overlap the smaller wins, as a cup does over its table."""
    columns = np.zeros(height * width, np.int32)
    for value, runs in sorted(regions, key=lambda region: -np.diff(region[1]).sum()):
        for start, end in runs.tolist():
            columns[start:end] = value
    return np.ascontiguousarray(columns.reshape(width, height).T)
