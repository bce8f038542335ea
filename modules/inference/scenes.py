"""An image as rows that are read when they are needed, so that a huge TIFF is never in memory whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.data.decoding import nodata
from maskline.modules.data.decoding.images import as_image, conform, read_image
from maskline.modules.data.decoding.maps import geo_tags_for, geo_tags_in
from maskline.modules.data.decoding.rasters import (
    ORIENTATION_TAG,
    TIFF_MARKS,
    Raster,
    UnreadableError,
    channels_last,
    decoding,
    from_tiff,
    main_series,
    mask_band,
    needs_pillow,
    nodata_of,
    only_series,
)
from maskline.modules.exports.card import Card
from maskline.modules.preprocessing.geometry import Size
from maskline.modules.tasks.decoding import Rows

HUGE_PIXELS = 50_000_000
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Scene:
    size: Size
    rows: Rows  # in the model's channels and pixel type; quickest from the top down
    missing: np.ndarray | None = None  # [height, width / 8]: a bit for each pixel, set where it is nodata

    @classmethod
    def of(cls, raster: Raster, card: Card) -> "Scene":
        pixels = conform(raster, card.channels, card.dtype)
        missing = None if raster.missing is None else np.packbits(raster.missing, axis=1)
        return replace(cls.of_pixels(pixels), missing=missing)

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> "Scene":
        return cls((pixels.shape[0], pixels.shape[1]), lambda top, bottom: pixels[top:bottom])

    def missing_in(self, top: int, bottom: int) -> np.ndarray:  # -> [rows, width] bool
        assert self.missing is not None
        return np.unpackbits(self.missing[top:bottom], axis=1, count=self.size[1]).view(bool)


@dataclass(frozen=True)
class TiffFacts:
    huge: bool = False
    georeferencing: tuple[tuple, ...] = ()  # tags, as tifffile writes them
    turned: bool = False


def tiff_facts(path: Path) -> TiffFacts:
    """Reads the facts from the header alone. What is wrong with a file is found when it is read."""
    with suppress(OSError, UnreadableError), path.open("rb") as stream:
        if stream.read(4) in TIFF_MARKS:
            import tifffile

            with decoding(), tifffile.TiffFile(path) as file:
                tags, (height, width) = main_series(file).keyframe.tags, _size_of(main_series(file))
                place = geo_tags_in(file) or geo_tags_for(str(path))
                return TiffFacts(height * width > HUGE_PIXELS, place, tags.valueof(ORIENTATION_TAG, 1) != 1)
    return TiffFacts(georeferencing=geo_tags_for(str(path)))


def _size_of(series: Any) -> Size:
    height, width, _ = channels_last(np.broadcast_to(0, series.shape), series.axes).shape
    return height, width


def require_flat_model(card: Card) -> None:
    """Refuses a single image for a model of volumes, which would take its colours for neighbouring slices."""
    if card.slicing and not card.slicing.is_plain:
        raise UnreadableError("is a single image, but the model has learned from volumes; give it the whole stack")


@contextmanager
def open_scene(path: Path, more_channels: Sequence[Path], facts: TiffFacts, card: Card) -> Iterator[Scene]:
    require_flat_model(card)
    if facts.turned and facts.georeferencing:
        raise UnreadableError(
            "has map coordinates and also an orientation tag that turns or flips it, so its mask could not be placed "
            "on the map; save it again without that tag"
        )
    if facts.huge and not (facts.turned or more_channels):
        import tifffile

        with decoding():
            file = tifffile.TiffFile(path)
        with file:
            if scene := _in_parts(file, path, card):
                yield scene
                return
    yield Scene.of(read_image(path, more_channels), card)


def _in_parts(file: Any, path: Path, card: Card) -> Scene | None:
    """Opens a TIFF to be read in parts. Gives None for the rare layouts that can only be read whole."""
    with decoding():
        series = only_series(file)
    page, size = series.keyframe, _size_of(series)
    stored: Rows
    if needs_pillow(page) or mask_band(file) is not None:
        return None
    if series.dataoffset is not None:

        def stored(top: int, bottom: int) -> np.ndarray:
            # Mapped anew each time, or the pages that were read would stay in memory.
            whole = np.memmap(path, series.dtype.newbyteorder(file.byteorder), "r", series.dataoffset, series.shape)
            return np.array(channels_last(whole, series.axes)[top:bottom], order="C")

    elif (page.imagelength, page.imagewidth) == size and page.imagedepth == 1:
        stored = _Segments(file, series)
    else:
        return None

    with decoding():
        bands = (
            from_tiff(file, stored(top, min(size[0], top + _ROWS_AT_ONCE))) for top in range(0, size[0], _ROWS_AT_ONCE)
        )
        is_cut_out = from_tiff(file, stored(0, 1)).alpha and nodata.is_cut_out(bands)

    def part(top: int, bottom: int) -> Raster:
        with decoding():
            return as_image(from_tiff(file, stored(top, bottom)), is_cut_out)

    mean, missing = _survey_nodata(part, size) if is_cut_out or nodata_of(page) is not None else (None, None)

    def rows(top: int, bottom: int) -> np.ndarray:
        raster = part(top, bottom)
        return conform(replace(raster, pixels=nodata.filled(raster, mean), missing=None), card.channels, card.dtype)

    return Scene(size, rows, missing)


def _survey_nodata(part: Callable[[int, int], Raster], size: Size) -> tuple[np.ndarray, np.ndarray | None]:
    """Makes a first pass, for the mean that fills the gaps and for where they are."""
    missing = np.zeros((size[0], -(-size[1] // 8)), np.uint8)

    def parts() -> Iterator[Raster]:
        for top in range(0, size[0], _ROWS_AT_ONCE):
            raster = part(top, min(size[0], top + _ROWS_AT_ONCE))
            if raster.missing is not None:
                missing[top : top + _ROWS_AT_ONCE] = np.packbits(raster.missing, axis=1)
            yield raster

    return nodata.mean_of_measured(parts()), missing if missing.any() else None


class _Segments:
    """Decodes compressed strips or tiles, and keeps the rows of them that the next call may need."""

    def __init__(self, file: Any, series: Any) -> None:
        self._file, self._pages, self._first = file, list(series.pages), series.keyframe
        self._height = self._first.tilelength or min(self._first.rowsperstrip, self._first.imagelength)
        self._kept: dict[int, np.ndarray] = {}

    def __call__(self, top: int, bottom: int) -> np.ndarray:
        numbers = range(top // self._height, (bottom - 1) // self._height + 1)
        self._kept = {at: self._kept[at] for at in numbers if at in self._kept}
        self._kept |= {at: self._decode(at) for at in numbers if at not in self._kept}
        starts = ((self._kept[at], at * self._height) for at in numbers)
        return np.concatenate([rows[max(0, top - start) : bottom - start] for rows, start in starts])

    def _decode(self, number: int) -> np.ndarray:
        first, handle = self._first, self._file.filehandle
        planes, _, height, width, samples = first.shaped
        down, across = -(-height // self._height), -(-width // (first.tilewidth or width))
        count = min(self._height, height - number * self._height)
        pixels = np.full((count, width, len(self._pages), planes, samples), first.nodata, first.dtype)
        for order, page in enumerate(self._pages):
            for plane, column in np.ndindex(planes, across):
                index = (plane * down + number) * across + column
                if page.dataoffsets[index] and page.databytecounts[index]:  # GDAL leaves empty ones out
                    handle.seek(page.dataoffsets[index])
                    data = handle.read(page.databytecounts[index])
                    segment, (*_, left, _), _ = first.decode(data, index, jpegtables=page.jpegtables)
                    pixels[:, left : left + segment.shape[2], order, plane] = segment[0, :count, : width - left]
        return pixels.reshape(count, width, -1)
