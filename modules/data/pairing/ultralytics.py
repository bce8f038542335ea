"""What Ultralytics' data.yaml declares: class names and splits."""

import itertools
import posixpath
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.pairing.tables import chosen_table
from maskline.modules.data.problems import Authority, Claim, Problem, Question
from maskline.modules.data.sources.tree import Tree, extension, fold, split_of
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_text, read_yaml
from maskline.modules.wording import counted

_SPLITS = {"train": "train", "val": "validation", "valid": "validation", "validation": "validation", "test": "test"}


@dataclass(frozen=True)
class DataYaml:
    path: str
    content: dict[str, Any]  # its keys are in lower case

    @property
    def names(self) -> dict[int, str]:
        names = self.content.get("names") or []
        try:
            indexed = enumerate(names) if isinstance(names, list) else names.items()
            return dict(sorted((int(index), str(name)) for index, name in indexed))
        except ValueError as error:
            raise InputError(
                f"In {self.path}, the keys under `names` are not class numbers.\n"
                "Write `names: [crack, spot]`, or `names: {0: crack, 1: spot}`."
            ) from error


def find_yaml(tree: Tree, settings: LayoutSettings, found: Discovery) -> DataYaml | None:
    files = [chosen_table(tree, settings)] if extension(settings.class_table or "") in ("yaml", "yml") else tree.files
    rivals = {}
    for file in (file for file in files if extension(file) in ("yaml", "yml")):
        content = read_yaml(Path(tree.path(file)))
        content = {fold(key): value for key, value in content.items()} if isinstance(content, dict) else {}
        if isinstance(content.get("names"), list | dict) or {"nc", "train"} <= content.keys():
            rivals[file] = DataYaml(tree.path(file), content)
    if not rivals:
        return None
    usual = [file for file in rivals if fold(posixpath.basename(file)) in ("data.yaml", "dataset.yaml")]
    question = Question(
        f"{' and '.join(rivals)} in {tree.root} describe the data differently.",
        {f"For {file}": f"data.class_table={file}" for file in rivals},
        "rival files",
    )
    first = next(iter(rivals))
    agree = all(_meaning(rival) == _meaning(rivals[first]) for rival in rivals.values())
    file = found.settle(
        Claim(Authority.DECLARATION, [*usual, first][0] if agree else None),
        Claim(Authority.CONVENTION, usual[0] if len(usual) == 1 else None),
        Claim(Authority.GUESS, first, loss=question),
    )
    if not agree and len(usual) == 1:
        finding = f"{question.finding} {file} is used, as that is the usual name."
        found.problems.append(Problem(question.kind, tree.path(file), finding, question.fix, "warning"))
    found.left_out |= {rival.path: "another file describes the data" for rival in rivals.values()}
    found.used[rivals[file].path] = "class table"
    return rivals[file]


def _meaning(declared: DataYaml) -> list[Any]:
    return [declared.names, *(declared.content.get(key) for key in ("label_mapping", "masks_dir", "val", "test"))]


def apply_splits(tree: Tree, data: DataYaml, found: Discovery) -> None:
    """Gives each pair its split. A split is folders, or text files that list images; the nearest to an image decides.

    An image that no split lists is left out, as in Ultralytics.
    """
    known = {fold(path) for image in tree.images_in("") for path in _paths_to(image)}
    splits: dict[str, set[str]] = {}
    is_whole = True  # whether every place that it names is here
    for key, split in _SPLITS.items():
        given = data.content.get(key) or []
        for place in map(str, given if isinstance(given, list) else [given]):
            listing = tree.locate(place) if extension(place) == "txt" else None
            places = read_text(Path(listing)).split("\n") if listing else [place]
            inside = [path for place in places if (path := _inside(place, known))]
            for path in inside:
                splits.setdefault(path, set()).add(split)
            if listing:
                found.used[listing] = "list of a split"
            if not inside and split != "test":  # many exports name a test folder that they don't have
                is_whole = False
                finding = f"{data.path} puts {place} in `{key}`, but there are no such images."
                fix = "Correct the path. Until then, the folders' names give the splits."
                found.problems.append(Problem("listed but missing", data.path, finding, fix, "warning"))

    def with_split(pair: Pair) -> Pair:
        listed_in = next((splits[path] for path in map(fold, _paths_to(pair.name)) if path in splits), set())
        if not listed_in or (
            "train" in listed_in and len(listed_in) > 1
        ):  # validating on the training images declares no split
            return pair
        return replace(pair, split="test" if "test" in listed_in else min(listed_in))

    declared = set().union(*splits.values())

    def is_unlisted(pair: Pair) -> bool:
        # A labelled test/ folder that the file doesn't mention is still a split.
        in_another_split = pair.mask and split_of(pair.split or "") not in (None, *declared)
        return not in_another_split and not any(fold(path) in splits for path in _paths_to(pair.name))

    unlisted: list[Pair] = []
    for pairs in (found.pairs, found.unmasked, found.unlabelled):
        if is_whole and "train" in declared:
            unlisted += filter(is_unlisted, pairs)
            pairs[:] = itertools.filterfalse(is_unlisted, pairs)
        pairs[:] = map(with_split, pairs)
    if unlisted:
        found.leave_out(unlisted, "no split lists it")
        found.inferences.append(
            f"Left out: {counted(len(unlisted), 'image')} that no split in {data.path} lists, "
            f"such as {unlisted[0].name}."
        )


def _paths_to(file: str) -> list[str]:
    """Gives a path and its parents: a/b/c, a/b and a."""
    parts = file.split("/")
    return ["/".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _inside(written: str, known: set[str]) -> str | None:
    """Gives the longest end of a path that is here. The start is often another machine's."""
    parts = fold(written.strip().replace("\\", "/")).strip("/").split("/")
    return next((path for at in range(len(parts)) if (path := "/".join(parts[at:])) in known), None)
