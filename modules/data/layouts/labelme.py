"""LabelMe: a JSON file of shapes for each image."""

import base64
import math
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from maskline.modules.cache import cached_bytes
from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import RawMask
from maskline.modules.data.decoding.polygons import Outlines
from maskline.modules.data.decoding.rasters import UnreadableError, decode_raster
from maskline.modules.data.layouts import Rank
from maskline.modules.data.limits import MAX_LABELME_POINTS
from maskline.modules.data.pairing.by_name import make_pair
from maskline.modules.data.pairing.class_tables import find_class_table
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.problems import SKIP_FIX, Problem
from maskline.modules.data.sources.tree import Tree, fold, stem
from maskline.modules.errors import InputError
from maskline.modules.text_files import mentions, read_json

NAME = "labelme"
RANK = Rank.GENERAL

_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as LabelMe's own converter draws them
_IGNORED = -1


@dataclass(frozen=True, slots=True)
class LabelMeShapes:
    path: str
    values: dict[str, int]

    def read(self, height: int, width: int) -> RawMask:
        content = read_json(Path(self.path))
        if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
            raise UnreadableError("is not a LabelMe file")
        stated = (content.get("imageHeight") or height, content.get("imageWidth") or width)
        if stated != (height, width):
            raise UnreadableError(f"was drawn on a {stated[1]}x{stated[0]} image, but its image is {width}x{height}")
        outlines = Outlines(height, width, MAX_LABELME_POINTS)
        try:
            shapes = [(shape, _label(shape), outlines.checked(shape["points"])) for shape in content["shapes"]]
        except (KeyError, TypeError) as error:
            raise UnreadableError("has a shape with no label or no points") from error
        canvas = Image.new("I", (width, height))
        for shape, label, points in shapes:  # later shapes lie on top
            if label not in self.values:
                raise UnreadableError(f"has the label {label!r}, which the list of classes lacks")
            try:
                _draw(canvas, shape, points, self.values[label])
            except (ValueError, KeyError, TypeError, IndexError) as error:
                raise UnreadableError(f"has a {label!r} shape that can't be drawn ({error})") from error
        return RawMask(np.asarray(canvas))


def _label(shape: dict[str, Any]) -> str:
    return str(shape["label"]).strip()


def _draw(canvas: Image.Image, shape: dict[str, Any], array: np.ndarray, value: int) -> None:
    draw, kind = ImageDraw.Draw(canvas), shape.get("shape_type") or "polygon"
    points = [(x, y) for x, y in array.tolist()]
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        draw.polygon(points, fill=value, outline=value)
    elif kind == "rectangle":
        draw.rectangle([*array.min(axis=0), *array.max(axis=0)], fill=value)
    elif kind in ("line", "linestrip"):
        draw.line(points, fill=value, width=_LINE_WIDTH)
    elif kind in ("circle", "point"):
        radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
        draw.ellipse([*(array[0] - radius), *(array[0] + radius)], fill=value, outline=value)
    elif kind == "mask":
        region = decode_raster(base64.b64decode(shape["mask"])).pixels[..., 0] > 0
        canvas.paste(value, (int(points[0][0]), int(points[0][1])), Image.fromarray(region))
    else:
        raise ValueError(f"{kind} is not a known shape type")


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    files = tree.named_by(settings.masks or "*", ("json",))
    ours = {file for file in files if mentions(Path(tree.path(file)), '"shapes"')}
    if not ours:
        return None
    found, labels = Discovery([]), set[str]()
    values: dict[str, int] = {}  # shared by the pairs, and filled once every label is known
    by_stem = {fold(posixpath.splitext(image)[0]): tree.path(image) for image in tree.images_in("")}
    for file in files:
        path, twin = tree.path(file), by_stem.get(fold(posixpath.splitext(file)[0]))
        if file not in ours and not twin:
            continue
        try:
            content = read_json(Path(path))
            labels.update(map(_label, content["shapes"]))
            # A file renamed after labelling still holds the old name, so its twin comes first.
            image = twin or tree.locate(content.get("imagePath") or "", posixpath.dirname(file), "image")
            name = tree.name_of(image) if image else file
            image = image or str(cached_bytes(base64.b64decode(content.get("imageData") or ""), stem(file)) or "")
            if not image:
                raise InputError(f"{path} names the image {content.get('imagePath')}, which can't be found.")
            found.pairs.append(replace(make_pair(tree, name, LabelMeShapes(path, values)), image=image))
        except (InputError, KeyError, TypeError, ValueError) as error:
            finding = str(error).split("\n")[0] if isinstance(error, InputError) else f"{path} is not a LabelMe file."
            found.problems.append(Problem("unreadable file", path, finding, f"Save it again in LabelMe, {SKIP_FIX}"))
            by_stem.pop(fold(posixpath.splitext(file)[0]), None)

    found.table = _table(tree, labels, values)
    used = {pair.image for pair in found.pairs}
    folders = {posixpath.dirname(pair.name) for pair in found.pairs}
    unmasked = [tree.name_of(image) for image in by_stem.values() if image not in used]
    # Not the pictures that LabelMe's converter leaves in folders of their own.
    unmasked = [n for n in unmasked if posixpath.dirname(n) in folders or not re.search(r"_json/|Visualization/", n)]
    found.unmasked = [make_pair(tree, name, None) for name in unmasked]
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[fold(label)].append(label)
    for alike in (alike for alike in spellings.values() if len(alike) > 1):
        finding = f"The labels {' and '.join(alike)} differ only in letter case, and are read as one class."
        found.problems.append(
            Problem("label spelled two ways", str(tree.root), finding, "Spell them alike.", "warning")
        )
    return found


def _table(tree: Tree, labels: set[str], values: dict[str, int]) -> ClassTable:
    table = find_class_table(tree)
    listed = [entry.name for entry in table.entries] if table else sorted(labels, key=lambda name: (fold(name), name))
    background = next((name for name in listed if fold(name).strip("_") == "background"), "background")
    names: dict[str, str] = {}
    for name in (background, *listed):
        names.setdefault(fold(name), name)
    names.pop("__ignore__", None)
    by_folded = {name: value for value, name in enumerate(names)} | {
        "__ignore__": _IGNORED,
        "_background_": 0,
    }
    values.update({label: by_folded[fold(label)] for label in labels if fold(label) in by_folded})
    entries = [TableEntry(name, value) for value, name in enumerate(names.values())]
    return ClassTable(table.origin if table else "the shapes' labels", (*entries, TableEntry("__ignore__", _IGNORED)))
