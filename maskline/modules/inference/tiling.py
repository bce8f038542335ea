"""Runs a network over a scene at its working size. The tiles and their blending are those of serving/tiles.py."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from maskline.modules.inference.runtimes import Network
from maskline.modules.inference.scenes import Scene
from maskline.modules.preprocessing.geometry import TILE_ALIGNMENT, Geometry
from maskline.modules.threads import in_threads

_ROWS_AT_ONCE = 64


def logits_in_bands(network: Network, scene: Scene, geometry: Geometry, threads: int = 0) -> Iterator[np.ndarray]:
    """[classes, rows, width], from the top down. With `threads`, the network runs in them while this one reads."""

    def logits_of(tile: np.ndarray) -> np.ndarray:
        return np.array(network(tile[None].astype(np.float32))[0].transpose(2, 0, 1), order="C")

    down, across = (_spans(*sides, geometry.overlap) for sides in zip(scene.size, geometry.size, strict=True))
    if len(down) == len(across) == 1:
        yield logits_of(scene.rows(0, scene.size[0]))
        return
    tiles = (band[:, left:right] for band in itertools.starmap(scene.rows, down) for left, right in across)
    logits = in_threads(logits_of, tiles, threads) if threads else map(logits_of, tiles)

    # With many classes a band is hundreds of megabytes, so one array serves for all, and small copies come out.
    band = None  # [classes, rows, width]; its last rows are those that the next band fades in from
    for top, bottom in down:
        turned = (tile.swapaxes(1, 2) for tile in itertools.islice(logits, len(across)))
        for (left, _), part in zip(across, _blended(turned, len(across), geometry.overlap), strict=True):
            if band is None:
                band = np.empty((len(part), bottom - top, scene.size[1]), np.float32)
            place, upright = band[:, :, left : left + part.shape[1]], part.swapaxes(1, 2)
            if top:
                _fade_in(upright, place[:, place.shape[1] - geometry.overlap :])
            place[:, : bottom - top] = upright
        assert band is not None
        finished = band[:, : bottom - top - (geometry.overlap if bottom < scene.size[0] else 0)]
        yield from (finished[:, at : at + _ROWS_AT_ONCE].copy() for at in range(0, finished.shape[1], _ROWS_AT_ONCE))


def _spans(length: int, most: int, overlap: int) -> list[tuple[int, int]]:
    span = max(length - overlap, 1)
    step = -(-span // -(-span // (most - overlap)))
    step += -step % TILE_ALIGNMENT
    return [(start, min(start + step + overlap, length)) for start in range(0, span, step)]


def _fade_in(piece: np.ndarray, tail: np.ndarray) -> None:
    overlap = tail.shape[1]
    fade = np.clip(2 * (np.arange(overlap, dtype=np.float32) + 0.5) / overlap - 0.5, 0, 1)[:, None]
    for plane, earlier in zip(piece[:, :overlap], tail, strict=True):
        plane[...] = earlier + fade * (plane - earlier)


def _blended(pieces: Iterable[np.ndarray], count: int, overlap: int) -> Iterator[np.ndarray]:
    """Each piece fades in from the one before, along its second axis. Gives each one's finished part."""
    tail = None
    for number, piece in enumerate(pieces, start=1):
        if tail is not None:
            _fade_in(piece, tail)
        finished = piece.shape[1] - (overlap if number < count else 0)
        tail = piece[:, finished:].copy()
        yield piece[:, :finished]
