"""Splits given as text files of names, as Pascal VOC and Oxford Pets have them."""

import re
from collections import Counter
from dataclasses import replace
from itertools import dropwhile, zip_longest
from pathlib import Path

from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.pairing.tables import read_rows
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.tree import Tree, extension, is_image, spelled, split_of, stem
from maskline.modules.text_files import read_text
from maskline.modules.wording import counted

_WORD = r"(list|files|ids|images|imgs|names|set|split|pairs)"
LIST_NAMES = (
    rf"((autosplit|{_WORD})[-_ ])?(trainval|train(ing)?|val(id(ation)?)?|test(ing)?)([-_ ]?{_WORD})?\.(txt|lst|csv|tsv)"
)


def apply_split_lists(tree: Tree, lists: list[str], found: Discovery) -> None:
    """Gives each listed pair its list's split. Images that have no mask and are in no list are dropped."""
    everything = (*found.pairs, *found.unmasked)
    stems = Counter(spelled(stem(pair.name)) for pair in everything)

    def key(pair: Pair) -> str:
        """A stem that several folders have is listed with its folder."""
        key = spelled(stem(pair.name))
        return key if stems[key] == 1 else f"{spelled(Path(pair.name).parent.name)}/{key}"

    known = set(map(key, everything))
    splits: dict[str, str] = {}
    # trainval repeats train and val, so those two overrule it.
    for file in sorted(
        lists, key=lambda file: ("trainval" not in spelled(stem(file)), split_of(_split_in(file)) != "train")
    ):
        path = tree.path(file)
        if extension(file) not in ("csv", "tsv"):
            names = [_listed_name(line, known) for line in read_text(Path(path)).split("\n")]
        elif not (names := _column_of_names(Path(path), known)):  # a table of something else
            continue
        missing = [name for name in names if name and name not in known]
        found.used |= {path: "list of a split"} if len(missing) < sum(map(bool, names)) else {}
        splits |= {name: _split_in(file) for name in names if name in known}
        if not any(names):
            finding = f"{path} is empty, so it puts no image in that split."
            fix = "List the images' names in it, one on each line. Or remove the file."
            found.problems.append(Problem("empty list", path, finding, fix, "warning"))
        if missing:
            finding = f"{path} lists {counted(len(missing), 'name')} with no image file, such as {missing[0]}."
            fix = "Add the images, or take the names off the list."
            found.problems.append(Problem("listed but missing", path, finding, fix, "warning"))
    if not splits:
        return
    found.pairs = [replace(pair, split=splits.get(key(pair))) for pair in found.pairs]
    listed = [pair for pair in found.unmasked if key(pair) in splits]
    found.leave_out([pair for pair in found.unmasked if key(pair) not in splits], "it has no mask and is in no list")
    if dropped := len(found.unmasked) - len(listed):
        found.inferences.append(f"Left out: {counted(dropped, 'image')} with no mask and in no split's list.")
    found.unmasked = [replace(pair, split=splits[key(pair)]) for pair in listed]


def _column_of_names(path: Path, known: set[str]) -> list[str]:
    """Takes the column that names the most images, without the title and the header above the first of them."""
    columns = zip_longest(*(cells for _, cells in read_rows(path)), fillvalue="")
    lists = ([_listed_name(cell, known) for cell in column] for column in columns)
    names = max(lists, key=lambda names: len(known.intersection(names)), default=[])
    return list(dropwhile(lambda name: name not in known, names))


def _split_in(file: str) -> str:
    return (
        stem(file) if split_of(stem(file)) else re.sub(f"{_WORD}$", "", stem(file), flags=re.IGNORECASE) or stem(file)
    )


def _listed_name(line: str, known: set[str]) -> str:
    """Takes the name from a line: all of it, which may hold spaces, or a name or path before other fields."""
    line = spelled(line.strip().replace("\\", "/"))
    if line.startswith("#"):
        return ""
    name = ""
    for text in (line, re.split(r"[\t,;]", line)[0], re.split(r"[\s,;]", line)[0]):
        *folders, name = text.strip("\"' ").split("/")
        name = stem(name) if is_image(name) and name not in known else name
        for spelling in ("/".join([*folders[-1:], name]), name):
            if spelling in known:
                return spelling
    return name
