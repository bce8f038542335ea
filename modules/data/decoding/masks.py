"""Reads one mask into codes. What the codes mean is a fact of the whole set: see data/labels/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.rasters import Raster, UnreadableError, read_raster

_CHROMA_NOISE = 24  # how far lossy compression pulls a grey pixel's channels apart


@dataclass(frozen=True, slots=True)
class RawMask:
    values: np.ndarray  # [height, width] codes, or indices where there is a palette
    palette: np.ndarray | None = None  # [256] codes
    lossy: bool = False
    note: str = ""  # an inference to tell the user of


class Annotation(Protocol):
    """Whatever gives an image its mask: a file of pixels, or shapes to draw."""

    @property
    def path(self) -> str: ...

    def read(self, height: int, width: int) -> RawMask:
        """Takes the upright image's size. Raises UnreadableError."""


@dataclass(frozen=True, slots=True)
class MaskFile:
    path: str

    def read(self, height: int, width: int) -> RawMask:
        return as_mask(read_raster(Path(self.path)))


def as_mask(raster: Raster) -> RawMask:
    pixels, alpha = raster.pixels, raster.alpha
    if raster.palette is not None:
        indices = pixels[..., 0]
        used = raster.palette[np.bincount(indices.ravel(), minlength=256) > 0]
        if (used[:, :3] != used[0, :3]).any() or (used[:, 3] == used[0, 3]).all():
            return RawMask(indices, codes.from_rgb_array(raster.palette[:, :3]).astype(np.int32))
        pixels, alpha = raster.palette[indices], True

    note = ""
    if alpha:
        pixels, note = _without_alpha(pixels)
    if pixels.shape[2] == 1 or (pixels == pixels[..., :1]).all():
        values, rounding = _whole_numbers(pixels[..., 0])
        return RawMask(values, lossy=raster.lossy, note=note or rounding)
    if pixels.shape[2] != 3 or pixels.dtype.name not in ("uint8", "uint16"):
        raise UnreadableError(
            f"has {pixels.shape[2]} different {pixels.dtype} channels, but a mask is grey or RGB, "
            "with one value for each class"
        )
    if pixels.dtype.itemsize == 2:
        pixels = (pixels >> 8 if pixels.max() > 255 else pixels).astype(np.uint8)
    if raster.lossy and np.ptp(pixels, axis=2).max() <= _CHROMA_NOISE:
        return RawMask(np.ascontiguousarray(pixels[..., 1]), lossy=True)
    return RawMask(codes.from_rgb_array(pixels), lossy=raster.lossy, note=note)


def _without_alpha(pixels: np.ndarray) -> tuple[np.ndarray, str]:
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    one_colour = (colour == colour[0, 0]).all()
    if (alpha == alpha[0, 0]).all() and (alpha[0, 0] > 0 or not one_colour):
        return colour, ""
    visible = alpha > alpha.max() / 2
    if one_colour or not (colour * visible).any():
        drawn = (visible * opaque).astype(alpha.dtype)
        return (
            drawn,
            "Some masks are drawn only in their transparency (alpha). Their visible pixels are the foreground.",
        )
    if (visible & ~colour.any(axis=2, keepdims=True)).any() and not visible.all():
        raise UnreadableError(
            "has both black and transparent areas, and either could be the background; save it without transparency"
        )
    return colour * visible, "Transparent mask pixels are read as 0."


def _whole_numbers(values: np.ndarray) -> tuple[np.ndarray, str]:
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values), ""
    if not np.isfinite(values).all() or values.max() >= codes.COLOUR or values.min() <= -codes.COLOUR:
        raise UnreadableError("holds NaN or huge values; save each class as a whole number from 0 to 65535")
    if values.dtype.kind == "f" and (values % 1).any():
        if values.min() < 0 or values.max() > 1:
            raise UnreadableError("holds fractions; save each class as a whole number")
        levels = np.unique(values)
        if len(levels) <= 16 and max(np.mean(values == level) for level in levels[levels % 1 > 0]) > 0.02:
            raise UnreadableError("has areas of fractional values; save each class as a whole number")
        return (values > 0.5).astype(
            np.uint8
        ), "Some masks hold fractions from 0 to 1. Values above 0.5 are the foreground."
    return values.astype(np.int32), ""


def looks_like_mask(path: Path) -> bool:
    """Whether a file is a few flat areas, as masks are and photographs are not."""
    try:
        values = as_mask(read_raster(path)).values
    except UnreadableError:
        return False
    counts = np.sort(np.unique(values, return_counts=True)[1])
    return bool(counts[-40:].sum() > 0.98 * values.size and np.mean(np.diff(values.ravel()) == 0) > 0.75)
