"""Pixels where a file says that nothing was measured, such as past the edge of a satellite's scene."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from maskline.modules.data.decoding.rasters import Raster


def marked(pixels: np.ndarray, nodata: float) -> np.ndarray:
    if np.isnan(nodata):
        return np.isnan(pixels)
    if pixels.dtype.kind == "f" and abs(nodata) > 1e38:  # tags often round the lowest float
        return pixels <= -1e38 if nodata < 0 else pixels >= 1e38
    return pixels == (pixels.dtype.type(nodata) if pixels.dtype.kind == "f" else nodata)


def opaque_in(pixels: np.ndarray) -> int:
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max


def is_cut_out(parts: Iterable[Raster]) -> bool:
    """Says whether alpha marks where the picture is. A band such as infrared that is called alpha has other levels."""
    clear = opaque = total = 0
    for alpha in (part.pixels[..., -1] for part in parts):
        clear, opaque = clear + np.count_nonzero(alpha == 0), opaque + np.count_nonzero(alpha == opaque_in(alpha))
        total += alpha.size
    return bool(clear and opaque and clear + opaque >= 0.95 * total)  # the rest is a soft edge


def with_transparency_missing(raster: Raster) -> Raster:
    pixels, opaque = raster.pixels.copy(), opaque_in(raster.pixels)
    missing, pixels[..., -1] = pixels[..., -1] < opaque / 2, opaque
    return replace(raster, pixels=pixels, missing=missing if raster.missing is None else missing | raster.missing)


def missing_in_image(raster: Raster) -> np.ndarray | None:  # -> [height, width] bool
    if raster.nodata is None:
        return raster.missing
    found = marked(raster.pixels, raster.nodata)
    # A real colour may have one band at 0 or at 255, but none has a band at -9999.
    plausible = raster.nodata == 0 or raster.pixels.dtype.kind == "u"
    missing = found[..., : found.shape[2] - raster.alpha].all(axis=2) if plausible else found.any(axis=2)
    missing = missing if raster.missing is None else missing | raster.missing
    return missing if missing.any() else None


def mean_of_measured(parts: Iterable[Raster]) -> np.ndarray:  # -> [channels]
    """Takes an image whole, or in bands of rows."""
    total, count = np.zeros(1), 0
    for part in parts:
        measured = np.ones(part.pixels.shape[:2], bool) if part.missing is None else ~part.missing
        total = total + part.pixels.sum((0, 1), np.float64, where=measured[..., None])
        count += np.count_nonzero(measured)
    return total / max(1, count)


def filled(raster: Raster, mean: np.ndarray | None = None) -> np.ndarray:
    """Fills the gaps with the image's mean. A network needs a number there, and this one disturbs the neighbours
    least."""
    if raster.missing is None:
        return raster.pixels
    mean, pixels = mean_of_measured([raster]) if mean is None else mean, raster.pixels.copy()
    pixels[raster.missing] = mean if pixels.dtype.kind == "f" else mean.round()
    return pixels
