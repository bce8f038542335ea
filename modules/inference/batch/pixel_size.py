"""How large a pixel is, in real units."""

import io
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskline.modules.data.decoding.maps import placement_of
from maskline.modules.data.decoding.rasters import TIFF_MARKS, UnreadableError, decoding, main_series
from maskline.modules.inference.decision import Region

MEASURES = ("length", "mean_thickness", "max_thickness", "perimeter")
PixelSize = tuple[float, str]  # its side, and the unit
_MICROMETRES = ("micron", "microns", "µm", "μm", r"\u00B5m", "um")
_WEB_MERCATOR = 3857  # its metres are true only at the equator


def real_measures(region: Region, size: PixelSize | None) -> dict[str, float | None]:
    powers = {"area": 2} | dict.fromkeys(MEASURES, 1)
    return {
        f"real_{name}": float(f"{value * size[0] ** power:.6g}") if size and (value := getattr(region, name)) else None
        for name, power in powers.items()
    }


def pixel_size_of(image: Path | io.BytesIO, stated: str | None) -> PixelSize | None:
    """`stated` is data.pixel_size. Otherwise a TIFF may have its own, if its pixels are square."""
    if stated:
        return float(stated.rstrip("cmnu")), stated.lstrip("0123456789.e+-")
    with (
        suppress(OSError, UnreadableError),
        decoding(),
        image.open("rb") if isinstance(image, Path) else image as stream,
    ):
        if stream.read(4) in TIFF_MARKS:
            import tifffile

            with tifffile.TiffFile(stream, offset=0) as file:
                across, down, unit = _on_map(image) if file.is_geotiff else _in_tags(file)
            if unit and across > 0 and math.isclose(across, down, rel_tol=0.01):
                return across, "um" if unit in _MICROMETRES else unit
    return None


def _on_map(image: Path | io.BytesIO) -> tuple[float, float, str | None]:
    place = placement_of(str(image)) if isinstance(image, Path) else None  # GDAL is never given an upload
    if not (place and place.crs and place.crs.is_projected) or place.crs.to_epsg() == _WEB_MERCATOR:
        return 0, 0, None
    grid, metres = place.to_map, place.crs.linear_units_factor[1]
    return metres * math.hypot(grid.a, grid.d), metres * math.hypot(grid.b, grid.e), "m"


def _in_tags(file: Any) -> tuple[float, float, str | None]:
    """Dots per inch are left alone, since cameras and editors write 72 or 300 whatever the picture shows."""
    if file.is_ome:
        stated = dict(re.findall(r'PhysicalSize(X|Y|XUnit)="([^"]+)"', file.ome_metadata)[::-1])
        return float(stated.get("X", 0)), float(stated.get("Y", 0)), stated.get("XUnit", "um")
    page = main_series(file).keyframe
    unit = (file.imagej_metadata or {}).get("unit") or ("cm" if page.resolutionunit == 3 else None)
    across, down = page.resolution
    return 1 / across, 1 / down, unit if unit in (*_MICROMETRES, "nm", "mm", "cm", "m") else None
