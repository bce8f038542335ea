"""YOLO segmentation: a text file for each image, with a class and a polygon, scaled to 0..1, on each line."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import RawMask
from maskline.modules.data.decoding.polygons import Outlines, paint, polygon_runs
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.class_tables import find_class_table
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.sources.tree import Tree, fold, stem
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_text, read_yaml

NAME = "yolo"
RANK = Rank.GENERAL

_NOT_LABELS = {"classes", "labels", "readme", "train", "val", "valid", "test"}


@dataclass(frozen=True, slots=True)
class YoloShapes:
    path: str

    def read(self, height: int, width: int) -> RawMask:
        lines = enumerate(read_text(Path(self.path)).split("\n"), start=1)
        shapes = (_shape(number, line) for number, line in lines if line.strip())
        outlines = Outlines(height, width)
        polygons = [(value, outlines.checked(points * (width, height))) for value, points in shapes]
        regions = ((value, polygon_runs([points], height, width)) for value, points in polygons)
        return RawMask(paint(regions, height, width))


def _shape(number: int, line: str) -> tuple[int, np.ndarray]:
    try:
        index, *numbers = map(float, line.split())
    except ValueError as error:
        raise UnreadableError(f"has something other than numbers on line {number}") from error
    if len(numbers) == 4:
        raise UnreadableError(f"has a box, not a polygon, on line {number}; export it for segmentation")
    if len(numbers) < 6 or len(numbers) % 2 or not index.is_integer() or not 0 <= index < 65534:
        raise UnreadableError(f"needs a class and three or more points on line {number}")
    if not all(-0.1 <= value <= 1.1 for value in numbers):
        raise UnreadableError(f"has coordinates outside 0 to 1 on line {number}")
    # 0 is the background, which YOLO doesn't list.
    return int(index) + 1, np.reshape(numbers, (-1, 2))


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    texts = defaultdict(list)
    for file in tree.named_by(settings.masks or "*", ("txt",)):
        if fold(stem(file)) not in _NOT_LABELS:
            texts[fold(posixpath.dirname(file))].append(file)
    if not texts:
        return None
    found = Discovery([], unmasked_are_empty=True)
    for folder, images in tree.images.items():
        before, hit, after = f"/{fold(folder)}/".rpartition("/images/")
        labels = texts.get(f"{before}/labels/{after}".strip("/")) if hit else None
        beside = texts.get(fold(folder), [])
        if not labels and {*map(stem, beside)} & {*map(stem, images)}:
            labels = beside
        if labels:
            pair_files(tree, images, labels, settings, found, YoloShapes)
        elif hit:  # a whole folder with no labels is more likely unlabelled than free of objects
            found.unlabelled += pair_files(tree, images, [], settings).unmasked
    contents = (read_text(Path(pair.mask.path)).strip() for pair in found.pairs if pair.mask)
    if not re.match(r"\d+(\.0)?([ \t]+[-+.\deE]+){4,}", next(filter(None, contents), "")):
        return None
    found.table = _table(tree)
    return found


def _table(tree: Tree) -> ClassTable | None:
    for file in tree.matching(r"[^/]+\.ya?ml"):
        content = read_yaml(Path(tree.path(file)))
        names = {fold(key): value for key, value in content.items()}.get("names") if isinstance(content, dict) else None
        if isinstance(names, list | dict):
            try:
                indexed = enumerate(names) if isinstance(names, list) else names.items()
                return _shifted(tree.path(file), [(int(index), str(name)) for index, name in indexed])
            except ValueError as error:
                raise InputError(
                    f"In {tree.path(file)}, the keys under `names` are not class numbers.\n"
                    "Write `names: [crack, spot]`, or `names: {0: crack, 1: spot}`."
                ) from error
    if table := find_class_table(tree):
        names = [entry.name for entry in table.entries]
        # A list of one name has had a background put before it.
        return _shifted(
            table.origin,
            list(enumerate(names[1:] if len(names) == 2 and names[0] == "background" else names)),
        )
    return None


def _shifted(origin: str, names: list[tuple[int, str]]) -> ClassTable:
    return ClassTable(
        origin, (TableEntry("background", 0), *(TableEntry(name, index + 1) for index, name in sorted(names)))
    )
