"""GeoJSON: in pixels, as QuPath writes it, or on a map. There is a file for each image, or one for a whole map."""

import json
import posixpath
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.maps import WGS84, Placement, crs_named, placement_of
from maskline.modules.data.decoding.masks import RawMask
from maskline.modules.data.decoding.polygons import Outlines, Runs, runs_of
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.listed import Listing, Shape, Shapes, in_format, labels_of
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.problems import SKIP_FIX, Problem
from maskline.modules.data.sources.tree import Tree, lies_in, role_of, split_of
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_json

NAME = "geojson"
RANK = Rank.DRAWN

_REGION = "Region*"
Polygons = list[list[np.ndarray]]  # each has an outline and then its holes, as [points, 2]


class MapShapes(Shapes):
    __slots__ = ()

    def measure(self, shape: Any, outlines: Outlines) -> Callable[[], Runs]:
        polygons = [[np.array(ring, float) for ring in rings] for rings in shape]
        for ring in (ring for rings in polygons for ring in rings):  # on a map, a shape may reach far past the image
            outlines.checked(ring.clip(-1, (outlines.width + 1, outlines.height + 1)))
        return partial(_runs, polygons, outlines.height, outlines.width)


class SlideShapes(MapShapes):
    __slots__ = ()
    in_order = False  # as a cell lies in its tissue

    def read(self, height: int, width: int) -> RawMask:
        """Where regions mark the labelled area, the rest has their value, which is ignored."""
        shapes = json.loads(self.shapes) if _REGION in self.values else []
        if not (regions := [shape for shape in shapes if shape[0] == _REGION]):
            return Shapes.read(self, height, width)
        others = [shape for shape in shapes if shape[0] != _REGION]
        mask, area = (Shapes.read(replace(self, shapes=json.dumps(some)), height, width) for some in (others, regions))
        return replace(mask, values=np.where(mask.values | area.values, mask.values, self.values[_REGION]))


def _runs(polygons: Polygons, height: int, width: int) -> Runs:
    from rasterio import Affine, features

    points = np.concatenate([rings[0] for rings in polygons]).clip(0, (width, height))
    (left, top), (right, bottom) = np.floor(points.min(axis=0)).astype(int), np.ceil(points.max(axis=0)).astype(int)
    closed = [[[*ring.tolist(), ring[0].tolist()] for ring in rings] for rings in polygons]
    size, place = (max(1, bottom - top), max(1, right - left)), Affine.translation(left, top)
    patch = features.rasterize([{"type": "MultiPolygon", "coordinates": closed}], size, transform=place, dtype="uint8")
    return runs_of(patch, height, width, top, left)


@dataclass
class Layer:
    """One file's features."""

    crs: str | None
    shapes: list[Polygons] = field(default_factory=list)
    properties: list[dict[str, Any]] = field(default_factory=list)
    no_area: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)

    @cached_property
    def boxes(self) -> np.ndarray:  # [shapes, 4]: the least x and y, and the greatest
        outlines = (np.concatenate([rings[0] for rings in polygons]) for polygons in self.shapes)
        return np.array([(*points.min(axis=0), *points.max(axis=0)) for points in outlines]).reshape(-1, 4)

    @cached_property
    def is_qupath(self) -> bool:
        return not self.crs and any(
            "objectType" in properties or "isLocked" in properties for properties in self.properties
        )

    @cached_property
    def system(self) -> Any:
        """GeoJSON is in longitude and latitude unless it says otherwise. Numbers too large for that are the image's."""
        return crs_named(self.crs or WGS84) if self.crs or (np.abs(self.boxes) <= (360, 90, 360, 90)).all() else None

    def on_map(self, placement: Placement) -> dict[int, Shape]:
        """Gives the shapes that reach the image, in its pixels, by their positions in the file."""
        bounds = np.array(placement.bounds(self.system))
        near = np.flatnonzero(((self.boxes[:, :2] <= bounds[2:]) & (self.boxes[:, 2:] >= bounds[:2])).all(axis=1))
        rings = [ring for at in near for rings in self.shapes[at] for ring in rings]
        if not rings:
            return {}
        points = placement.in_pixels(np.concatenate(rings), self.system)
        moved = (
            _near(points_of_ring, placement).tolist()
            for points_of_ring in np.split(points, np.cumsum([len(ring) for ring in rings]))
        )
        return {at: (self.labels[at], [[next(moved) for _ in rings] for rings in self.shapes[at]]) for at in near}

    def in_pixels(self) -> list[Shape]:
        lists = ([[ring.tolist() for ring in rings] for rings in polygons] for polygons in self.shapes)
        return list(zip(self.labels, lists, strict=True))


def _near(ring: np.ndarray, placement: Placement) -> np.ndarray:
    """Drops the points whose neighbours lie past the same edge: a lake may have a million points, and many images."""
    for axis, edge, side in ((0, 0, -1), (1, 0, -1), (0, placement.width, 1), (1, placement.height, 1)):
        past = side * (ring[:, axis] - edge) > 0
        kept = ~(past & np.roll(past, 1) & np.roll(past, -1))
        ring = ring[kept] if kept.sum() >= 3 else ring[:3] if past.all() else ring
    return ring


def _read(path: str) -> Layer:
    content = read_json(Path(path))
    with in_format(path, "the GeoJSON format"):
        crs = ((content.get("crs") or {}).get("properties") or {}) if isinstance(content, dict) else {}
        layer = Layer(crs.get("name") or (f"EPSG:{crs['code']}" if "code" in crs else None))
        features = list(content if isinstance(content, list) else content.get("features", [content]))
        for feature in features:
            features += (feature.get("properties") or {}).pop("childObjects", None) or []  # QuPath's hierarchy
            geometry = feature.get("geometry", feature)
            if polygons := list(_polygons(geometry)) if geometry else []:
                layer.shapes.append(polygons)
                layer.properties.append(feature.get("properties") or {})
            elif geometry and not geometry["type"].endswith("Polygon"):
                layer.no_area.append(geometry["type"])
        return layer


