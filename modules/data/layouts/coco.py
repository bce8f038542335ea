"""COCO: JSON files of images, categories, and annotations as polygons or run-length masks."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.polygons import Outlines, Runs, encoded_runs, polygon_runs
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.listed import Listing, Shapes, in_format
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.tree import Tree, stem
from maskline.modules.text_files import read_json

NAME = "coco"
RANK = Rank.GENERAL

FORMAT_FIX = "It needs `images`, `categories`, and `annotations` that refer to both by id. Export it again."


class CocoShapes(Shapes):
    __slots__ = ()
    in_order = False

    def measure(self, shape: Any, outlines: Outlines) -> Callable[[], Runs]:
        if isinstance(shape, dict):
            return partial(encoded_runs, shape, outlines.height, outlines.width)
        if not shape or not isinstance(shape, list):
            raise UnreadableError("has an object with a box but no outline; export it for segmentation")
        polygons = [outlines.checked(polygon) for polygon in (shape if isinstance(shape[0], list) else [shape])]
        return partial(polygon_runs, polygons, outlines.height, outlines.width)


def annotation_files(tree: Tree, settings: LayoutSettings) -> list[str]:
    files = tree.named_by(settings.masks or "*", ("json",))
    # The challenge ships captions and key points beside its instances.
    files = [file for file in files if stem(file).startswith("instances")] or files
    return tree.mentioning(files, '"segmentation"', '"categories"')


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    if not (files := annotation_files(tree, settings)):
        return None
    contents = {file: read_json(Path(tree.path(file))) for file in files}
    listing = Listing(tree, settings, CocoShapes)
    with in_format(" or ".join(map(tree.path, files)), "COCO's format", FORMAT_FIX):
        used = [
            {int(annotation["category_id"]) for annotation in content["annotations"]} for content in contents.values()
        ]
        listing.values.update(category_values(list(contents.values()), used))
        for file, content in contents.items():
            _add_file(tree, file, content, listing)
    entries = (TableEntry(name, value) for name, value in sorted(listing.values.items(), key=lambda item: item[1]))
    listing.found.table, listing.found.listing = ClassTable(tree.path(files[0]), tuple(entries), shapes=True), True
    return listing.finish(tree.path(files[0]))


def category_values(contents: list[Any], used: list[set[int]]) -> dict[str, int]:
    """Gives each category its mask value: its id where that can be. Files of one set may number them differently."""
    ids: dict[str, int] = {}
    for content, used_ids in zip(contents, used, strict=True):
        for category in content["categories"]:
            if int(category["id"]) != 0 or 0 in used_ids:  # Roboflow adds an unused parent category as 0
                ids.setdefault(str(category["name"]), int(category["id"]))
    background = next((name for name in ids if name.strip("_").lower() == "background"), "background")
    ids.pop(background, None)
    if len(set(ids.values())) < len(ids) or not all(0 < value < 65535 for value in ids.values()):
        ids = {name: value for value, name in enumerate(sorted(ids, key=ids.__getitem__), start=1)}
    return {background: 0, **ids}


def _add_file(tree: Tree, file: str, content: Any, listing: Listing) -> None:
    path = tree.path(file)
    names = {int(category["id"]): str(category["name"]) for category in content["categories"]}
    shapes = defaultdict(list)
    for annotation in content["annotations"]:
        if (category := int(annotation["category_id"])) not in names:
            raise ValueError(f"an annotation has the category {category}, which is not listed")
        shapes[str(annotation["image_id"])].append((names[category], annotation.get("segmentation")))
    ids = {str(entry["id"]) for entry in content["images"]}
    if len(ids) < len(content["images"]):
        raise ValueError("two images have one id")
    if strays := shapes.keys() - ids:
        finding = f"{path} has annotations for {len(strays)} image ids that it doesn't list, such as {min(strays)}."
        fix = "Those annotations are left out. If their images belong to the data, export the file again."
        listing.found.problems.append(Problem("mask with no image", path, finding, fix, "warning"))
        listing.found.unused_annotations["the image is missing"] += sum(len(shapes[stray]) for stray in strays)

    for entry in content["images"]:
        drawn = shapes[str(entry["id"])]
        if image := listing.locate(file, entry["file_name"], shapes=len(drawn)):
            listing.add(file, image, drawn, (entry.get("height"), entry.get("width")))
