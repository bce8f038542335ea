"""From an image to its logits in NumPy, with the SavedModel's arithmetic.

It works in bands of tiles, so the logits of a large image are never in memory whole.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.environment import in_threads
from maskline.modules.exports.card import Card
from maskline.modules.inference.runtimes import Network, Prediction, Segmenter
from maskline.modules.inference.scenes import Scene
from maskline.modules.preprocessing.geometry import TIE_BREAK, TILE_ALIGNMENT, Geometry, Size
from maskline.modules.tasks import task_of
from maskline.modules.tasks.decoding import MaskBuilder, softmax

_VALUES_AT_ONCE = 2**22


_ROWS_AT_ONCE = 64
_MOST_WHOLE_VALUES = 2**24  # 67 MB as floats, of which a signature holds several copies


def at_working_size(scene: Scene, geometry: Geometry) -> Scene:
    """Resizes a scene for the network: bilinear, with anti-aliasing. Integer pixels are rounded."""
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
    """Gives, for each new pixel, the old ones under its triangle and their weights: [wanted, taps] each."""
    centres, reach = (np.arange(wanted)[:, None] + 0.5) * have / wanted - 0.5, max(1, have / wanted)
    places = np.floor(centres - reach).astype(int) + 1 + np.arange(math.ceil(2 * reach))
    weights = np.maximum(0, 1 - np.abs(places - centres) / reach) * ((places >= 0) & (places < have))
    return places.clip(0, have - 1), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _mixed(values: np.ndarray, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Takes weighted sums along the first axis, where each step is over memory that lies together."""
    lines = values.reshape(len(values), -1).take(places, 0, mode="clip").astype(np.float32, copy=False)
    return np.einsum("ntv,nt->nv", lines, weights).reshape(-1, *values.shape[1:])


def at_original_size(bands: Iterable[np.ndarray], working: Size, original: Size) -> Iterator[np.ndarray]:
    """Resizes bands of logits, [classes, rows, width], bilinearly. Those that come out are of a bounded size."""
    (above, below, down), across = _neighbours(working[0], original[0]), _neighbours(working[1], original[1])
    done, first, last_row = 0, 0, None  # rows that came out; the place of this band's first row
    for band in bands:
        step = max(1, _VALUES_AT_ONCE // (len(band) * max(original[1], working[1])))
        if working == original:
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


def logits_in_bands(network: Network, scene: Scene, geometry: Geometry, threads: int = 0) -> Iterator[np.ndarray]:
    """Predicts in tiles, and gives bands of [classes, rows, width]. With `threads`, the network runs in those."""

    def logits_of(tile: np.ndarray) -> np.ndarray:
        return np.array(network(tile[None].astype(np.float32))[0].transpose(2, 0, 1), order="C")

    down, across = tile_spans(scene.size, geometry)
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


def tile_spans(size: Size, geometry: Geometry) -> list[list[tuple[int, int]]]:
    """Gives the start and the end of each row of tiles, and of each column, for an image at the working size."""
    return [_spans(*sides, geometry.overlap) for sides in zip(size, geometry.size, strict=True)]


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
    """Fades each piece in from the one before, along its second axis. Gives each one's finished part."""
    tail = None
    for number, piece in enumerate(pieces, start=1):
        if tail is not None:
            _fade_in(piece, tail)
        finished = piece.shape[1] - (overlap if number < count else 0)
        tail = piece[:, finished:].copy()
        yield piece[:, :finished]


def fits_whole(card: Card, shape: tuple[int, ...]) -> bool:
    """Says whether `segment`, which gives every class's probability at every pixel, needs little memory."""
    pixels = math.prod(shape[:2]) * max(1, card.geometry.scale) ** 2
    return pixels * max(len(card.outputs), card.channels) <= _MOST_WHOLE_VALUES


def logits_of(model: Segmenter, scene: Scene, threads: int = 0) -> Iterator[np.ndarray]:
    """Gives bands of [classes, rows, width] at the scene's own size, from the top down."""
    working = at_working_size(scene, model.card.geometry)
    bands = logits_in_bands(model.network, working, model.card.geometry, threads)
    bands = at_original_size(bands, working.size, scene.size)
    return bands if scene.missing is None else _background_on_nodata(bands, scene, model.card.background)


def _background_on_nodata(bands: Iterable[np.ndarray], scene: Scene, background: int) -> Iterator[np.ndarray]:
    top = 0
    for logits in bands:
        certain = np.where(np.arange(len(logits)) == background, 0, -1e4).astype(np.float32)[:, None, None]
        yield np.where(scene.missing_in(top, top + logits.shape[1]), certain, logits)
        top += logits.shape[1]


def segment_in_bands(
    model: Segmenter, raster: Raster, on_band: Callable[[slice, np.ndarray], None] | None = None
) -> MaskBuilder:
    """Draws the mask. `on_band` gets each band's rows, and their probabilities as [rows, width, classes]."""
    builder, top = task_of(model.card).decoder(model.card), 0
    for logits in logits_of(model, Scene.of(raster, model.card)):
        builder.add(logits)
        if on_band:
            on_band(slice(top, top + logits.shape[1]), softmax(logits[: len(model.card.classes)]).transpose(1, 2, 0))
        top += logits.shape[1]
    return builder


def segment_whole(model: Segmenter, raster: Raster) -> Prediction:
    planes = np.empty((len(model.card.classes), *raster.pixels.shape[:2]), np.float32)
    probabilities = planes.transpose(1, 2, 0)
    drawn = segment_in_bands(model, raster, probabilities.__setitem__)
    return Prediction.by(model.card, drawn.mask(), probabilities, drawn.objects())
