"""How large an image's pixels are, by its own tags or by data.pixel_size."""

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
_WEB_MERCATOR = 3857  # its metres are true only at the equator


class Scale(NamedTuple):
    """A pixel's sides."""

    across: float
    down: float
    unit: str


def scale_of(image: Path | io.BytesIO, stated: str | None) -> Scale | None:
    """Gives the `stated` data.pixel_size, or else a TIFF's own scale."""
    if stated:
        return Scale(side := float(stated.rstrip("cmnu")), side, stated.lstrip("0123456789.e+-"))
    with (
        suppress(OSError, UnreadableError),
        decoding(),
        image.open("rb") if isinstance(image, Path) else image as stream,
    ):
        if stream.read(4) in TIFF_MARKS:
            import tifffile

            with tifffile.TiffFile(stream, offset=0) as file:
                across, down, unit = _on_map(image) if file.is_geotiff else _in_tags(file)
            if unit and across > 0 and down > 0:
                return Scale(across, down, "um" if unit in _MICROMETRES else unit)
    return None


def pixel_size_of(image: Path | io.BytesIO, stated: str | None) -> PixelSize | None:
    """Gives a pixel's side, if the scale is known and the pixels are square."""
    scale = scale_of(image, stated)
    return (scale.across, scale.unit) if scale and math.isclose(scale.across, scale.down, rel_tol=0.01) else None


def _on_map(image: Path | io.BytesIO) -> tuple[float, float, str | None]:
    place = placement_of(str(image)) if isinstance(image, Path) else None  # GDAL is never given an upload
    if not (place and place.crs and place.crs.is_projected) or place.crs.to_epsg() == _WEB_MERCATOR:
        return 0, 0, None
    grid, metres = place.to_map, place.crs.linear_units_factor[1]
    return metres * math.hypot(grid.a, grid.d), metres * math.hypot(grid.b, grid.e), "m"


def _in_tags(file: Any) -> tuple[float, float, str | None]:
    """Reads a pixel's size from the tags. Dots per inch don't count, since cameras write 72 or 300 whatever they
    show."""
    if file.is_ome:
        stated = dict(re.findall(r'PhysicalSize(X|Y|XUnit)="([^"]+)"', file.ome_metadata)[::-1])
        return float(stated.get("X", 0)), float(stated.get("Y", 0)), stated.get("XUnit", "um")
    page = main_series(file).keyframe
    unit = (file.imagej_metadata or {}).get("unit") or ("cm" if page.resolutionunit == 3 else None)
    across, down = page.resolution
    return 1 / across, 1 / down, unit if unit in (*_MICROMETRES, "nm", "mm", "cm", "m") else None
