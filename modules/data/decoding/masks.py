"""Reads one mask into codes. What the codes mean is a fact of the whole set, which is settled in labels/."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from maskline.modules.data.decoding import codes, nodata
from maskline.modules.data.decoding.rasters import Raster, UnreadableError, as_stored, read_raster

_MOST_LAYERS = 8  # more flat levels are the steps of an enlarged soft edge
_SAVE_OPAQUE = "save it without transparency, in one colour for each class"

_CHROMA_NOISE = 24  # how far lossy compression pulls a grey pixel's channels apart


def has_planes(raster: Raster) -> bool:
    pixels, planes = raster.pixels, raster.pixels.shape[2]
    if planes == 1 or (planes == 3 and (raster.rgb or pixels.max() > 1)):  # pure red, green and blue are colours
        return False
    on = pixels > 0
    if ((pixels != 0) & (pixels != pixels.max())).any():
        return False
    if raster.alpha:
        # Writers call a fourth plane alpha unasked. But no drawing has colour only where it is transparent.
        count = on.sum(axis=2, dtype=np.uint8)
        unlike_rgb = count.all() or on[..., 3].any() or pixels.dtype.kind != "u"  # RGB may have an unused alpha of 0
        return bool(planes == 4 and on[..., :3].any() and count.max() == 1 and unlike_rgb)
    return not (on == on[..., :1]).all()  # a grey mask, repeated


def merge_planes(pixels: np.ndarray) -> tuple[np.ndarray, int]:
    """Merges planes: plane n is the value n, from 1, and the smaller lies on top. Also counts the pixels that are
    hidden."""
    areas, values = np.count_nonzero(pixels, axis=(0, 1)), np.zeros(pixels.shape[:2], np.uint8)
    for plane in np.argsort(-areas, kind="stable"):
        values[pixels[..., plane] > 0] = plane + 1
    return values, int(areas.sum() - np.count_nonzero(values))


def without_alpha(pixels: np.ndarray) -> tuple[np.ndarray, str]:
    """Gives the mask's own channels, and what the user should be told."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    opaque = nodata.opaque_in(alpha)
    one_colour = (colour == colour[0, 0]).all()
    if (alpha == alpha[0, 0]).all() and (alpha[0, 0] > 0 or not one_colour):
        return colour, ""
    visible = alpha > alpha.max() / 2
    layers = _faint_layers(pixels, ~visible[..., 0] & (alpha[..., 0] > opaque / 10))
    if one_colour and len(layers) and alpha.min() == 0:
        raise UnreadableError(f"has areas that differ only in opacity, which may be different classes; {_SAVE_OPAQUE}")
    for layer in layers if alpha.min() == 0 else ():  # with nothing clear, the faintest is the background
        visible |= (pixels == layer).all(axis=2, keepdims=True)
    if one_colour or not (colour * visible).any():
        note = "Some masks are drawn only in their transparency (alpha). Their visible pixels are the foreground."
        return (visible * opaque).astype(alpha.dtype), note
    if (visible & ~colour.any(axis=2, keepdims=True)).any() and not visible.all():
        raise UnreadableError(
            f"has both black and transparent areas, and either could be the background; {_SAVE_OPAQUE}"
        )
    return colour * visible, "Transparent mask pixels are read as 0."


def _faint_layers(pixels: np.ndarray, faint: np.ndarray) -> np.ndarray:  # -> [layers, channels]
    """Finds faint values that fill areas, as a translucent layer does and a soft edge does not."""
    rows, columns = np.nonzero(faint[:-1, :-1])
    sampled = pixels[rows, columns]
    flat = np.all(
        [(pixels[rows + down, columns + right] == sampled).all(1) for down, right in ((0, 1), (1, 0), (1, 1))], 0
    )
    values, counts = np.unique(sampled[flat], axis=0, return_counts=True)
    return values[(counts >= 8) & (4 * flat.sum() > len(sampled)) & (len(values) <= _MOST_LAYERS)]


@dataclass(frozen=True, slots=True)
class ShapeList:
    """The shapes that a mask is made of. They are drawn one by one only where each is an object."""

    digest: bytes
    # -> [height, width] numbers from 1 with 0 where there is none, and how many shapes are partly covered
    numbered: Callable[[], tuple[np.ndarray, int]]
    may_hold_several: bool = False  # one may be a whole class


