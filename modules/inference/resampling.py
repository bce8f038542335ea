"""To the working size and back, with the arithmetic of the SavedModel, a few rows at a time."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from maskline.modules.inference.scenes import Scene
from maskline.modules.preprocessing.geometry import TIE_BREAK, Geometry, Size

_VALUES_AT_ONCE = 2**22


def at_working_size(scene: Scene, geometry: Geometry) -> Scene:
    """Anti-aliased bilinear; integer pixels are rounded."""
    size = geometry.size
    if geometry.mode == "tiles":
        sides = np.array(scene.size, np.float32) * np.float32(geometry.scale)
        steps = np.where(sides >= 2 * geometry.multiple, geometry.multiple, 1)
        height, width = np.maximum(np.rint(sides / steps) * steps, 1).astype(int).tolist()
        size = height, width
    if size == scene.size:
        return scene
    (sources, down), across = _taps(scene.size[0], size[0]), _taps(scene.size[1], size[1])
    step = max(1, _VALUES_AT_ONCE // (scene.size[1] * sources.shape[1]))

    def part(top: int, bottom: int) -> np.ndarray:
        first = sources[top, 0]
        source = scene.rows(first, sources[bottom - 1, -1] + 1)
        low = _mixed(source, sources[top:bottom] - first, down[top:bottom])
        resized = _mixed(np.ascontiguousarray(low.transpose(1, 2, 0)), *across).transpose(2, 0, 1)
        if source.dtype.kind != "f":
            resized = np.rint(resized + np.float32(TIE_BREAK))
        return resized.astype(source.dtype, order="C")

    def rows(top: int, bottom: int) -> np.ndarray:
        return np.concatenate([part(start, min(start + step, bottom)) for start in range(top, bottom, step)])

    return Scene(size, rows)


def _taps(have: int, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel, the old ones under its triangle and their weights: [wanted, taps] each."""
    centres, reach = (np.arange(wanted)[:, None] + 0.5) * have / wanted - 0.5, max(1, have / wanted)
    places = np.floor(centres - reach).astype(int) + 1 + np.arange(math.ceil(2 * reach))
    weights = np.maximum(0, 1 - np.abs(places - centres) / reach) * ((places >= 0) & (places < have))
    return places.clip(0, have - 1), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _mixed(values: np.ndarray, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Along the first axis, where each step is over memory that lies together."""
    lines = values.reshape(len(values), -1).take(places, 0, mode="clip").astype(np.float32, copy=False)
    return np.einsum("ntv,nt->nv", lines, weights).reshape(-1, *values.shape[1:])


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
            needed = band[:, start - first : below[part][-1] + 1 - first]
            wide = _between(needed, *across, axis=2)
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
