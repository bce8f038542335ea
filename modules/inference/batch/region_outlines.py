"""An image's regions as GeoJSON: on its map if it has one, and otherwise in its pixels."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from maskline.modules.data.decoding.maps import mapped, placement_of
from maskline.modules.exports.card import Card
from maskline.modules.files import write_atomically
from maskline.modules.inference.batch.stamps import STAMP_KEY


def write_geojson(path: Path, mask: np.ndarray, card: Card, image: Path, stamp: str) -> None:
    """A feature for each region of regions.csv, the largest first."""
    from rasterio import features

    from maskline.modules.inference.regions import LabelledRegions

    placement, regions, parts = placement_of(str(image)), LabelledRegions(mask), defaultdict(list)
    # Pixels that touch only at a corner are one region, but a valid polygon can't hold both.
    for geometry, _ in features.shapes(mask, mask != card.background, connectivity=4):
        rings = [np.array(ring) for ring in geometry["coordinates"]]
        first = (rings[0][:, 1] * (mask.shape[1] + 1) + rings[0][:, 0]).argmin()  # the corner of its first pixel
        run = np.searchsorted(regions.starts, rings[0][first] @ (1, mask.shape[1]), "right") - 1
        placed = [mapped(placement.to_map, ring) if placement else ring.astype(int) for ring in rings]
        parts[regions.region_of_run[run]].append([ring.tolist() for ring in placed])

    lines = []
    for region in sorted(parts, key=lambda region: -regions.areas[region]):
        name, polygons = card.class_names[regions.classes[region]], parts[region]
        kind, coordinates = ("Polygon", polygons[0]) if len(polygons) == 1 else ("MultiPolygon", polygons)
        properties = {"class": name, "area": int(regions.areas[region])}
        if not placement:  # as QuPath reads them
            properties |= {"objectType": "annotation", "classification": {"name": name}}
        geometry = {"type": kind, "coordinates": coordinates}
        lines.append(json.dumps({"type": "Feature", "properties": properties, "geometry": geometry}))

    head: dict[str, object] = {STAMP_KEY: stamp, "type": "FeatureCollection"}
    if placement and placement.crs:
        code = placement.crs.to_epsg(confidence_threshold=100)
        name = f"urn:ogc:def:crs:EPSG::{code}" if code else placement.crs.to_wkt()
        head["crs"] = {"type": "name", "properties": {"name": name}}
    write_atomically(path, json.dumps(head)[:-1] + ', "features": [\n' + ",\n".join(lines) + "\n]}\n")