def _polygons(geometry: dict[str, Any]) -> Iterator[list[np.ndarray]]:
    for part in geometry.get("geometries", ()):
        yield from _polygons(part)
    if geometry["type"].endswith("Polygon"):
        for rings in geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]:
            arrays = [np.array([point[:2] for point in ring], float) for ring in rings]
            if not all(np.isfinite(ring).all() for ring in arrays):
                raise ValueError("a coordinate is not a number")
            if arrays and len(arrays[0]) >= 3:
                yield [ring for ring in arrays if len(ring) >= 3]


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    files = tree.named_by(settings.masks or "*", ("geojson",))
    files += tree.mentioning(tree.named_by(settings.masks or "*", ("json",)), '"Feature', '"coordinates"')
    folders = (f for f in tree.images if (lies_in(f, settings.images) if settings.images else role_of(f) != "mask"))
    images = [image for folder in folders for image in tree.images[folder]]
    if not files or not images:
        return None
    layers, by_name = {file: _read(tree.path(file)) for file in files}, _by_name(tree, images, files, settings)
    kind = SlideShapes if any(layer.is_qupath for layer in layers.values()) else MapShapes
    listing, origin = Listing(tree, settings, kind), tree.path(files[0])
    labels = iter(
        labels_of(
            [properties for layer in layers.values() for properties in layer.properties],
            settings,
            origin,
            listing.found,
        )
    )
    for layer in layers.values():
        layer.labels = [next(labels) for _ in layer.shapes]

    if by_name.pairs:
        found = listing.found
        found.unlabelled, found.problems, found.left_out = by_name.unmasked, by_name.problems, by_name.left_out
        for pair in by_name.pairs:
            assert pair.mask
            _add_named(pair, tree.name_of(pair.mask.path), layers, listing)
    else:
        _add_by_place(tree, images, layers, listing)
    found = listing.finish("the shapes' properties")
    if found.table and kind is SlideShapes:  # QuPath ignores each class whose name ends in *
        entries = (replace(entry, ignored=entry.name.endswith("*")) for entry in found.table.entries)
        found.table = replace(found.table, entries=tuple(entries))
    return found


def _by_name(tree: Tree, images: list[str], files: list[str], settings: LayoutSettings) -> Discovery:
    """Splits may use the same names."""
    groups: dict[str | None, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    apart = all(split_of(posixpath.dirname(file)) for file in files)
    for side, names in enumerate((images, files)):
        for name in names:
            groups[split_of(posixpath.dirname(name)) if apart else None][side].append(name)
    found = Discovery([])
    for own_images, own_files in groups.values():
        pair_files(tree, own_images, own_files, settings, found)
    return found


def _add_named(pair: Pair, file: str, layers: dict[str, Layer], listing: Listing) -> None:
    assert pair.mask
    layer, path = layers[file], pair.mask.path
    placement = placement_of(pair.image) if layer.shapes and not layer.is_qupath else None
    try:
        shapes = list(layer.on_map(placement).values()) if placement else layer.in_pixels()
        if placement and not shapes:
            raise UnreadableError(f"has no shape that lies on {pair.image}; state the right reference system in it")
        if layer.shapes and not placement and (layer.crs or np.ptp(layer.boxes.reshape(-1, 2), axis=0).max() < 1):
            raise UnreadableError(f"is in a map's coordinates, but {pair.image} has none; save the image as a GeoTIFF")
    except UnreadableError as error:
        listing.found.problems.append(Problem("unreadable file", path, f"{path} {error}.", f"Correct it, {SKIP_FIX}"))
        listing.found.leave_out([pair], "its shapes can't be placed")
        return
    listing.found.unused_annotations["it lies on no image"] += len(layer.shapes) - len(shapes)
    listing.add(file, pair.image, shapes, split=pair.split, no_area=layer.no_area)


def _add_by_place(tree: Tree, images: list[str], layers: dict[str, Layer], listing: Listing) -> None:
    """Gives each image the shapes that lie on it. One with none may be empty or unlabelled, so data.missing_masks
    decides."""
    placements = {image: placement_of(tree.path(image)) for image in images}
    if len(layers) > 1 or not any(placements.values()):
        _refuse_unmatched(tree, list(layers), any(placements.values()))
    ((file, layer),) = layers.items()
    reached: set[int] = set()
    for image, placement in placements.items():
        try:
            shapes = layer.on_map(placement) if placement else {}
        except UnreadableError as error:
            raise InputError(f"{tree.path(file)} {error}.\nSave it again in WGS 84.") from error
        listing.add(file, tree.path(image), list(shapes.values()) or None)
        reached.update(shapes)
    if not reached:
        raise InputError(f"No shape in {tree.path(file)} lies on any image.\nState the right reference system in it.")
    listing.found.unused_annotations["it lies on no image"] += len(layer.shapes) - len(reached)
    listing.note_no_area(file, layer.no_area)
    listing.found.inferences.append(f"The shapes in {tree.path(file)} go to the images by their place on the map.")


def _refuse_unmatched(tree: Tree, files: list[str], on_map: bool) -> None:
    fix = "Give each file its image's name, or say how the names match with data.image_pattern and data.mask_pattern."
    if on_map:
        fix += f"\nOr use one file for the whole map, such as with --set {shlex.quote(f'data.masks={files[0]}')}"
    raise InputError(f"No image is named like a GeoJSON file, such as {tree.path(files[0])}.\n{fix}")
