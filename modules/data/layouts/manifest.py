"""A CSV file with a row for each pair: image, mask, and optionally split, group and any slice columns."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import MaskFile
from maskline.modules.data.layouts import Rank, run_lengths
from maskline.modules.data.pairing.listed import Locator
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.pairing.tables import BrokenTableError, Row, heading, read_rows
from maskline.modules.data.problems import SKIP_FIX, Problem, Question
from maskline.modules.data.sources.tree import Tree, extension, is_image, split_of, stem
from maskline.modules.errors import InputError
from maskline.modules.wording import counted

NAME = "manifest"
RANK = Rank.STATED

_HEADER_ROWS = 20  # a title may come first
_CONTENT = "a header such as image,mask,split,group and a row for each pair"
_USUAL_NAME = re.compile(r".*manifest.*|pairs|list|index|files|samples|splits?|data(set)?", re.IGNORECASE)
_ENDING = "s?(path|file|filename|filepath|name|uri)?"
# Where several columns fit, the earlier pattern wins.
_COLUMNS = {
    "image": (f"(sat)?(image|img){_ENDING}", f"(photo|input|picture){_ENDING}", "file(name|path)?|path"),
    "mask": (f"mask{_ENDING}", f"(label|annotation|segmentation|target|gt|groundtruth){_ENDING}"),
    "split": ("split", "subset|set|partition"),
    "group": ("group(id|name)?",),
}


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    named = tree.named_by(settings.masks, ("csv", "tsv", "txt"))
    if settings.masks and not named:
        return None
    files = named or _candidates(tree)
    tables = {file: table for file in files if (table := _read(tree, file, bool(named)))}
    if len(tables) > 1 and len({split_of(stem(file)) for file in tables} - {None}) < len(tables):
        finding = f"{tree.root} has more than one manifest (a table of pairs)."
        raise Question(finding, {f"For {file}": f"data.masks={file}" for file in tables}).error()
    if not tables:
        return None

    found, locator = Discovery([], listing=True), Locator(tree)
    seen: dict[str, str] = {}
    for file, (header, columns, rows) in tables.items():
        found.inferences.append(f"The pairs are those listed in {tree.path(file)}.")
        found.used[tree.path(file)] = "manifest"
        for row in rows:
            _add_row(tree, file, row, header, columns, seen, locator, found)
    locator.report(found)
    used = {*seen, *(pair.mask.path for pair in found.pairs if pair.mask)}
    if unlisted := [path for path in map(tree.path, tree.images_in("")) if path not in used]:
        found.left_out |= dict.fromkeys(unlisted, "it is in no usable row of the manifest")
        found.inferences.append(f"Left out: {counted(len(unlisted), 'image file')} that the manifest doesn't list.")
    return found


def unused_tables(tree: Tree) -> Iterator[Problem]:
    """Warnings for data in another layout, about tables that may have been meant as its manifest."""
    for path in map(tree.path, _candidates(tree)):
        rows, error = _rows(path)
        if not rows:
            finding = str(error or f"{path} is empty.").partition("\n")[0]
        elif any(sum(map(is_image, cells)) > 1 for _, cells in rows[:_HEADER_ROWS]):
            finding = f"{path} lists image files, but has no `image` and `mask` columns."
        else:
            continue
        fix = f"If it should list the pairs, give it {_CONTENT}."
        yield Problem("table not used", path, f"{finding} It is not used as a manifest.", fix, "warning")


def _candidates(tree: Tree) -> list[str]:
    return [file for file in tree.files if extension(file) in ("csv", "tsv") and file.count("/") < 2]


def _rows(path: str) -> tuple[list[Row], InputError | None]:
    try:
        return read_rows(Path(path)), None
    except InputError as error:
        return error.rows if isinstance(error, BrokenTableError) else [], error


def _read(tree: Tree, file: str, named: bool) -> tuple[list[str], dict[str, int], list[Row]] | None:
    """Reads a manifest. Gives None for a table of something else, even if it is broken."""
    path = tree.path(file)
    rows, error = _rows(path)
    at, columns = _find_header(rows)
    required = (named and extension(file) != "txt") or stem(file).lower() == "manifest"
    likely = not rows and extension(file) != "txt" and bool(_USUAL_NAME.fullmatch(stem(file)) or split_of(stem(file)))
    if not columns and (not (required or likely) or run_lengths.find_columns(rows)):
        return None
    if error:
        raise error
    if not rows:
        raise InputError(
            f"{path} is empty: line 1 has no header, and no pairs are listed.\nGive it {_CONTENT}. Or remove the file."
        )
    if not columns:
        raise InputError(
            f"{path}, line {rows[0][0]}, is not a header with `image` and `mask` columns of file names.\n"
            f"Give it {_CONTENT}."
        )
    line, header = rows[at]
    if not rows[at + 1 :]:
        raise InputError(f"{path} has a header, but no rows after line {line}.\nExport it again, or remove it.")
    return header, columns, [row for row in rows[at + 1 :] if row[1] != header]


def _find_header(rows: list[Row]) -> tuple[int, dict[str, int]]:
    """Finds the header's position, and the column of each role. With no header, there are no columns."""
    for at, (_, header) in enumerate(rows[:_HEADER_ROWS]):
        columns, below = {}, rows[at + 1 :]
        for role, patterns in _COLUMNS.items():
            fits = [c for p in patterns for c, title in enumerate(header) if re.fullmatch(p, heading(title))]
            if role in ("image", "mask") and below:  # a `label` column may hold words, not files
                fits = [c for c in fits if any(c < len(row) and is_image(row[c]) for _, row in below)]
            if fits:
                columns[role] = fits[0]
        if "image" in columns and "mask" in columns:
            return at, columns
    return 0, {}


