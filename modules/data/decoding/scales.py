"""How large an image's pixels are, by its own tags or by data.pixel_size."""

import html
import io
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from maskline.modules.data.decoding.maps import placement_of
from maskline.modules.data.decoding.rasters import TIFF_MARKS, UnreadableError, decoding, main_series

PixelSize = tuple[float, str]  # its side, and the unit
_MICROMETRES = ("micron", "microns", "µm", "μm", r"\u00B5m", "um")
MILLIMETRES = {"nm": 1e-6, "um": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1e3}
_PRINT_DOTS = (72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600)  # per inch


class Scale(NamedTuple):
    """A pixel's sides."""

    across: float
    down: float
    unit: str


def scale_of(image: Path | io.BytesIO, stated: str | None, usual: str | None = None) -> Scale | None:
    """Gives the `stated` data.pixel_size, or else the file's own scale, or else the model's `usual` one."""
    if stated:
        return Scale(side := float(stated.rstrip("cmnu")), side, stated.lstrip("0123456789.e+-"))
    with suppress(OSError, UnreadableError), decoding():
        if isinstance(image, Path) and (place := placement_of(str(image))):  # GDAL is never given an upload
            metres = place.sides_in_metres()
            return Scale(*metres, "m") if metres else None
        with image.open("rb") if isinstance(image, Path) else image as stream:
            if stream.read(4) in TIFF_MARKS:
                import tifffile

                with tifffile.TiffFile(stream, offset=0) as file:
                    sides, unit = ({}, None) if file.is_geotiff else sides_in_tags(file)
                if unit:
                    return Scale(sides["X"], sides["Y"], unit)
    return scale_of(image, usual) if usual else None


def pixel_size_of(image: Path | io.BytesIO, stated: str | None, usual: str | None = None) -> PixelSize | None:
    """Gives a pixel's side, if the scale is known and the pixels are square."""
    scale = scale_of(image, stated, usual)
    return (scale.across, scale.unit) if scale and math.isclose(scale.across, scale.down, rel_tol=0.01) else None


def sides_in_tags(file: Any) -> tuple[dict[str, float], str | None]:
    """Reads a voxel's sides from a TIFF's tags, by axis, and their unit."""
    page, of_imagej = main_series(file).keyframe, file.imagej_metadata or {}
    if file.is_ome:
        stated = dict(re.findall(r'PhysicalSize([XYZ](?:Unit)?)="([^"]+)"', html.unescape(file.ome_metadata))[::-1])
        sides = {axis: (float(stated.get(axis, 0)), stated.get(f"{axis}Unit", "um")) for axis in "XYZ"}
    else:
        across, down = (1 / dots if dots else 0 for dots in page.resolution)
        # Cameras and editors write 72 or 300 dots per inch whatever they show, and some convert that to centimetres.
        is_print = across and any(math.isclose(2.54 / across, dots, rel_tol=0.002) for dots in _PRINT_DOTS)
        unit = of_imagej.get("unit") or ("cm" if page.resolutionunit == 3 and not is_print else None)
        sides = {"X": (across, unit), "Y": (down, of_imagej.get("yunit", unit))}
        if "unit" in of_imagej:  # ImageJ leaves out a spacing of 1
            sides["Z"] = abs(float(of_imagej.get("spacing", 1))), of_imagej.get("zunit", unit)
    units = {axis: "um" if unit in _MICROMETRES else unit for axis, (_, unit) in sides.items()}
    known = {axis: side for axis, (side, _) in sides.items() if 0 < side < math.inf and units[axis] in MILLIMETRES}
    if not {"X", "Y"} <= known.keys():
        return {}, None
    return {axis: side * (MILLIMETRES[units[axis]] / MILLIMETRES[units["X"]]) for axis, side in known.items()}, units[
        "X"
    ]
