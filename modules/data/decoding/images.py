"""Images as a model takes them: one channel count and one pixel type for a whole data set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskline.modules.data.decoding import nodata
from maskline.modules.data.decoding.rasters import Raster, UnreadableError, as_stored, read_raster

LUMA = (0.299, 0.587, 0.114)
DEPTH_NAMES = {"uint8": "8-bit", "uint16": "16-bit", "int16": "signed 16-bit", "float32": "float"}


def read_image(path: Path, more_channels: Sequence[Path] = ()) -> Raster:
    raster = as_image(read_raster(path))
    if not more_channels:
        return raster
    planes = [raster, *(as_image(read_raster(other)) for other in more_channels)]
    if len({plane.pixels.shape[:2] for plane in planes}) > 1:
        raise UnreadableError("differs in size from the files that hold its other channels")
    gaps = [plane.missing for plane in planes if plane.missing is not None]
    stacked = np.concatenate([plane.pixels for plane in planes], axis=2)
    return as_image(Raster(stacked, missing=np.any(gaps, axis=0) if gaps else None))


def as_image(raster: Raster, is_cut_out: bool | None = None) -> Raster:
    """Resolves a palette, finds the nodata, and narrows the pixel type to one of DEPTH_NAMES.

    For some rows of an image, `is_cut_out` is what nodata.is_cut_out says of the whole.
    """
    if raster.has_lut:
        raster = replace(as_stored(raster), palette=None)
    if raster.alpha and (nodata.is_cut_out([raster]) if is_cut_out is None else is_cut_out):
        raster = nodata.with_transparency_missing(raster)
    pixels, missing = raster.pixels, nodata.missing_in_image(raster)
    if raster.palette is not None:
        pixels = raster.palette[:, :3][pixels[..., 0]]
        pixels = pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels
    if pixels.dtype.name not in DEPTH_NAMES or not pixels.dtype.isnative:
        with np.errstate(over="ignore"):  # the lowest float64 is a usual nodata
            pixels = pixels.astype(pixels.dtype.name if pixels.dtype.name in DEPTH_NAMES else np.float32)
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        count = np.count_nonzero(~np.isfinite(pixels if missing is None else pixels[~missing]))
        if count:
            raise UnreadableError(
                f"has {count:,} NaN or infinite values; replace them with a number, or tag them as nodata in a TIFF"
            )
    return replace(raster, pixels=pixels, palette=None, missing=missing)


def needed_channels(raster: Raster) -> int:
    """Gives the channel count without an alpha channel that says nothing."""
    pixels = raster.pixels
    return pixels.shape[2] - bool(raster.alpha and (pixels[..., -1] == nodata.opaque_in(pixels)).all())


def convertible(have: int, alpha: bool, wanted: int) -> bool:
    return have == wanted or (wanted in (1, 3) and have - alpha in (1, 3))


def conform(raster: Raster, channels: int, dtype: str) -> np.ndarray:
    """Gives the pixels with that many channels. Grey, colour and alpha convert; other differences are refused."""
    pixels = nodata.filled(raster)
    if pixels.dtype.name != dtype:
        raise UnreadableError(f"is {DEPTH_NAMES[pixels.dtype.name]}, but {DEPTH_NAMES[dtype]} is needed")
    have = pixels.shape[2]
    if not convertible(have, raster.alpha, channels):
        raise UnreadableError(f"has {have} channels, but {channels} are needed")
    if have != channels and raster.alpha:
        pixels = pixels[..., :-1]
    if pixels.shape[2] == channels:
        return pixels
    if channels == 3:
        return np.repeat(pixels, 3, axis=2)
    grey = pixels @ np.array(LUMA, np.float32)
    return (grey if dtype == "float32" else grey.round()).astype(dtype)[..., None]
