"""Writes a stack's mask or objects as the input is: with its format, axes, spacing and place."""

import gzip
import html
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from maskline.modules.data.decoding.stacks import Stack, nifti_header
from maskline.modules.files import atomic_write
from maskline.modules.inference.batch.image_writers import JUDGEMENT_KEY, STAMP_KEY, in_own_values
from maskline.modules.inference.volumes import Segmentation

_OF_IMAGEJ = re.compile(r"spacing|[yzt]?unit|finterval|fps|[xyz]origin")
_OF_OME = r'\b((?:PhysicalSize[XYZ]|TimeIncrement)(?:Unit)?)="([^"]*)"'


def ending_for(stack: Stack) -> str:
    return "nii.gz" if stack.is_nifti else "tif"


def write_stack(path: Path, result: Segmentation, kind: Literal["mask", "pieces"], stamp: str) -> None:
    with atomic_write(path) as partial, partial.open("w+b") as file:
        encode_stack(file, result, kind, stamp)


def encode_stack(file: BinaryIO, result: Segmentation, kind: Literal["mask", "pieces"], stamp: str) -> None:
    grid, texts = result.grid, {STAMP_KEY: stamp, JUDGEMENT_KEY: json.dumps(result.judgement)}
    axes = grid.axes if grid.is_nifti or _is_ome(grid) else "".join(axis for axis in "TZYX" if axis in grid.axes)
    pages: Iterable[np.ndarray] = result.pages(kind, axes)
    if kind == "mask":
        picture = in_own_values((0, 0), pages, result.card.classes)
        dtype: np.dtype
        if picture.is_colour and grid.is_nifti:  # which has no colours, so the classes' positions are written
            dtype, channels = np.dtype(np.uint8), 1
        else:
            dtype, channels, pages = picture.dtype, picture.channels, picture.bands
    else:  # ImageJ has no 32-bit whole numbers
        dtype, channels = np.dtype(np.uint16 if len(result.solids) < 2**16 else np.float32), 1
    contents = (np.ascontiguousarray(page, dtype).tobytes() for page in pages)
    if grid.is_nifti:
        _write_nifti(file, grid, dtype, contents, texts)
    else:
        shape = (*map(grid.size_of, axes), *[channels] * (channels > 1))
        _write_tiff(file, grid, axes + "S" * (channels > 1), shape, dtype, contents, texts)


def _is_ome(stack: Stack) -> bool:
    import tifffile

    with tifffile.TiffFile(stack.path) as source:
        return bool(source.is_ome)


def _lines(texts: dict[str, str]) -> str:
    return "".join(f"\n{key}={text}" for key, text in texts.items()) + "\n"


def _write_nifti(file: BinaryIO, grid: Stack, dtype: np.dtype, pages: Iterator[bytes], texts: dict[str, str]) -> None:
    import nibabel

    source = nifti_header(grid.path)
    header = type(source)()  # a new one, so that nothing about the patient is copied
    header.set_data_shape(grid.shape[::-1])
    header.set_data_dtype(dtype)
    for name in ("pixdim", "xyzt_units", "qform_code", "sform_code"):
        header[name] = source[name]
    for name in (name for name in source.keys() if name.startswith(("quatern_", "qoffset_", "srow_"))):  # noqa: SIM118
        header[name] = source[name]
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", _lines(texts).encode()))
    with gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        header.write_to(packed)
        packed.write(bytes(header.get_data_offset() - packed.tell()))
        for page in pages:
            packed.write(page)


def _write_tiff(
    file: BinaryIO,
    grid: Stack,
    axes: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    pages: Iterator[bytes],
    texts: dict[str, str],
) -> None:
    import tifffile

    options: dict[str, Any]
    with tifffile.TiffFile(grid.path) as source:
        first = source.pages.first
        if source.is_ome:
            stated = dict(re.findall(_OF_OME, html.unescape(source.ome_metadata))[::-1])
            options = {"ome": True, "metadata": {"axes": axes, **stated, "Description": _lines(texts)}}
        else:
            stated = {key: value for key, value in (source.imagej_metadata or {}).items() if _OF_IMAGEJ.fullmatch(key)}
            options = {"imagej": True, "metadata": {"axes": axes, **stated, **texts}}
            options |= {"resolution": first.resolution, "resolutionunit": first.resolutionunit}
    tifffile.imwrite(
        file,
        (zlib.compress(page, 1) for page in pages),
        shape=shape,
        dtype=dtype,
        photometric="rgb" if "S" in axes else "minisblack",
        compression="zlib",
        rowsperstrip=grid.size_of("Y"),
        **options,
    )
