"""Writes images that come in bands of rows, so that none has to be in memory whole."""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from maskline.modules.data.decoding.rasters import NODATA_TAG
from maskline.modules.data.description import ClassInfo
from maskline.modules.files import whole_or_not_at_all
from maskline.modules.inference.batch.stamps import STAMP_KEY, UNFAMILIARITY_KEY
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.unfamiliarity.examination import Unfamiliarity
from maskline.modules.preprocessing.geometry import Size

_TILE = 256


@dataclass(frozen=True)
class Picture:
    size: Size
    channels: int
    dtype: np.dtype
    bands: Iterable[np.ndarray]  # [rows, width, channels]
    palette: np.ndarray | None = None  # [256, 3]
    is_colour: bool = False
    nodata: float | None = None


def in_own_values(size: Size, masks: Iterable[np.ndarray], classes: Sequence[ClassInfo]) -> Picture:
    values = np.array([item.value for item in classes]).reshape(len(classes), -1)  # [classes, 1 or 3]
    values = values.astype(np.uint8 if values.max() < 256 else np.uint16)
    palette = None
    if values[0].nbytes == 1 and any(item.palette_colour for item in classes):
        palette = np.zeros((256, 3), np.uint8)
        palette[values[:, 0]] = [item.palette_colour or (0, 0, 0) for item in classes]
    channels = values.shape[1]
    return Picture(size, channels, values.dtype, (values.take(mask, 0) for mask in masks), palette, channels == 3)


def with_nodata(picture: Picture, scene: Scene, taken: Iterable[object] = ()) -> Picture:
    """With the scene's gaps in a value that is not `taken`. Only a TIFF can say that it is nodata."""
    if scene.missing is None:
        return picture
    top = np.iinfo(picture.dtype).max if picture.dtype.kind == "u" else 0
    used = {np.max(value) for value in taken if np.ptp(value) == 0}  # type: ignore[call-overload]
    value = next(own for own in range(top, -1, -1) if own not in used) if top else np.nan

    def bands() -> Iterator[np.ndarray]:
        row = 0
        for band in picture.bands:
            yield np.where(scene.missing_in(row, row + len(band))[..., None], picture.dtype.type(value), band)
            row += len(band)

    return replace(picture, bands=bands(), nodata=value)


def write_png(path: Path, picture: Picture, stamp: str, found: Unfamiliarity | None = None) -> None:
    with whole_or_not_at_all(path) as partial, partial.open("wb") as file:
        encode_png(file, picture, stamp, found)


def encode_png(file: BinaryIO, picture: Picture, stamp: str, found: Unfamiliarity | None = None) -> None:
    """Pillow can write a PNG only from memory."""
    (height, width), pixel_bytes = picture.size, picture.channels * picture.dtype.itemsize
    kind = 2 if picture.is_colour else 0 if picture.palette is None else 3
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)

    def chunk(name: bytes, content: bytes) -> None:
        file.write(struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content)))

    file.write(b"\x89PNG\r\n\x1a\n")
    chunk(b"IHDR", struct.pack(">II5B", width, height, 8 * picture.dtype.itemsize, kind, 0, 0, 0))
    if picture.palette is not None:
        chunk(b"PLTE", picture.palette.tobytes())
    chunk(b"tEXt", f"{STAMP_KEY}\0{stamp}".encode())
    if found:
        chunk(b"tEXt", f"{UNFAMILIARITY_KEY}\0{json.dumps(astuple(found))}".encode())
    for band in picture.bands:
        plain = np.ascontiguousarray(band, picture.dtype.newbyteorder(">")).view(np.uint8).reshape(len(band), -1)
        lines = np.hstack([np.ones((len(band), 1), np.uint8), plain])  # filter 1: each pixel less the one before
        lines[:, 1 + pixel_bytes :] -= plain[:, :-pixel_bytes]
        if packed := packer.compress(lines.data):
            chunk(b"IDAT", packed)
    chunk(b"IDAT", packer.flush())
    chunk(b"IEND", b"")


def write_tiff(path: Path, picture: Picture, stamp: str, georeferencing: Sequence[tuple] = ()) -> None:
    import tifffile

    def tiles() -> Iterator[np.ndarray]:
        for rows in _regrouped(picture.bands, _TILE):
            yield from (rows[:, left : left + _TILE] for left in range(0, picture.size[1], _TILE))

    shape, palette = (*picture.size, picture.channels), picture.palette
    nodata = [] if picture.nodata is None else [(NODATA_TAG, "s", 0, str(picture.nodata), True)]
    with whole_or_not_at_all(path) as partial:
        tifffile.imwrite(
            partial,
            tiles(),
            bigtiff=np.prod(shape, dtype=float) * picture.dtype.itemsize > 2**31,
            shape=shape if picture.channels > 1 else picture.size,
            dtype=picture.dtype,
            photometric="rgb" if picture.is_colour else "minisblack" if palette is None else "palette",
            planarconfig="contig" if picture.channels > 1 else None,
            colormap=None if palette is None else palette.T.astype(np.uint16) * 257,
            tile=(_TILE, _TILE),
            compression="zlib",
            compressionargs={"level": 1},
            description=f"{STAMP_KEY} {stamp}",
            metadata=None,
            extratags=[*georeferencing, *nodata],
            maxworkers=1,  # more would gather half a gigabyte of tiles first
        )


def _regrouped(bands: Iterable[np.ndarray], count: int) -> Iterator[np.ndarray]:
    held: list[np.ndarray] = []
    for band in bands:
        held.append(band)
        if sum(map(len, held)) >= count:
            rows = np.concatenate(held)
            end = len(rows) - len(rows) % count
            yield from (rows[top : top + count] for top in range(0, end, count))
            held = [rows[end:]]
    if sum(map(len, held)):
        yield np.concatenate(held)
