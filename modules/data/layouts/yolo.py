"""YOLO segmentation: a text file for each image, with a class and a polygon, scaled to 0..1, on each line."""

import itertools
import posixpath
import re
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import Annotation, RawMask
from maskline.modules.data.decoding.polygons import Outlines, outlined_runs, painted, smaller_on_top
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.pairing.tables import find_class_table
from maskline.modules.data.pairing.ultralytics import DataYaml, apply_splits, find_yaml
from maskline.modules.data.problems import Problem, offer
from maskline.modules.data.sources.tree import Tree, fold, stem
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_text

NAME = "yolo"
RANK = Rank.GENERAL

_NOT_LABELS = {"classes", "labels", "readme", "train", "val", "valid", "test"}  # unless an image has the name


@dataclass(frozen=True, slots=True)
class YoloShapes(Annotation):
    path: str
    confidences: bool = False  # a line may end in one

    def read(self, height: int, width: int) -> RawMask:
        shapes = (_shape(number, line, self.confidences) for number, line in self.lines())
        outlines, size = Outlines(height, width), np.array([width, height], np.float32)  # Ultralytics' precision
        polygons = [(value, outlines.checked(points * size)) for value, points in shapes]
        regions = ((value, outlined_runs(points, height, width)) for value, points in polygons)
        return painted(smaller_on_top(regions), height, width)

    def lines(self) -> list[tuple[int, str]]:
        lines = enumerate(read_text(Path(self.path)).split("\n"), start=1)
        return [(number, line.strip()) for number, line in lines if line.strip()]

    def count(self) -> int:
        try:
            return len(self.lines())
        except InputError:
            return 0


def _shape(number: int, line: str, confidences: bool) -> tuple[int, np.ndarray]:
    try:
        index, *numbers = map(float, line.split())
    except ValueError as error:
        raise UnreadableError(f"has something other than numbers on line {number}") from error
    numbers = numbers[:-1] if confidences and len(numbers) % 2 else numbers
    if len(numbers) == 4:
        raise UnreadableError(f"has a box, not a polygon, on line {number}; export it for segmentation")
    if len(numbers) < 6 or len(numbers) % 2 or not index.is_integer() or not 0 <= index < 65534:
        raise UnreadableError(f"needs a class and three or more points on line {number}")
    if not all(-0.1 <= value <= 1.1 for value in numbers):
        raise UnreadableError(f"has coordinates outside 0 to 1 on line {number}")
    # 0 is the background, which YOLO doesn't list.
    return int(index) + 1, np.array(numbers, np.float32).reshape(-1, 2)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    texts = defaultdict(list)
    for file in tree.named_by(settings.masks or "*", ("txt",)):
        texts[fold(posixpath.dirname(file))].append(file)
    found = Discovery([])
    for folder, images in tree.images.items() if texts else ():
        before, hit, after = f"/{fold(folder)}/".rpartition("/images/")
        others = _NOT_LABELS - {fold(stem(image)) for image in images}
        labels, beside = (
            [file for file in texts.get(place, ()) if fold(stem(file)) not in others]
            for place in (f"{before}/labels/{after}".strip("/") if hit else "/", fold(folder))
        )
        if not labels and {*map(stem, beside)} & {*map(stem, images)}:
            labels = beside
        if labels or hit:
            pair_files(tree, images, labels, settings, found, YoloShapes)
    contents = (YoloShapes(pair.mask.path).lines() for pair in found.pairs if pair.mask)
    lines = [line for numbered in itertools.islice(filter(None, contents), 20) for _, line in numbered]
    if not lines or not re.match(r"\d+(\.0)?([ \t]+[-+.\deE]+){4,}", lines[0]):
        return None
    if 2 * sum(len(line.split()) % 2 == 0 for line in lines) > len(lines):
        found.pairs = [replace(pair, mask=YoloShapes(pair.mask.path, True)) for pair in found.pairs if pair.mask]
        found.inferences.append(
            "The lines end in a confidence, which is not used. A model wrote them, so make sure that they were checked."
        )

    if data := find_yaml(tree, settings, found):
        if "kpt_shape" in data.content:
            raise InputError(
                f"{data.path} has `kpt_shape`, so the labels are boxes with key points, and not outlines.\n"
                "Export the data for segmentation."
            )
        apply_splits(tree, data, found)
    found.table = _table(tree, settings, data, found)
    return found


def _table(tree: Tree, settings: LayoutSettings, data: DataYaml | None, found: Discovery) -> ClassTable | None:
    declared, listed = _shifted(data.path, data.names) if data and data.names else None, None
    with suppress(InputError) if declared and not settings.class_table else nullcontext():
        table = find_class_table(tree, settings)
        listed = table and _shifted(table.origin, dict(enumerate([*_first_name(table, found), *_names_in(table)])))
    if declared and listed and declared.entries != listed.entries and not settings.class_table:
        names = [tree.name_of(table.origin) for table in (declared, listed)]
        finding = f"{' and '.join(names)} in {tree.root} list different classes. {names[0]} is used, as in Ultralytics."
        fix = "\n".join(offer(f"For {name}", f"data.class_table={name}") for name in names)
        found.problems.append(Problem("rival files", listed.origin, finding, fix, "warning"))
    return (listed or declared) if settings.class_table else (declared or listed)


def _first_name(table: ClassTable, found: Discovery) -> list[str]:
    """Gives a first line such as `name`, if the labels show that it is a class and no header."""
    if not table.header:
        return []
    lines = (line for pair in found.pairs if pair.mask for _, line in YoloShapes(pair.mask.path).lines())
    count = 1 + max((int(number[0]) for line in lines if (number := re.match(r"\d{1,5}", line))), default=0)
    if count < len(table.entries):
        raise InputError(
            f"The first line of {table.origin}, {table.header}, may be a header or a class.\n"
            "If it is a header, remove it. If it is a class, list the classes under `names` in a data.yaml."
        )
    return [table.header] * (count > len(table.entries))


def _names_in(table: ClassTable) -> list[str]:
    """Reads YOLO's list, which has a name on each line, unless the lines are plainly numbered."""
    names, values = [entry.name for entry in table.entries], [entry.value for entry in table.entries]
    counts_up = values in (list(range(len(names))), list(range(1, len(names) + 1))) and len(set(names)) == len(names)
    if table.lines and (table.in_order or not counts_up):
        return [line for line in table.lines if line != "__ignore__"]
    return names


def _shifted(origin: str, names: dict[int, str]) -> ClassTable:
    entries = (TableEntry(name, index + 1) for index, name in names.items())
    return ClassTable(origin, (TableEntry("background", 0), *entries), shapes=True)
