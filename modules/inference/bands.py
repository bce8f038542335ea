"""Segments an image in bands of tiles, so that the logits of a large one are never in memory whole.

The tiles and their blending are those of exports/tiles.py.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.exports.card import Card
from maskline.modules.inference.decision import MaskBuilder, softmax
from maskline.modules.inference.prediction import Prediction, Segmenter
from maskline.modules.inference.resampling import at_own_size, at_working_size
from maskline.modules.inference.runtimes import Network
from maskline.modules.inference.scenes import Scene
from maskline.modules.preprocessing.geometry import TILE_ALIGNMENT, Geometry
from maskline.modules.threads import in_threads

_ROWS_AT_ONCE = 64
_MOST_WHOLE_VALUES = 2**24  # 67 MB as floats, of which a signature holds several copies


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


def fits_whole(card: Card, shape: tuple[int, ...]) -> bool:
    """Whether `segment`, which gives every class's probability at every pixel, needs little memory."""
    pixels = math.prod(shape[:2]) * max(1, card.geometry.scale) ** 2
    return pixels * max(len(card.classes), card.channels) <= _MOST_WHOLE_VALUES


def logits_of(model: Segmenter, scene: Scene, threads: int = 0) -> Iterator[np.ndarray]:
    """Bands of [classes, rows, width] at the scene's own size, from the top down."""
    working = at_working_size(scene, model.card.geometry)
    bands = logits_in_bands(model.network, working, model.card.geometry, threads)
    bands = at_own_size(bands, working.size, scene.size)
    return bands if scene.missing is None else _background_on_nodata(bands, scene, model.card.background)


def _background_on_nodata(bands: Iterable[np.ndarray], scene: Scene, background: int) -> Iterator[np.ndarray]:
    top = 0
    for logits in bands:
        certain = np.where(np.arange(len(logits)) == background, 0, -1e4).astype(np.float32)[:, None, None]
        yield np.where(scene.missing_in(top, top + logits.shape[1]), certain, logits)
        top += logits.shape[1]


def segment_in_bands(
    model: Segmenter, raster: Raster, on_band: Callable[[slice, np.ndarray], None] | None = None
) -> np.ndarray:
    """Gives the mask. `on_band` gets each band's rows, and their probabilities as [rows, width, classes]."""
    builder, top = MaskBuilder(model.card), 0
    for logits in logits_of(model, Scene.of(raster, model.card)):
        builder.add(logits)
        if on_band:
            on_band(slice(top, top + logits.shape[1]), softmax(logits).transpose(1, 2, 0))
        top += logits.shape[1]
    return np.concatenate(list(builder.bands()))


def segment_whole(model: Segmenter, raster: Raster) -> Prediction:
    planes = np.empty((len(model.card.classes), *raster.pixels.shape[:2]), np.float32)
    probabilities = planes.transpose(1, 2, 0)
    return Prediction(segment_in_bands(model, raster, probabilities.__setitem__), probabilities, model.card.class_names)
