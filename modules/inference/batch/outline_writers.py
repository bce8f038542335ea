"""Writes the outlines of regions and objects: as GeoJSON for QuPath and GIS programs, and as ROIs for ImageJ."""

import json
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from maskline.modules.data.decoding.maps import placement_of
from maskline.modules.data.decoding.scales import PixelSize
from maskline.modules.files import atomic_write, write_atomically
from maskline.modules.inference.batch.image_writers import STAMP_KEY
from maskline.modules.inference.batch.region_table import real_measures
from maskline.modules.tasks.decoding import Region

if TYPE_CHECKING:
    from maskline.modules.tasks.regions import Patch

_MOVE_TO, _LINE_TO, _CLOSE = 0, 1, 4  # of Java's paths, which a composite ROI holds


def polygons_of(patch: "Patch") -> list[list[np.ndarray]]:
    """Gives each polygon's rings, the outer one first. They run along the pixels' edges, as [points, 2] of x and y."""
    from rasterio import features

    # Pixels that touch only at a corner are one region, but a valid polygon can't hold both.
    shapes = features.shapes(patch.inside.view(np.uint8), patch.inside, connectivity=4)
    return [[np.add(ring, (patch.left, patch.top)).astype(int) for ring in shape["coordinates"]] for shape, _ in shapes]


def write_geojson(
    path: Path,
    found: Iterable[tuple[Region, "Patch"]],
    image: Path,
    stamp: str,
    size: PixelSize | None,
    are_objects: bool,
) -> None:
    """Writes a feature for each row of regions.csv, the largest first."""
    placement, lines = placement_of(str(image)), []
    for region, patch in found:
        polygons = [
            [(placement.on_map(ring.astype(float)) if placement else ring).tolist() for ring in rings]
            for rings in polygons_of(patch)
        ]
        kind, coordinates = ("Polygon", polygons[0]) if len(polygons) == 1 else ("MultiPolygon", polygons)
        properties: dict[str, Any] = {"class": region.name, "area": region.area, "id": region.id}
        if placement:
            properties |= _measurements(region, size)
        else:  # as QuPath reads them
            properties |= {"objectType": "detection" if are_objects else "annotation", "name": str(region.id)}
            properties |= {"classification": {"name": region.name}, "measurements": _measurements(region, size)}
        geometry = {"type": kind, "coordinates": coordinates}
        lines.append(json.dumps({"type": "Feature", "properties": properties, "geometry": geometry}))

    head: dict[str, object] = {STAMP_KEY: stamp, "type": "FeatureCollection"}
    if placement and placement.crs:
        code = placement.crs.to_epsg(confidence_threshold=100)
        name = f"urn:ogc:def:crs:EPSG::{code}" if code else placement.crs.to_wkt()
        head["crs"] = {"type": "name", "properties": {"name": name}}
    write_atomically(path, json.dumps(head)[:-1] + ', "features": [\n' + ",\n".join(lines) + "\n]}\n")


def _measurements(region: Region, size: PixelSize | None) -> dict[str, float]:
    """Gives the numbers of the region's row in regions.csv, by their headings."""
    numbers: dict[str, float] = {}
    for name, value in (asdict(region) | real_measures(region, size)).items():
        if isinstance(value, list):
            numbers |= {name + f"_{at}" * (len(value) > 1): of_channel for at, of_channel in enumerate(value, start=1)}
        elif isinstance(value, int | float):
            numbers[name] = value
    return numbers


def write_rois(path: Path, patches: Iterable["Patch"], class_names: Sequence[str], stamp: str) -> None:
    """Writes a zip for the ROI Manager. Each ROI is named for its id and its class."""
    with atomic_write(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = f"{STAMP_KEY} {stamp}".encode()
        for number, patch in enumerate(patches, start=1):
            # ImageJ lists a ROI by its file's name, where a class's name could be read as a path.
            name = f"{number}-{''.join(letter if letter.isalnum() else '_' for letter in class_names[patch.index])}"
            archive.writestr(f"{name}.roi", _roi(patch, name).tobytes())


def _roi(patch: "Patch", name: str) -> Any:
    from roifile import ROI_TYPE, ImagejRoi

    (rows, columns), rings = patch.box, [ring[:-1] for rings in polygons_of(patch) for ring in rings]
    box = {"top": rows.start, "left": columns.start, "bottom": rows.stop, "right": columns.stop}
    if len(rings) == 1:
        corners = (rings[0] - (patch.left, patch.top)).astype(np.int32)
        return ImagejRoi(
            roitype=ROI_TYPE.TRACED, name=name, n_coordinates=len(corners), integer_coordinates=corners, **box
        )
    path: list[float] = []
    for ring in rings:
        steps = np.column_stack([[_MOVE_TO, *[_LINE_TO] * (len(ring) - 1)], ring])
        path += [*steps.ravel().tolist(), _CLOSE]
    return ImagejRoi(
        roitype=ROI_TYPE.RECT, name=name, shape_roi_size=len(path), multi_coordinates=np.array(path, np.float32), **box
    )
