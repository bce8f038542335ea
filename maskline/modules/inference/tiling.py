"""Runs a network over a scene at its working size. The tiles and their blending are those of serving/tiles.py."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from maskline.modules.inference.runtimes import Network
from maskline.modules.inference.scenes import Scene
from maskline.modules.preprocessing.geometry import TILE_ALIGNMENT, Geometry
from maskline.modules.threads import in_threads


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

    def one_band() -> np.ndarray:
        first = next(logits)
        band = np.empty((*first.shape[:2], scene.size[1]), np.float32)
        turned = (tile.swapaxes(1, 2) for tile in itertools.chain([first], itertools.islice(logits, len(across) - 1)))
        for (left, _), part in zip(across, _blended(turned, len(across), geometry.overlap), strict=True):
            band[:, :, left : left + part.shape[1]] = part.swapaxes(1, 2)
        return band

    yield from _blended((one_band() for _ in down), len(down), geometry.overlap)


def _spans(length: int, most: int, overlap: int) -> list[tuple[int, int]]:
    span = max(length - overlap, 1)
    step = -(-span // -(-span // (most - overlap)))
    step += -step % TILE_ALIGNMENT
    return [(start, min(start + step + overlap, length)) for start in range(0, span, step)]


def _blended(pieces: Iterable[np.ndarray], count: int, overlap: int) -> Iterator[np.ndarray]:
    """Each piece fades in from the one before, along its second axis. Gives each one's finished part."""
    fade = np.clip(2 * (np.arange(overlap, dtype=np.float32) + 0.5) / overlap - 0.5, 0, 1)[:, None]
    tail = None
    for number, piece in enumerate(pieces, start=1):
        if tail is not None:
            for plane, earlier in zip(piece[:, :overlap], tail, strict=True):
                plane[...] = earlier + fade * (plane - earlier)
        finished = piece.shape[1] - (overlap if number < count else 0)
        tail = piece[:, finished:].copy()
        yield piece[:, :finished]
