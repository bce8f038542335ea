"""A CSV file with a run-length mask in each row, as in competitions: starts, counted from 1, and lengths."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.polygons import Outlines, Runs, paint, runs_of, union
from maskline.modules.data.decoding.rasters import UnreadableError, read_raster
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import make_pair
from maskline.modules.data.pairing.listed import Listing, Shape, Shapes, labels_of
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.pairing.tables import BrokenTableError, Row, heading, read_rows
from maskline.modules.data.problems import Authority, Claim, Question, offer
from maskline.modules.data.sources.tree import Tree, fold, is_image
from maskline.modules.errors import InputError

NAME = "run-lengths"
RANK = Rank.DRAWN

_RUNS = re.compile(r"encodedpixels|encoding|(mask)?rle(mask|s)?|runlengths?|segmentation|annotation|mask|pixels")
_IMAGE = re.compile(r"(image|img|file)(id|name|path)?(classid|label)?|id|name")
_NUMBERS = re.compile(r"\d+(\s+\d+)+")
_NOTHING = ("", "-1", "nan", "na", "none")


class RunLengths(Shapes):
    __slots__ = ()
    in_order, empty_is_stated, may_hold_several = False, True, True

    def measure(self, shape: Any, outlines: Outlines) -> Callable[[], Runs]:
        text, line, order = shape
        return partial(_runs, text, line, order, outlines.height, outlines.width)


def _runs(text: str, line: int, order: str | None, height: int, width: int) -> Runs:
    numbers = np.array(text.split(), np.int64) if _NUMBERS.fullmatch(text) else None
    if numbers is None or len(numbers) % 2:
        raise UnreadableError(f"has runs on line {line} that are not pairs of whole numbers")
    starts = numbers[::2] - 1
    runs = np.stack([starts, starts + numbers[1::2]], axis=1)
    if runs.min() < 0 or runs.max() > height * width:
        raise UnreadableError(f"has runs on line {line} that lie outside the image; the first pixel is number 1")
    runs = union([runs[:0], runs])
    if order == "rows":
        return runs_of(paint([(1, runs)], width, height)[0].T, height, width)
    if order is None and len(runs) > 8 and 4 * _touching(runs, height) < _touching(runs, width):
        fix = offer("if the file counts along rows", "data.run_order=rows")
        raise UnreadableError(f"has runs on line {line} that make stripes when they are read down the columns; {fix}")
    return runs


def _touching(runs: Runs, line: int) -> int:
    """Counts how many runs have their middle beside another run, if a line of the image has that many pixels."""
    return int((np.searchsorted(runs.ravel(), runs.sum(axis=1) // 2 + line, "right") % 2).sum())


def find_columns(rows: list[Row]) -> tuple[int, int, int] | None:
    """Gives the header's position among the rows, and the columns of the images and of the runs."""
    for at, (_, header) in enumerate(rows[:20]):
        image, runs = (
            [c for c, title in enumerate(header) if pattern.fullmatch(heading(title))] for pattern in (_IMAGE, _RUNS)
        )
        runs = [c for c in runs if any(c < len(row) and _NUMBERS.fullmatch(row[c]) for _, row in rows[at + 1 :])]
        if image and runs:
            return at, min(image, key=lambda c: heading(header[c]) in ("id", "name")), runs[0]
    return None


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    files = [file for file in tree.named_by(settings.masks or "*", ("csv", "tsv")) if "submission" not in fold(file)]
    rows = [(file, *row) for file in files for row in _rows(tree, tree.path(file))]
    if not rows:
        return None
    listing, origin = Listing(tree, settings, RunLengths), tree.path(rows[0][0])
    drawn = [about for *_, text, about in rows if text]
    labels = iter(labels_of(drawn, settings, origin, listing.found))
    by_image: dict[tuple[str, str], list[Shape]] = defaultdict(list)
    for file, line, name, text, _ in rows:
        by_image[file, name] += [(next(labels), (text, line, settings.run_order))] if text else []
    for (file, name), shapes in by_image.items():
        if image := listing.locate(file, name, shapes=len(shapes)):
            listing.add(file, image, shapes)
    found = listing.found
    along_rows = {"If they go along the rows": "data.run_order=rows"}
    question = Question(
        f"The runs in {origin} could go down the columns or along the rows. In square images, the wrong choice "
        "gives mirrored masks. Check your answer with --preview.",
        {"If they go down the columns, as in most competitions": "data.run_order=columns"} | along_rows,
    )
    shown = f"The runs in {origin} are read down the columns. Check that with --preview. "
    # In any other image, the wrong order makes stripes, which are noticed.
    is_square = not settings.run_order and {_is_square(pair.image) for pair in found.pairs[:8]} == {True}
    found.settle(
        Claim(Authority.SETTING, settings.run_order),
        Claim(Authority.GUESS, "columns", shown + offer(*along_rows.popitem()), question if is_square else None),
    )
    listed = {pair.name for pair in found.pairs}
    # Some sets list only the images that have a defect.
    beside = (image for folder in sorted({*map(posixpath.dirname, listed)}) for image in tree.images.get(folder, ()))
    found.unlabelled += [make_pair(tree, image, None) for image in beside if image not in listed]
    return listing.finish(origin)


def _is_square(image: str) -> bool:
    with suppress(UnreadableError):  # the survey names the file
        height, width, _ = read_raster(Path(image)).pixels.shape
        return height == width
    return False


def _rows(tree: Tree, path: str) -> list[tuple[int, str, str, dict[str, str]]]:
    """Reads each row's line, image, runs and other cells. A table of something else gives nothing."""
    try:
        rows = read_rows(Path(path))
    except BrokenTableError as error:
        if find_columns(error.rows):
            raise
        return []
    if not (columns := find_columns(rows)):
        return []
    (at, image, runs), found = columns, []
    header = rows[at][1]
    for line, cells in (row for row in rows[at + 1 :] if row[1] != header):
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}, has more cells than the header.\nQuote text that has a comma.")
        cells = cells + [""] * len(header)
        name, about = cells[image], {title: cells[c] for c, title in enumerate(header) if c not in (image, runs)}
        if not is_image(name) and is_image(name.rpartition("_")[0]):  # a.jpg_3
            name, _, about["class"] = name.rpartition("_")
        found.append((line, tree.with_ending(name), "" if cells[runs].lower() in _NOTHING else cells[runs], about))
    return found
