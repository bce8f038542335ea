"""To the working size and back, with the arithmetic of the SavedModel, a few rows at a time."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from maskline.modules.inference.scenes import Scene
from maskline.modules.preprocessing.geometry import TIE_BREAK, Geometry, Size

_VALUES_AT_ONCE = 2**22


def at_working_size(scene: Scene, geometry: Geometry) -> Scene:
    """Anti-aliased bilinear; integer pixels are rounded."""
    size = geometry.size
    if geometry.mode == "tiles":
        height, width = (max(1, round(float(np.float32(side) * np.float32(geometry.scale)))) for side in scene.size)
        size = height, width
    if size == scene.size:
        return scene
    ratio = scene.size[0] / size[0]
    reach, step = math.ceil(ratio) + 1, max(1, int(_VALUES_AT_ONCE / scene.size[1] / ratio))

    def part(top: int, bottom: int) -> np.ndarray:
        first = max(0, int(top * ratio) - reach)
        source = scene.rows(first, min(scene.size[0], math.ceil(bottom * ratio) + reach))
        box = (0, top * ratio - first, scene.size[1], min(bottom * ratio - first, len(source)))
        resized = np.empty((bottom - top, size[1], source.shape[2]), source.dtype)
        for channel in range(source.shape[2]):  # as floats, since Pillow would round bytes between its two passes
            plane = Image.fromarray(source[..., channel].astype(np.float32))
            values = np.asarray(plane.resize((size[1], bottom - top), Image.Resampling.BILINEAR, box))
            resized[..., channel] = values if source.dtype.kind == "f" else np.rint(values + np.float32(TIE_BREAK))
        return resized

    def rows(top: int, bottom: int) -> np.ndarray:
        return np.concatenate([part(start, min(start + step, bottom)) for start in range(top, bottom, step)])

    return Scene(size, rows)


def at_own_size(bands: Iterable[np.ndarray], working: Size, own: Size) -> Iterator[np.ndarray]:
    """Bilinear. Bands of logits are [classes, rows, width], and those that come out are of a bounded size."""
    (above, below, down), across = _neighbours(working[0], own[0]), _neighbours(working[1], own[1])
    done, first, last_row = 0, 0, None  # rows that came out; the place of this band's first row
    for band in bands:
        step = max(1, _VALUES_AT_ONCE // (len(band) * max(own[1], working[1])))
        if working == own:
            yield from (band[:, top : top + step] for top in range(0, band.shape[1], step))
            continue
        band = band if last_row is None else np.concatenate([last_row, band], 1)
        ready = int(np.searchsorted(below, first + band.shape[1]))
        for top in range(done, ready, step):
            part = slice(top, min(top + step, ready))
            start = above[part][0]
            wide = _between(band[:, start - first : below[part][-1] + 1 - first], *across, axis=2)
            yield _between(wide, above[part] - start, below[part] - start, down[part, None], axis=1)
        done, first, last_row = ready, first + band.shape[1] - 1, band[:, -1:].copy()


def _neighbours(have: int, wanted: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    places = (np.arange(wanted) + 0.5) * have / wanted - 0.5
    before, after = np.floor(places), np.ceil(places)
    return before.astype(int).clip(0), after.astype(int).clip(0, have - 1), (places - before).astype(np.float32)


def _between(values: np.ndarray, before: np.ndarray, after: np.ndarray, share: np.ndarray, axis: int) -> np.ndarray:
    start, result = values.take(before, axis, mode="clip"), values.take(after, axis, mode="clip")
    result -= start
    result *= share
    result += start
    return result
