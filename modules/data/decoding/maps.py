"""Where an image lies on a map."""

import io
import os
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from maskline.modules.data.decoding.rasters import UnreadableError, decoding, main_series

if TYPE_CHECKING:
    from rasterio import Affine
    from rasterio.crs import CRS

WGS84 = "OGC:CRS84"  # longitude, then latitude
# Named, since GDAL would otherwise also open files that point to other files or to servers.
_DRIVERS = {b"II": "GTiff", b"MM": "GTiff", b"\0\0": "JP2OpenJPEG", b"\x89P": "PNG", b"\xff\xd8": "JPEG"}
# GeoTIFF's scale, tie points, matrix and keys, and the coefficients of a satellite's camera.
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)

warnings.filterwarnings("ignore", "Dataset has no geotransform|The given matrix is equal")  # true of any pixel grid


@dataclass(frozen=True)
class Placement:
    grid: "Affine"  # from x and y in pixels; not used where there are control points
    crs: "CRS | None"
    height: int
    width: int
    control_points: tuple[Any, ...] = ()

    @property
    def corners(self) -> np.ndarray:  # [4, 2] in pixels
        return np.array([(0, 0), (1, 0), (0, 1), (1, 1)], float) * (self.width, self.height)

    def on_map(self, points: np.ndarray) -> np.ndarray:  # [points, 2]
        from rasterio.transform import xy

        if self.control_points:
            return np.transpose(xy(list(self.control_points), points[:, 1], points[:, 0], offset="ul"))
        return _mapped(self.grid, points)

    def in_pixels(self, points: np.ndarray, crs: "CRS | None") -> np.ndarray:  # [points, 2]
        """Brings points to the image's pixels. With no `crs`, they are in the image's own reference system."""
        from rasterio.transform import rowcol
        from rasterio.warp import transform

        if crs and self.crs and crs != self.crs:
            points = np.transpose(transform(crs, self.crs, *points.T))
        if self.control_points:
            return np.transpose(rowcol(list(self.control_points), *points.T, op=np.positive)[::-1])
        return _mapped(~self.grid, points)

    def bounds(self, crs: "CRS | None") -> tuple[float, ...]:  # left, bottom, right, top
        from rasterio.warp import transform_bounds

        corners = self.on_map(self.corners)
        bounds = (*corners.min(axis=0), *corners.max(axis=0))
        return transform_bounds(self.crs, crs, *bounds) if crs and self.crs else bounds

    def sides_in_metres(self) -> tuple[float, float] | None:
        """Gives a pixel's sides, if the map's units are true on the ground here. Mercator's are only at the equator."""
        from rasterio.warp import transform

        if not (self.crs and self.crs.is_projected):
            return None
        points = self.on_map(np.add([(0, 0), (1, 0), (0, 1)], (self.width / 2, self.height / 2)))
        sides = self.crs.linear_units_factor[1] * np.linalg.norm(points[1:] - points[0], axis=1)
        in_space = np.transpose(transform(self.crs, "EPSG:4978", *points.T, np.zeros(3)))  # from the Earth's centre
        is_true = np.allclose(np.linalg.norm(in_space[1:] - in_space[0], axis=1), sides, rtol=0.005, atol=0)
        return (float(sides[0]), float(sides[1])) if is_true else None


def _mapped(affine: "Affine", points: np.ndarray) -> np.ndarray:  # [points, 2]
    return points @ np.array([[affine.a, affine.d], [affine.b, affine.e]]) + (affine.c, affine.f)


def placement_of(path: str) -> Placement | None:
    """Reads an image's place on the map from the file's tags, or from a world file beside it. What is wrong with a file
    is found when it is read."""
    with suppress(OSError, KeyError, UnreadableError):
        with open(path, "rb") as file:
            driver = _DRIVERS[file.read(2)]
        if not _may_be_placed(path, driver):
            return None
        import rasterio

        with rasterio.open(os.path.abspath(path), driver=driver) as image:
            if not image.transform.is_identity:
                return Placement(image.transform, image.crs, *image.shape)
            if len(points := image.gcps[0]) >= 3:
                return Placement(image.transform, image.gcps[1], image.height, image.width, tuple(points))
    return None


def _may_be_placed(path: str, driver: str) -> bool:
    """Spares most files GDAL, which takes longer to open one than we take to decode it."""
    start, _, ending = path.rpartition(".")
    beside = ("wld", f"{ending}w", f"{ending[:1]}{ending[-1:]}w", f"{ending}.aux.xml")
    if driver == "JP2OpenJPEG" or any(
        os.path.exists(f"{start}.{name}") for end in beside for name in (end, end.upper())
    ):
        return True
    if driver != "GTiff":
        return False
    import tifffile

    with decoding(), tifffile.TiffFile(path) as file:
        return any(code in file.pages.first.tags for code in _GEO_TAGS)


def require_same_place(mask: str, image: str) -> None:
    """Refuses a mask that says that it lies elsewhere than its image."""
    if not (own := placement_of(mask)) or not (other := placement_of(image)):
        return
    corners = other.in_pixels(own.on_map(own.corners), own.crs)
    if (shift := np.abs(corners - own.corners).max()) > 0.75:  # tools differ by half a pixel on where a grid starts
        raise UnreadableError(
            f"lies up to {shift:,.0f} pixels away from {image} on the map; "
            "bring it to the image's grid, such as with `rio warp --like`"
        )


def geo_tags_in(file: Any) -> tuple[tuple, ...]:
    """Gives the tags that place a TIFF, as tifffile writes them."""
    tags = main_series(file).keyframe.tags
    return tuple(_as_written(tags[code]) for code in _GEO_TAGS if code in tags)


def geo_tags_for(path: str) -> tuple[tuple, ...]:
    """Makes such tags for an image that states its place in another way."""
    if not (place := placement_of(path)):
        return ()
    import rasterio
    import tifffile

    where = {"gcps": list(place.control_points)} if place.control_points else {"transform": place.grid}
    rasterio.open(stream := io.BytesIO(), "w", "GTiff", 1, 1, 1, place.crs, dtype="uint8", **where).close()
    with tifffile.TiffFile(stream, offset=0) as file:
        return geo_tags_in(file)


def _as_written(tag: Any) -> tuple:
    """Copies a tag: text as bytes, since the keys point into it, and numbers as values, since the byte order may
    change."""
    if isinstance(tag.value, str | bytes):
        return tag.astuple()
    return tag.code, tag.dtype, tag.count, np.ravel(tag.value).tolist(), True


def crs_named(name: str) -> "CRS":
    """Takes a code or WKT, but never a path or a URL to fetch."""
    from rasterio.crs import CRS

    try:
        if re.search(r"CRS:?84$", name, re.IGNORECASE):
            return CRS.from_authority(*WGS84.split(":"))
        # A compound name has the horizontal system first, and then the heights'.
        if "[" not in name and (code := re.search(r"\b(EPSG|ESRI)[:/]+(?:[\d.]+[:/])?(\d+)", name, re.IGNORECASE)):
            return CRS.from_authority(code[1].upper(), code[2])
        return CRS.from_wkt(name)
    except ValueError as error:
        raise UnreadableError(f"names the reference system {name[:80]}, which is not known") from error