def _add_row(
    tree: Tree,
    file: str,
    row: Row,
    header: list[str],
    columns: dict[str, int],
    seen: dict[str, str],
    locator: Locator,
    found: Discovery,
) -> None:
    line, cells = row[0], row[1] + [""] * len(header)
    place, folder = f"{tree.path(file)}, line {line},", posixpath.dirname(file)
    given = {role: cells[column] for role, column in columns.items()}
    if cells[0].startswith("#") and not is_image(given["image"]):
        return

    def refuse(kind: str, culprit: str, finding: str) -> None:
        found.problems.append(Problem(kind, culprit, f"{place} {finding}.", f"Correct the row, {SKIP_FIX}"))

    if any(cells[len(header) :]):
        return refuse("bad row", tree.path(file), "has more cells than the header; put quotes around text with a comma")
    paths = {role: locator.find(given[role], folder, role) for role in ("image", "mask")}
    image, mask = paths.values()
    if missing := [role for role, path in paths.items() if not path and (given[role] or role == "image")]:
        written = given[missing[0]]
        finding = f"names the {missing[0]} {written}, which can't be found" if written else "names no image"
        return refuse("listed but missing", tree.path(written or file), finding)
    assert image
    if image in seen:
        return refuse("listed twice", image, f"names {given['image']}, which {seen[image]} names too")
    seen[image] = f"line {line} of {file}"

    others = [column for column, title in enumerate(header) if column not in columns.values() and title]
    pair = Pair(
        name=tree.name_of(image),
        image=image,
        mask=None,
        split=given.get("split", "").lower() or split_of(stem(file)) or None,
        group=given.get("group") or None,
        slices=tuple(f"{header[column].lower()}={cells[column]}" for column in others if cells[column]),
    )
    if "split" not in columns and not pair.split:
        pair = replace(pair, split=split_of(posixpath.dirname(pair.name)))
    if mask:
        found.pairs.append(replace(pair, mask=MaskFile(mask)))
    else:
        found.unmasked.append(pair)
