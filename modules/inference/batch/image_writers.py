"""Writes `predict`'s files: images, which come in bands of rows. Each says which model made it."""

import gzip
import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from PIL import Image

from maskline.modules.data.decoding.rasters import NODATA_TAG, UnreadableError, decoding
from maskline.modules.data.decoding.scales import Scale
from maskline.modules.data.description import ClassInfo
from maskline.modules.files import atomic_write
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.unfamiliarity import Unfamiliarity
from maskline.modules.preprocessing.geometry import Size
from maskline.modules.tasks.decoding import Judgement

STAMP_KEY = "maskline"  # a PNG's text field; a line of a TIFF's description; a zip's comment; a GeoJSON's first member
UNFAMILIARITY_KEY = "maskline-unfamiliarity"  # in a mask, so that an image which is skipped keeps its score
JUDGEMENT_KEY = "maskline-judgement"  # and its verdict

_TILE, _STRIP = 256, 64


def content_digest(files: Sequence[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in files:
        try:
            with path.open("rb") as file:
                while block := file.read(2**22):
                    digest.update(block)
        except OSError as error:
            raise UnreadableError(f"can't be read: {error.strerror}") from error
    return digest.hexdigest()


def read_findings(mask: Path) -> tuple[Judgement | None, Unfamiliarity | None]:
    with decoding():
        texts = _texts_in(mask, whole=False)
        judgement = json.loads(texts.get(JUDGEMENT_KEY, "null"))
        score, ways = json.loads(texts.get(UNFAMILIARITY_KEY, "[null, []]"))
    return judgement and Judgement(*judgement), None if score is None else Unfamiliarity(score, tuple(ways))


def as_texts(judgement: Judgement, found: Unfamiliarity | None) -> dict[str, str]:
    return {JUDGEMENT_KEY: json.dumps(judgement)} | ({UNFAMILIARITY_KEY: json.dumps(astuple(found))} if found else {})


def read_stamp(path: Path, whole: bool = False) -> str | None:
    """Reads which model and image made a file. Gives None if it is not ours; with `whole`, also if it is damaged."""
    with suppress(UnreadableError), decoding():
        if path.suffix == ".geojson":
            text = path.read_text("ascii")
            found = re.match(rf'{{"{STAMP_KEY}": "([^"]+)"', text)
            return found[1] if found and (not whole or text.endswith("\n]}\n")) else None
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                key, _, stamp = archive.comment.decode().partition(" ")
                return stamp if key == STAMP_KEY else None
        return _texts_in(path, whole).get(STAMP_KEY)
    return None


def _texts_in(path: Path, whole: bool) -> Mapping[Any, str]:
    """Reads what we noted in an image or a stack. With `whole`, it fails if the file is cut short."""
    if path.suffix == ".png":
        with Image.open(path, formats=["PNG"]) as image:
            if whole:
                image.verify()
            return image.info
    if path.suffix == ".gz":
        with gzip.open(path) as packed:
            text = packed.read(1024).decode("latin-1")
            if whole:
                packed.seek(0, os.SEEK_END)
    else:
        import tifffile

        with tifffile.TiffFile(path) as file:
            text, last = file.pages.first.description, file.pages[-1]
            is_cut = last.dataoffsets[-1] + last.databytecounts[-1] > file.filehandle.size
            if whole and (is_cut or len(file.pages) < (file.imagej_metadata or {}).get("images", 1)):
                raise UnreadableError("is cut short")
    return dict(re.findall(rf"^({STAMP_KEY}[\w-]*)[ =](.+)$", text, re.MULTILINE))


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


def of_numbers(size: Size, bands: Iterable[np.ndarray], count: int) -> Picture:
    dtype = np.dtype(np.uint16 if count < 2**16 - 1 else np.uint32)  # the highest value may be needed for nodata
    return Picture(size, 1, dtype, (band.astype(dtype)[..., None] for band in bands))


def with_nodata(picture: Picture, scene: Scene, taken: Iterable[object] = ()) -> Picture:
    """Writes the scene's gaps in a value that is not `taken`. Only a TIFF can say that it is nodata."""
    if scene.missing is None:
        return picture
    top = np.iinfo(picture.dtype).max if picture.dtype.kind == "u" else 0
    used = {np.max(value) for value in taken if np.ptp(value) == 0}  # type: ignore[call-overload]
    value = next(level for level in range(top, -1, -1) if level not in used) if top else np.nan

    def bands() -> Iterator[np.ndarray]:
        row = 0
        for band in picture.bands:
            yield np.where(scene.missing_in(row, row + len(band))[..., None], picture.dtype.type(value), band)
            row += len(band)

    return replace(picture, bands=bands(), nodata=value)


def write_png(path: Path, picture: Picture, stamp: str, texts: Mapping[str, str] = {}) -> None:
    with atomic_write(path) as partial, partial.open("wb") as file:
        encode_png(file, picture, stamp, texts)


def encode_png(file: BinaryIO, picture: Picture, stamp: str, texts: Mapping[str, str] = {}) -> None:
    """Writes a PNG band by band. Pillow can write one only from a whole image in memory."""
    (height, width), pixel_bytes = picture.size, picture.channels * picture.dtype.itemsize
    kind = 2 if picture.is_colour else 0 if picture.palette is None else 3
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)

    def chunk(name: bytes, content: bytes) -> None:
        file.write(struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content)))

    file.write(b"\x89PNG\r\n\x1a\n")
    chunk(b"IHDR", struct.pack(">II5B", width, height, 8 * picture.dtype.itemsize, kind, 0, 0, 0))
    if picture.palette is not None:
        chunk(b"PLTE", picture.palette.tobytes())
    for key, text in {STAMP_KEY: stamp, **texts}.items():
        chunk(b"tEXt", f"{key}\0{text}".encode())
    for band in picture.bands:
        plain = np.ascontiguousarray(band, picture.dtype.newbyteorder(">")).view(np.uint8).reshape(len(band), -1)
        lines = np.hstack([np.ones((len(band), 1), np.uint8), plain])  # filter 1: each pixel less the one before
        lines[:, 1 + pixel_bytes :] -= plain[:, :-pixel_bytes]
        if packed := packer.compress(lines.data):
            chunk(b"IDAT", packed)
    chunk(b"IDAT", packer.flush())
    chunk(b"IEND", b"")


