"""LabelMe: a JSON file of shapes for each image."""

import base64
import math
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image, ImageDraw

from maskline.modules.cache import cached_bytes
from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import Annotation, RawMask, ShapeList
from maskline.modules.data.decoding.polygons import Outlines, ellipse
from maskline.modules.data.decoding.rasters import UnreadableError, decode_raster
from maskline.modules.data.layouts import Rank
from maskline.modules.data.limits import MAX_LABELME_POINTS
from maskline.modules.data.pairing.by_name import make_pair
from maskline.modules.data.pairing.listed import Locator, require_size, spelled_two_ways
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.pairing.tables import find_class_table
from maskline.modules.data.problems import SKIP_FIX, Problem, Question
from maskline.modules.data.sources.tree import Tree, extension, fold, spelled, split_of, stem
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_json
from maskline.modules.wording import counted

NAME = "labelme"
RANK = Rank.GENERAL

_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as LabelMe's own converter draws them
_IGNORED = -1
_Shape = tuple[dict[str, Any], str, np.ndarray]  # with its label and its points


@dataclass(frozen=True, slots=True)
class LabelMeShapes(Annotation):
    path: str
    values: dict[str, int]
    number: int

    def count(self) -> int:
        return self.number

    def read(self, height: int, width: int) -> RawMask:
        content = read_json(Path(self.path))
        if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
            raise UnreadableError("is not a LabelMe file")
        outlines = Outlines(height, width, MAX_LABELME_POINTS)
        try:
            require_size((content.get("imageHeight"), content.get("imageWidth")), height, width)
            shapes = [(shape, _label(shape), outlines.checked(shape["points"])) for shape in content["shapes"]]
        except (KeyError, TypeError, ValueError) as error:
            raise UnreadableError("has a shape with no label or no points, or a size that is no number") from error
        values = self._drawn(shapes, height, width)
        # Where classes overlap, the order decides.
        several = len({label for _, label, _ in shapes}) > 1
        covered = np.count_nonzero(values != self._drawn(shapes[::-1], height, width)) if several else 0
        digest = xxhash.xxh3_128_digest(
            ascii([(shape.get("group_id"), shape["points"]) for shape, *_ in shapes]).encode()
        )
        listed = ShapeList(digest, partial(_numbered, shapes, height, width))
        return RawMask(values, covered=int(covered), shapes=listed)

    def _drawn(self, shapes: list[_Shape], height: int, width: int) -> np.ndarray:
        canvas = Image.new("I", (width, height))
        for shape, label, points in shapes:  # later shapes lie on top
            if label not in self.values:
                raise UnreadableError(f"has the label {label!r}, which the list of classes lacks")
            try:
                draw_shape(canvas, shape, points, self.values[label])
            except (ValueError, KeyError, TypeError, IndexError) as error:
                raise UnreadableError(f"has a {label!r} shape that can't be drawn ({error})") from error
        return np.asarray(canvas)


def _numbered(shapes: list[_Shape], height: int, width: int) -> tuple[np.ndarray, int]:
    """Numbers the objects. Shapes with one label and one `group_id` are parts of one."""
    keys = [
        at if shape.get("group_id") is None else (label, str(shape["group_id"]))
        for at, (shape, label, _) in enumerate(shapes)
    ]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys), start=1)}

    def drawn(order: slice) -> np.ndarray:
        canvas = Image.new("I", (width, height))
        for (shape, _, points), key in zip(shapes[order], keys[order], strict=True):
            draw_shape(canvas, shape, points, numbers[key])
        return np.asarray(canvas)

    on_top, below = drawn(slice(None)), drawn(slice(None, None, -1))
    return on_top, len(np.unique(below[below != on_top]))


def _label(shape: dict[str, Any]) -> str:
    return str(shape["label"]).strip()


