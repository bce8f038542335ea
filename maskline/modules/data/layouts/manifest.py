"""A CSV file with a row for each pair: image, mask, and optionally split, group and any slice columns."""

import posixpath
import re
import shlex
from dataclasses import replace
from pathlib import Path

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.folder_names import split_of
from maskline.modules.data.layouts import Rank
from maskline.modules.data.masks import MaskFile
from maskline.modules.data.pairs import Discovery, Pair
from maskline.modules.data.problems import SKIP_FIX, Problem
from maskline.modules.data.tables import Row, heading, read_rows
from maskline.modules.data.tree import Tree, extension, is_image, stem
from maskline.modules.errors import InputError

NAME = "manifest"
RANK = Rank.STATED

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
    files = named or [file for file in tree.files if extension(file) in ("csv", "tsv") and file.count("/") < 2]
    tables = {file: table for file in files if (table := _read(tree, file, bool(named)))}
    if len(tables) > 1 and len({split_of(stem(file)) for file in tables} - {None}) < len(tables):
        choices = "\n".join(f"For {file}, use --set {shlex.quote(f'data.masks={file}')}" for file in tables)
        raise InputError(f"{tree.root} has more than one manifest.\n{choices}")
    if not tables:
        return None

    found = Discovery([], listing=True)
    seen: dict[str, str] = {}
    for file, (header, columns, rows) in tables.items():
        found.inferences.append(f"The pairs are those listed in {tree.path(file)}.")
        for row in rows:
            _add_row(tree, file, row, header, columns, seen, found)
    used = {*seen, *(pair.mask.path for pair in found.pairs if pair.mask)}
    if unlisted := sum(tree.path(file) not in used for file in tree.images_in("")):
        found.inferences.append(f"{unlisted} image files are not in the manifest, and are left out.")
    return found


def _read(tree: Tree, file: str, named: bool) -> tuple[list[str], dict[str, int], list[Row]] | None:
    try:
        rows = read_rows(Path(tree.path(file)))
    except InputError:
        if named:
            raise
        return None
    for at, (_, header) in enumerate(rows[:20]):
        columns = {}
        for role, patterns in _COLUMNS.items():
            fits = [c for p in patterns for c, title in enumerate(header) if re.fullmatch(p, heading(title))]
            if role in ("image", "mask") and rows[at + 1 :]:  # a `label` column may hold words, not files
                fits = [c for c in fits if any(c < len(row) and is_image(row[c]) for _, row in rows[at + 1 :])]
            if fits:
                columns[role] = fits[0]
        if "image" in columns and "mask" in columns:
            if not rows[at + 1 :]:
                raise InputError(f"{tree.path(file)} has a header, but no rows.\nExport it again, or remove it.")
            return header, columns, [row for row in rows[at + 1 :] if row[1] != header]
    if (named and extension(file) != "txt") or stem(file).lower() == "manifest":
        raise InputError(
            f"{tree.path(file)} has no `image` and `mask` columns of file names.\n"
            "Start it with a header such as: image,mask,split,group"
        )
    return None


def _add_row(
    tree: Tree,
    file: str,
    row: Row,
    header: list[str],
    columns: dict[str, int],
    seen: dict[str, str],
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
        return refuse("bad row", tree.path(file), "has more cells than the header; quote text that holds a comma")
    paths = {role: tree.locate(given[role], folder, role) for role in ("image", "mask")}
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