@dataclass(frozen=True, slots=True)
class RawMask:
    values: np.ndarray  # [height, width] codes, or indices where there is a palette
    palette: np.ndarray | None = None  # [256] codes
    lossy: bool = False
    note: str = ""  # an inference to tell the user of
    covered: int = 0  # pixels that a class lost to another, which lies on top
    nodata: int | None = None  # the code that the file calls nodata
    planes: int = 0  # if the file has one for each class
    shapes: ShapeList | None = None


class Annotation:
    """Whatever gives an image its mask: a file of pixels, or shapes to draw."""

    __slots__ = ()
    path: str

    def read(self, height: int, width: int) -> RawMask:
        """Takes the upright image's size. Raises UnreadableError."""
        raise NotImplementedError

    def files(self) -> tuple[str, ...]:
        return (self.path,)

    def count(self) -> int:
        """Counts its shapes, or its mask files."""
        return len(self.files())


@dataclass(frozen=True, slots=True)
class MaskFile(Annotation):
    path: str

    def read(self, height: int, width: int) -> RawMask:
        return as_mask(read_raster(Path(self.path)))


def as_mask(raster: Raster) -> RawMask:
    """Reads a raster as a mask. Its stored values decide, and not how a viewer would show them."""
    if raster.white:
        mask = as_mask(as_stored(raster))
        return replace(mask, note="Some masks are tagged to be shown inverted. Their stored values are used.")
    if raster.nodata is None or raster.pixels.shape[2] > 1:
        return _as_codes(raster)
    if not (raster.nodata.is_integer() and abs(raster.nodata) < codes.COLOUR):  # NaN, or the lowest float
        pixels = np.where(nodata.marked(raster.pixels, raster.nodata), np.int8(-1), raster.pixels)
        raster = replace(raster, pixels=pixels, nodata=-1) if pixels.min() < 0 else replace(raster, nodata=None)
    return replace(_as_codes(raster), nodata=None if raster.nodata is None else int(raster.nodata))


def _as_codes(raster: Raster) -> RawMask:
    if has_planes(raster):
        values, covered = merge_planes(raster.pixels)
        note = "The masks' channels are read as one for each class. The first has the value 1, the second 2, and so on."
        return RawMask(values, note=note, covered=covered, planes=raster.pixels.shape[2])
    pixels, alpha = raster.pixels, raster.alpha
    if raster.palette is not None:
        indices = pixels[..., 0]
        used = raster.palette[np.bincount(indices.ravel(), minlength=256) > 0]
        if (used[:, :3] != used[0, :3]).any() or (used[:, 3] == used[0, 3]).all():
            return RawMask(indices, codes.from_rgb_array(raster.palette[:, :3]).astype(np.int32))
        pixels, alpha = raster.palette[indices], True

    note = ""
    if alpha:
        pixels, note = without_alpha(pixels)
    if pixels.shape[2] == 1 or (pixels == pixels[..., :1]).all():
        values, rounding = _whole_numbers(pixels[..., 0])
        return RawMask(values, lossy=raster.lossy, note=note or rounding)
    if pixels.shape[2] != 3 or pixels.dtype.name not in ("uint8", "uint16"):
        raise UnreadableError(
            f"has {pixels.shape[2]} different {pixels.dtype} channels, but a mask has one value or colour "
            "for each class, or one channel for each class that is either on or off"
        )
    if pixels.dtype.itemsize == 2:
        pixels = (pixels >> 8 if pixels.max() > 255 else pixels).astype(np.uint8)
    if raster.lossy and np.ptp(pixels, axis=2).max() <= _CHROMA_NOISE:
        return RawMask(np.ascontiguousarray(pixels[..., 1]), lossy=True)
    return RawMask(codes.from_rgb_array(pixels), lossy=raster.lossy, note=note)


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
    """Says whether a file is a few flat areas, as masks are and photographs are not."""
    try:
        values = as_mask(read_raster(path)).values
    except UnreadableError:
        return False
    counts = np.sort(np.unique(values, return_counts=True)[1])
    return bool(counts[-40:].sum() > 0.98 * values.size and np.mean(np.diff(values.ravel()) == 0) > 0.75)