def draw_shape(canvas: Image.Image, shape: dict[str, Any], array: np.ndarray, value: int) -> None:
    draw, kind = ImageDraw.Draw(canvas), shape.get("shape_type") or "polygon"
    points = [(x, y) for x, y in array.tolist()]
    if kind in ("polygon", "rotation", "oriented_rectangle", "quadrilateral"):
        draw.polygon(points, fill=value, outline=value)
    elif kind == "ellipse" and len(points) == 4 and (array[0] != array[1]).all():  # the corners of a turned frame
        across, down = array[1] - array[0], array[3] - array[0]
        radii, degrees = np.hypot(*np.transpose([across, down])) / 2, math.degrees(math.atan2(across[1], across[0]))
        draw.polygon(ellipse(array.mean(axis=0), radii, degrees).ravel().tolist(), fill=value, outline=value)
    elif kind == "ellipse":
        draw.ellipse([*array.min(axis=0), *array.max(axis=0)], fill=value)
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
    ours = set(tree.mentioning(files, '"shapes"'))
    if not ours:
        return None
    found, labels = Discovery([]), set[str]()
    values: dict[str, int] = {}  # shared by the pairs, and filled once every label is known
    by_stem, locator, disputed = defaultdict(list), Locator(tree), list[tuple[str, str, str]]()
    for picture in tree.images_in(""):
        by_stem[spelled(posixpath.splitext(picture)[0])].append(tree.path(picture))
    for file in files:
        path, twins = tree.path(file), by_stem.get(spelled(posixpath.splitext(file)[0]), [])
        if file not in ours and not twins:
            continue
        try:
            content = read_json(Path(path))
            labels.update(map(_label, content["shapes"]))
            written, folder = content.get("imagePath") or "", posixpath.dirname(file)
            twin, stated = _twin(path, twins, written), tree.locate(written, folder, "image") if written else None
            stated = stated if twin else locator.find(written, folder, "image")
            if spelled(stem(written.replace("\\", "/"))) != spelled(stem(file)):  # one was renamed after labelling
                twin = twin or tree.locate(f"{stem(file)}.{extension(written)}", folder, "image", split_of(folder))
                disputed += [(path, twin, stated)] if twin and stated and twin != stated else []
            image = (stated or twin) if settings.match_by == "image_path" else (twin or stated)
            name = tree.name_of(image) if image else file
            image = image or str(cached_bytes(base64.b64decode(content.get("imageData") or ""), stem(file)) or "")
            if not image:
                raise InputError(f"{path} names the image {content.get('imagePath')}, which can't be found.")
            found.pairs.append(
                replace(make_pair(tree, name, LabelMeShapes(path, values, len(content["shapes"]))), image=image)
            )
        except (InputError, KeyError, TypeError, ValueError) as error:
            finding = str(error).split("\n")[0] if isinstance(error, InputError) else f"{path} is not a LabelMe file."
            found.problems.append(Problem("unreadable file", path, finding, f"Save it again in LabelMe, {SKIP_FIX}"))
            found.left_out |= dict.fromkeys(by_stem.pop(spelled(posixpath.splitext(file)[0]), ()), "unreadable file")

    found.table = _table(find_class_table(tree, settings), labels, values)
    locator.report(found)
    if disputed and not settings.match_by:
        finding = "{} is named like {}, but its `imagePath` is {}.".format(*disputed[0])
        answers = {
            "If the files were renamed or copied after labelling": "data.match_by=file_name",
            "If `imagePath` is right": "data.match_by=image_path",
        }
        found.questions.append(
            Question(f"{finding} In all, {counted(len(disputed), 'file')} could be for two images.", answers)
        )
    if empty := sum(not pair.mask.count() for pair in found.pairs if pair.mask):
        found.inferences.append(f"Kept as all background: {counted(empty, 'image')} whose LabelMe file has no shape.")
    used = {pair.image for pair in found.pairs}
    folders = {posixpath.dirname(pair.name) for pair in found.pairs}
    unmasked = [tree.name_of(image) for twins in by_stem.values() if used.isdisjoint(twins) for image in twins[-1:]]
    # Not the pictures that LabelMe's converter leaves in folders of their own.
    unmasked = [n for n in unmasked if posixpath.dirname(n) in folders or not re.search(r"_json/|Visualization/", n)]
    found.unmasked = [make_pair(tree, name, None) for name in unmasked]
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[fold(label)].append(label)
    found.problems += [spelled_two_ways(alike, str(tree.root)) for alike in spellings.values() if len(alike) > 1]
    return found


def _twin(path: str, twins: list[str], written: str) -> str | None:
    """Finds which of the images with a file's name it was drawn on. Another may be a mask that was made from it."""
    if len(twins) > 1 and len(twins := [twin for twin in twins if extension(twin) == extension(written)]) != 1:
        raise InputError(f"{path} has the name of several images, and its `imagePath` doesn't say which it is for.")
    return next(iter(twins), None)


def _table(table: ClassTable | None, labels: set[str], values: dict[str, int]) -> ClassTable:
    listed = [entry.name for entry in table.entries] if table else sorted(labels, key=lambda name: (fold(name), name))
    if table and not table.in_order and labels - set(listed) and labels <= {*table.lines, "__ignore__"}:
        listed = list(table.lines)  # names such as `2 euro`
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
    entries.append(TableEntry("__ignore__", _IGNORED, ignored=True))
    return ClassTable(table.origin if table else "the shapes' labels", tuple(entries), shapes=True)