def write_tiff(
    path: Path,
    picture: Picture,
    stamp: str,
    georeferencing: Sequence[tuple] = (),
    scale: Scale | None = None,
    tiled: bool = False,
) -> None:
    """Writes a map in tiles, which GIS programs read best. Others are in strips, as ImageJ reads no tiles."""
    import tifffile

    tiled = tiled or bool(georeferencing)

    def tiles() -> Iterator[np.ndarray]:
        for rows in _regrouped(picture.bands, _TILE):
            yield from (rows[:, left : left + _TILE] for left in range(0, picture.size[1], _TILE))

    step = _STRIP if picture.size[0] > 2 * _STRIP else picture.size[0]  # ImageJ misreads the lengths of just two strips
    strips = (
        zlib.compress(np.ascontiguousarray(rows, picture.dtype).data, 1) for rows in _regrouped(picture.bands, step)
    )
    layout: dict[str, Any] = {"tile": (_TILE, _TILE)} if tiled else {"rowsperstrip": step}
    layout["description"] = f"{STAMP_KEY} {stamp}"
    if scale and not georeferencing:  # ImageJ takes the unit from its own kind of description
        layout |= {"resolution": (1 / scale.across, 1 / scale.down), "resolutionunit": "none"}
        layout["description"] = f"ImageJ=1.11a\nunit={scale.unit}\n{STAMP_KEY}={stamp}\n"
    shape, palette = (*picture.size, picture.channels), picture.palette
    nodata = [] if picture.nodata is None else [(NODATA_TAG, "s", 0, str(picture.nodata), True)]
    with atomic_write(path) as partial:
        tifffile.imwrite(
            partial,
            tiles() if tiled else strips,
            bigtiff=np.prod(shape, dtype=float) * picture.dtype.itemsize > 2**31,
            shape=shape if picture.channels > 1 else picture.size,
            dtype=picture.dtype,
            photometric="rgb" if picture.is_colour else "minisblack" if palette is None else "palette",
            planarconfig="contig" if picture.channels > 1 else None,
            colormap=None if palette is None else palette.T.astype(np.uint16) * 257,
            compression="zlib",
            compressionargs={"level": 1},
            metadata=None,
            extratags=[*georeferencing, *nodata],
            maxworkers=1,  # more would gather half a gigabyte of tiles first
            **layout,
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
