"""The VGG Image Annotator, versions 1 and 2: one JSON file, saved as a project or as an export."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.polygons import Outlines, Runs, ellipse, polygon_runs, rectangle
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.listed import Listing, Shapes, in_format, labels_of
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.sources.tree import Tree
from maskline.modules.text_files import read_json

NAME = "via"
RANK = Rank.DRAWN

_AREAS = ("polygon", "rect", "circle", "ellipse")


class ViaShapes(Shapes):
    __slots__ = ()
    in_order = False

    def measure(self, shape: Any, outlines: Outlines) -> Callable[[], Runs]:
        if shape["name"] == "polygon":
            points = np.transpose([shape["all_points_x"], shape["all_points_y"]])
        elif shape["name"] == "rect":
            points = rectangle(shape["x"], shape["y"], shape["x"] + shape["width"], shape["y"] + shape["height"])
        else:
            radii = (shape["r"],) * 2 if shape["name"] == "circle" else (shape["rx"], shape["ry"])
            points = ellipse((shape["cx"], shape["cy"]), radii, math.degrees(shape.get("theta") or 0))
        return partial(polygon_runs, [outlines.checked(points)], outlines.height, outlines.width)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    if not (files := tree.mentioning(tree.named_by(settings.masks or "*", ("json",)), '"shape_attributes"')):
        return None
    listing, images, origin = Listing(tree, settings, ViaShapes), [], tree.path(files[0])
    with in_format(" or ".join(map(tree.path, files)), "the format of the VGG Image Annotator"):
        for file in files:
            content = read_json(Path(tree.path(file)))
            for entry in _items(content.get("_via_img_metadata", content) if isinstance(content, dict) else content):
                regions = [
                    (region["shape_attributes"], region["region_attributes"]) for region in _items(entry["regions"])
                ]
                images.append((file, entry["filename"], regions))
        areas = [about for _, _, regions in images for shape, about in regions if shape["name"] in _AREAS]
        labels = iter(labels_of(areas, settings, origin, listing.found))
        for file, name, regions in images:
            shapes = [(next(labels), shape) for shape, _ in regions if shape["name"] in _AREAS]
            if image := listing.locate(file, name, shapes=len(shapes)):
                no_area = [shape["name"] for shape, _ in regions if shape["name"] not in _AREAS]
                listing.add(file, image, shapes, no_area=no_area)
    return listing.finish(origin)


def _items(content: Any) -> list[Any]:
    """Lists the items, which some versions write as a list, and others as a mapping."""
    return list(content.values() if isinstance(content, dict) else content)
