"""Where an image lies on a map."""

import os
import re
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from maskline.modules.data.decoding.rasters import UnreadableError

if TYPE_CHECKING:
    from rasterio import Affine
    from rasterio.crs import CRS

WGS84 = "OGC:CRS84"  # longitude, then latitude
# Named, since GDAL would otherwise also open files that point to other files or to servers.
_DRIVERS = {b"II": "GTiff", b"MM": "GTiff", b"\0\0": "JP2OpenJPEG", b"\x89P": "PNG", b"\xff\xd8": "JPEG"}

warnings.filterwarnings("ignore", "Dataset has no geotransform|The given matrix is equal")  # true of any pixel grid


@dataclass(frozen=True)
class Placement:
    to_map: "Affine"  # from x and y in pixels
    crs: "CRS | None"
    height: int
    width: int

    def in_pixels(self, points: np.ndarray, crs: "CRS | None") -> np.ndarray:  # [points, 2]
        """Brings points to the image's pixels. With no `crs`, they are in the image's own reference system."""
        from rasterio.warp import transform

        if crs and self.crs and crs != self.crs:
            points = np.transpose(transform(crs, self.crs, *points.T))
        return mapped(~self.to_map, points)

    def bounds(self, crs: "CRS | None") -> tuple[float, ...]:  # left, bottom, right, top
        from rasterio.warp import transform_bounds

        corners = mapped(self.to_map, np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * (self.width, self.height))
        bounds = (*corners.min(axis=0), *corners.max(axis=0))
        return transform_bounds(self.crs, crs, *bounds) if crs and self.crs else bounds


def mapped(affine: "Affine", points: np.ndarray) -> np.ndarray:  # [points, 2]
    return points @ np.array([[affine.a, affine.d], [affine.b, affine.e]]) + (affine.c, affine.f)


def placement_of(path: str) -> Placement | None:
    """Reads an image's place on the map from the file's tags, or from a world file beside it. What is wrong with a file
    is found when it is read."""
    import rasterio

    try:
        with open(path, "rb") as file:
            driver = _DRIVERS[file.read(2)]
        with rasterio.open(os.path.abspath(path), driver=driver) as image:
            return None if image.transform.is_identity else Placement(image.transform, image.crs, *image.shape)
    except (OSError, KeyError):
        return None


def crs_named(name: str) -> "CRS":
    """Takes a code or WKT, but never a path or a URL to fetch."""
    from rasterio.crs import CRS

    try:
        if re.search(r"CRS:?84$", name, re.IGNORECASE):
            return CRS.from_authority(*WGS84.split(":"))
        if code := re.search(r"\b(EPSG|ESRI)[:/]+(?:[\d.]+[:/])?(\d+)/?$", name, re.IGNORECASE):
            return CRS.from_authority(code[1].upper(), code[2])
        return CRS.from_wkt(name)
    except ValueError as error:
        raise UnreadableError(f"names the reference system {name[:80]}, which is not known") from error
