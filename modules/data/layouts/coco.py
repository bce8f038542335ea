"""COCO: JSON files of images, categories, and annotations as polygons or run-length masks."""

import json
import posixpath
import shlex
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import RawMask
from maskline.modules.data.decoding.polygons import Outlines, encoded_runs, paint, polygon_runs
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import make_pair
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.problems import SKIP_FIX, Problem
from maskline.modules.data.sources.folder_names import split_of
from maskline.modules.data.sources.tree import Tree, extension, stem
from maskline.modules.errors import InputError
from maskline.modules.text_files import mentions, read_json

NAME = "coco"
RANK = Rank.GENERAL


@dataclass(frozen=True, slots=True)
class CocoShapes:
    path: str
    image: str
    size: tuple[Any, Any]  # height and width, as the file states them
    shapes: str  # JSON of [value, segmentation]: as objects, a large set's polygons take ten times the memory

    def read(self, height: int, width: int) -> RawMask:
        try:
            if all(self.size) and tuple(map(float, self.size)) != (height, width):
                raise UnreadableError(
                    f"gives the size {self.size[1]}x{self.size[0]}, but the image is {width}x{height}"
                )
            outlines = Outlines(height, width)
            shapes = [(value, _checked(shape, outlines)) for value, shape in json.loads(self.shapes)]
            regions = (
                (value, encoded_runs(own, height, width) if isinstance(own, dict) else polygon_runs(own, height, width))
                for value, own in shapes
            )
            return RawMask(paint(regions, height, width))
        except (UnreadableError, TypeError, ValueError) as error:
            raise UnreadableError(f"{error} (in the annotations for {self.image})") from error


def _checked(shape: Any, outlines: Outlines) -> dict[str, Any] | list[np.ndarray]:
    """A run-length mask as it is, or an object's polygons."""
    if isinstance(shape, dict):
        return shape
    if not shape or not isinstance(shape, list):
        raise UnreadableError("has an object with a box but no outline; export it for segmentation")
    return [outlines.checked(polygon) for polygon in (shape if isinstance(shape[0], list) else [shape])]


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    named = tree.named_by(settings.masks, ("json",))
    files = named or [file for file in tree.files if extension(file) == "json"]
    # The challenge ships captions and key points beside its instances.
    files = [file for file in files if stem(file).startswith("instances")] or files
    files = [file for file in files if mentions(Path(tree.path(file)), '"segmentation"', '"categories"')]
    if not files or (settings.masks and not named):
        return None
    contents = {file: read_json(Path(tree.path(file))) for file in files}
    found, claimed = Discovery([], listing=True), dict[str, str]()
    try:
        values = _values(list(contents.values()))
        entries = (TableEntry(name, value) for name, value in sorted(values.items(), key=lambda item: item[1]))
        found.table = ClassTable(tree.path(files[0]), tuple(entries))
        for file, content in contents.items():
            _add_file(tree, file, content, values, settings, claimed, found)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{' or '.join(map(tree.path, files))} is not in COCO's format: {cause}.\n"
            "It needs `images`, `categories`, and `annotations` that refer to both by id. Export it again."
        ) from error
    if unlisted := sum(tree.path(file) not in claimed for file in tree.images_in("")):
        found.inferences.append(f"{unlisted} image files are in no annotation file, and are left out.")
    return found


def _values(contents: list[Any]) -> dict[str, int]:
    """A category's id is its mask value where it can be; files of one set may number them differently."""
    ids: dict[str, int] = {}
    for content in contents:
        used = {annotation["category_id"] for annotation in content["annotations"]}
        for category in content["categories"]:
            if category["id"] != 0 or 0 in used:  # Roboflow adds an unused parent category as 0
                ids.setdefault(str(category["name"]), int(category["id"]))
    background = next((name for name in ids if name.strip("_").lower() == "background"), "background")
    ids.pop(background, None)
    if len(set(ids.values())) < len(ids) or not all(0 < value < 65535 for value in ids.values()):
        ids = {name: value for value, name in enumerate(sorted(ids, key=ids.__getitem__), start=1)}
    return {background: 0, **ids}


def _add_file(
    tree: Tree,
    file: str,
    content: Any,
    values: dict[str, int],
    settings: LayoutSettings,
    claimed: dict[str, str],
    found: Discovery,
) -> None:
    path = tree.path(file)
    names = {category["id"]: str(category["name"]) for category in content["categories"]}
    shapes = defaultdict(list)
    for annotation in content["annotations"]:
        shapes[str(annotation["image_id"])].append(
            [values[names[annotation["category_id"]]], annotation.get("segmentation")]
        )
    ids = {str(entry["id"]) for entry in content["images"]}
    if len(ids) < len(content["images"]):
        raise ValueError("two images have one id")
    if strays := shapes.keys() - ids:
        finding = f"{path} has annotations for {len(strays)} image ids that it doesn't list, such as {min(strays)}."
        fix = "Those annotations are left out. If their images belong to the data, export the file again."
        found.problems.append(Problem("mask with no image", path, finding, fix, "warning"))

    for entry in content["images"]:
        written = entry["file_name"]
        image = tree.locate(written, settings.images or posixpath.dirname(file), "image", split_of(file))
        if image is None:
            finding = f"{path} lists {written}, which can't be found."
            found.problems.append(Problem("listed but missing", tree.path(written), finding, f"Add it, {SKIP_FIX}"))
        elif image in claimed:
            choices = "\n".join(f"For {f}, use --set {shlex.quote(f'data.masks={f}')}" for f in (claimed[image], file))
            fix = choices if claimed[image] != file else "List each image once."
            raise InputError(f"{image} is listed twice, in {claimed[image]} and in {file}.\n{fix}")
        else:
            claimed[image] = file
            size = (entry.get("height"), entry.get("width"))
            pair = make_pair(
                tree,
                tree.name_of(image),
                CocoShapes(path, written, size, json.dumps(shapes[str(entry["id"])])),
            )
            found.pairs.append(replace(pair, image=image, split=split_of(file) or pair.split))
