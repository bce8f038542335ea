"""Draws outlines as each tool's own library does. Regions are runs of pixels, which need little memory."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash
from pycocotools import mask as coco_masks

from maskline.modules.data.decoding.masks import RawMask, ShapeList
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.limits import MAX_IMAGE_OUTLINE, MAX_SHAPE_OUTLINE, MAX_SHAPE_POINTS

Runs = np.ndarray  # [runs, 2]: where each starts and ends, with pixels counted down each column in turn
NO_RUNS: Runs = np.empty((0, 2), np.int64)

_WIDE = 11  # pixels; the two rules differ by one, which is less than a tenth of this
_SIMPLIFY = "export the shapes with fewer points, or as mask images"


def runs_of(inside: np.ndarray, height: int, width: int, top: int = 0, left: int = 0) -> Runs:
    """Gives the runs of a patch, [rows, columns], that lies at this place in an image. It may reach past the image's
    edges."""
    inside = inside[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)] > 0
    columns, rows = np.nonzero(np.diff(inside.T, axis=1, prepend=False, append=False))
    return ((columns + max(0, left)) * height + rows + max(0, top)).reshape(-1, 2)


def union(parts: Sequence[Runs]) -> Runs:
    if len(parts) == 1:
        return parts[0]
    runs = np.concatenate([NO_RUNS, *parts])
    runs = runs[runs[:, 0].argsort()]
    runs[:, 1] = np.maximum.accumulate(runs[:, 1])
    runs[1:, 0] = np.maximum(runs[1:, 0], runs[:-1, 1])
    return runs


def area(runs: Runs) -> int:
    return int(np.diff(runs).sum())


def smaller_on_top(regions: Iterable[tuple[int, Runs]]) -> list[tuple[int, Runs]]:
    """Orders shapes with the smaller on top, as a cup lies on its table. It is for formats that give no order."""
    return sorted(regions, key=lambda region: -area(region[1]))


def paint(regions: Iterable[tuple[int, Runs]], height: int, width: int) -> tuple[np.ndarray, int]:
    """Takes values with their regions; later ones lie on top. Gives the mask, and how many pixels a value lost."""
    columns, by_value = np.zeros(height * width, np.int32), defaultdict(list)
    for value, runs in regions:
        by_value[value].append(runs)
        for start, end in runs.tolist():
            columns[start:end] = value
    merged = [union(parts) for parts in by_value.values()]
    return np.ascontiguousarray(columns.reshape(width, height).T), sum(map(area, merged)) - area(union(merged))


def painted(regions: Iterable[tuple[int, Runs]], height: int, width: int, may_hold_several: bool = False) -> RawMask:
    """As `paint`, but the mask also knows its shapes."""
    listed = list(regions)
    values, covered = paint(listed, height, width)

    def numbered() -> tuple[np.ndarray, int]:
        numbers = paint(((number, runs) for number, (_, runs) in enumerate(listed, start=1)), height, width)[0]
        visible = np.bincount(numbers.ravel(), minlength=len(listed) + 1)[1:]
        return numbers, int(np.count_nonzero(visible < [area(runs) for _, runs in listed]))

    digest = xxhash.xxh3_128_digest(b"|".join(runs.tobytes() for _, runs in listed))
    return RawMask(values, covered=covered, shapes=ShapeList(digest, numbered, may_hold_several))


class Outlines:
    """Checks the shapes of one image against the limits. Call it for all of them before any is drawn."""

    def __init__(self, height: int, width: int, most_points: int = MAX_SHAPE_POINTS) -> None:
        self.height, self.width, self._most_points = height, width, most_points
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
        if not (np.abs(points) <= 4 * max(self.height, self.width) + 100).all():
            raise UnreadableError(f"has a shape that lies far outside its {self.width}x{self.height} image")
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
    """Gives the pixels whose centres lie in any of these checked polygons, by the COCO tools' rule."""
    outlines = [points.ravel().tolist() for points in polygons if len(points) >= 3]  # fewer enclose nothing
    encoded = coco_masks.frPyObjects(outlines, height, width) if outlines else []
    # The COCO tools' own merge takes time in the square of the polygons' number.
    return union([_runs(_counts(rle["counts"].decode())) for rle in encoded])


def outlined_runs(points: np.ndarray, height: int, width: int) -> Runs:
    """Draws outlines by Ultralytics' rule for thin parts: corners are whole pixels, and the outline itself is inside.

    Wide parts go by the pixels' centres. Many tools write true outlines in this format, and those must not grow.
    """
    import cv2

    corners = points.astype(np.int32)
    (left, top), (right, bottom) = (np.clip(end, 0, (width, height)) for end in (corners.min(0), corners.max(0) + 1))
    patch = np.zeros((max(1, bottom - top), max(1, right - left)), np.uint8)
    cv2.fillPoly(patch, [corners - np.array([left, top], np.int32)], (1,))
    wide = cv2.morphologyEx(patch, cv2.MORPH_OPEN, np.ones((_WIDE, _WIDE)), borderValue=(0,))
    thin = runs_of(patch > cv2.dilate(wide, np.ones((5, 5))), height, width, top, left)
    return union([thin, polygon_runs([points], height, width)]) if wide.any() else thin


def turned(points: np.ndarray, centre: Any, degrees: float) -> np.ndarray:  # [points, 2]
    """Turns the points clockwise, as an image is shown."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points - centre) @ np.array([[cosine, sine], [-sine, cosine]]) + centre


def ellipse(centre: Any, radii: Any, degrees: float = 0) -> np.ndarray:  # -> [points, 2]
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    return turned(np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii + centre, centre, degrees)


def rectangle(left: float, top: float, right: float, bottom: float) -> np.ndarray:  # -> [4, 2]
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)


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
    """Decodes COCO's text of run lengths. Each is in 5-bit groups, less the length of the run two before it."""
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
