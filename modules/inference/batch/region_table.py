"""regions.csv: a row for each region found, in pixels and in real units, and a verdict for each image."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

from maskline.modules.cache import address_of
from maskline.modules.data.decoding.maps import placement_of
from maskline.modules.data.decoding.rasters import TIFF_MARKS, UnreadableError, decoding, main_series
from maskline.modules.errors import InputError
from maskline.modules.files import atomic_write, write_atomically
from maskline.modules.tasks.decoding import Region

MEASURES = ("length", "mean_thickness", "max_thickness", "perimeter")
PixelSize = tuple[float, str]  # its side, and the unit
_MICROMETRES = ("micron", "microns", "µm", "μm", r"\u00B5m", "um")
_WEB_MERCATOR = 3857  # its metres are true only at the equator

TABLE_FILE = "regions.csv"
_HEADINGS = ("file", "verdict", "class", "area", "left", "top", "width", "height", "confidence")
_ALL_HEADINGS = (*_HEADINGS, *MEASURES, "unit", *(f"real_{name}" for name in ("area", *MEASURES)))
_MEMORY_FILE = ".regions.jsonl"


def real_measures(region: Region, size: PixelSize | None) -> dict[str, float | None]:
    powers = {"area": 2} | dict.fromkeys(MEASURES, 1)
    return {
        f"real_{name}": float(f"{value * size[0] ** power:.6g}") if size and (value := getattr(region, name)) else None
        for name, power in powers.items()
    }


def pixel_size_of(image: Path | io.BytesIO, stated: str | None) -> PixelSize | None:
    """Gives a pixel's size: the `stated` data.pixel_size, or else a TIFF's own, if its pixels are square."""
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
    """Reads a pixel's size from the tags. Dots per inch don't count, since cameras write 72 or 300 whatever they
    show."""
    if file.is_ome:
        stated = dict(re.findall(r'PhysicalSize(X|Y|XUnit)="([^"]+)"', file.ome_metadata)[::-1])
        return float(stated.get("X", 0)), float(stated.get("Y", 0)), stated.get("XUnit", "um")
    page = main_series(file).keyframe
    unit = (file.imagej_metadata or {}).get("unit") or ("cm" if page.resolutionunit == 3 else None)
    across, down = page.resolution
    return 1 / across, 1 / down, unit if unit in (*_MICROMETRES, "nm", "mm", "cm", "m") else None


def verdict_of(regions: list[Region] | None) -> str:
    return "unreadable" if regions is None else "flagged" if regions else "clean"


class RegionTable:
    """It remembers each image's regions by its stamp, so that an image which is skipped keeps its rows."""

    def __init__(self, out: Path, model_digest: str, pixel_size: str | None = None) -> None:
        self._pixel_size = pixel_size
        self.path, self._memory = out / TABLE_FILE, out / _MEMORY_FILE
        ours = tuple(",".join(headings).encode() + b"\r\n" for headings in (_HEADINGS, _ALL_HEADINGS))
        if self.path.exists() and not self.path.read_bytes().startswith(ours):
            raise InputError(
                f"{self.path} exists, and is not a table that Maskline wrote.\nMove it, or choose another --out."
            )
        self.known: dict[str, list[Region]] = {}
        lines = self._memory.read_text("latin-1").split("\n") if self._memory.exists() else []
        of_model = [line for line in lines if line.startswith(f'["{model_digest}:')]
        if len(of_model) < len([line for line in lines if line]):  # another model's would only pile up
            write_atomically(self._memory, "\n".join(of_model))
        for line in of_model:
            with suppress(ValueError, TypeError):  # a kill may have cut it short, or it has no measurements
                stamp, regions = json.loads(line)
                self.known[stamp] = [Region(*fields) for fields in regions]

    @property
    def files(self) -> tuple[Path, Path]:
        return self.path, self._memory

    def remember(self, stamp: str, regions: list[Region]) -> None:
        with self._memory.open("a") as file:
            file.write(f"\n{json.dumps([stamp, [astuple(region) for region in regions]])}")

    def write(self, images: Iterable[tuple[Path, list[Region] | None]]) -> None:
        with (
            atomic_write(self.path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerow(_ALL_HEADINGS)
            for image, regions in images:
                start = [_as_text(address_of(image)), verdict_of(regions)]
                size = pixel_size_of(image, self._pixel_size) if regions else None
                rows = [
                    [_as_text(region.name), *astuple(region)[1:], *_in_units(region, size)] for region in regions or ()
                ]
                table.writerows([*start, *row] for row in rows or [[""] * (len(_ALL_HEADINGS) - len(start))])


def _in_units(region: Region, size: PixelSize | None) -> list[str]:
    values = real_measures(region, size).values()
    return [_as_text(size[1]) if size else "", *(f"{value:.6g}" if value else "" for value in values)]


def _as_text(name: str) -> str:
    """Keeps a name as text. A spreadsheet would run one such as =1+1 as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name
