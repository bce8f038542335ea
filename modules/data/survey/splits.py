"""Gives every pair a split, in a way that adding data or changing the seed never moves one out of `test`."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from maskline.modules.config.data import SPLITS, DataConfig, Split
from maskline.modules.data.description import ClassInfo
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.problems import Problem, set_problem
from maskline.modules.data.sources.folder_names import split_of
from maskline.modules.data.sources.tree import fold
from maskline.modules.data.survey.stratification import Family, stratify
from maskline.modules.wording import counted, listed

_NAMED = 3  # files in a message
# Stands for a mask however a tool numbers its classes: the classes' pixels, sorted. Any edit changes them.
Areas = tuple[int, ...]


def areas_of(pixels: np.ndarray) -> Areas:
    """From the pixels of each class index."""
    return tuple(sorted(pixels[pixels > 0].tolist()))


@dataclass(frozen=True)
class DataHistory:
    tested: frozenset[bytes] = frozenset()  # the digest of each picture that has been in `test`
    splits: Mapping[bytes, str] = field(default_factory=dict)  # of the live model's pictures
    classes: tuple[ClassInfo, ...] = ()  # the live model's
    suggested: Mapping[bytes, set[Areas]] = field(default_factory=dict)  # the masks that models drew, by picture


NO_HISTORY = DataHistory()


@dataclass
class Assignment:
    splits: list[Split | None]  # for each pair; None leaves it out
    given: bool = False  # the data has its own test split
    borrowed: list[str] = field(default_factory=list)  # in `test`, though a hash or the data puts them elsewhere
    inferences: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def position(pair: Pair) -> float:
    """Where in [0, 1) a pair falls. Changing this would move released models' test images."""
    key = fold(pair.group or posixpath.splitext(pair.name)[0])
    return int.from_bytes(hashlib.sha256(key.encode("utf-8", "replace")).digest()[:8], "big") / 2**64


def assign_splits(
    pairs: Sequence[Pair],
    pictures: Sequence[bytes],
    config: DataConfig,
    history: DataHistory = NO_HISTORY,
    classes: Sequence[frozenset[int]] = (),
    model_labelled: frozenset[int] = frozenset(),
) -> Assignment:
    """`pictures` are digests of the images, and `classes` each pair's foreground classes.

    `model_labelled` are the positions of the pairs whose masks are still as a model drew them.
    """
    result = Assignment([])
    given = _given_splits(pairs, config, result)
    carve = "validation" not in given

    def own_split(pair: Pair, stated: Split | None) -> Split:
        place = position(pair)
        if stated is None and place < config.test_share:
            return "test"
        if stated is None or (stated == "train" and carve):
            return "validation" if place >= 1 - config.validation_share else "train"
        return stated

    result.splits = [own_split(pair, stated) for pair, stated in zip(pairs, given, strict=True)]
    families = families_of(pairs, pictures)
    for family in families:
        _keep_together(family, pairs, given, carve, result)
    families = [[index for index in family if result.splits[index]] for family in families]
    usual, names = list(result.splits), [pair.file_name(len(config.sources)) for pair in pairs]

    held = _held_out(pairs, pictures, names, config, history, result)
    for family in (family for family in families if not held.isdisjoint(family)):
        for index in family:
            result.splits[index] = "test"
    # Once trained on, such a pair stays out of `test` even if its mask is corrected later.
    learned = {at for at, own in enumerate(pictures) if own in history.suggested and history.splits.get(own) == "train"}
    barred = model_labelled | (set() if result.given else learned - held)
    families = _keep_out_of_test(barred, families, held, result)
    free = [family for family in families if held.isdisjoint(family)]
    if classes:
        open_to: set[Split] = set(SPLITS) if not result.given else {"train", "validation"} if carve else set()
        with_classes = [
            _family(
                own, pairs, pictures, classes, history, held, open_to - ({"test"} if barred & {*own} else set()), result
            )
            for own in families
        ]
        _spread_rare_classes(with_classes, names, config, result)
    for split in reversed(SPLITS):
        if split not in result.splits:
            _borrow(split, families, [own for own in free if split != "test" or barred.isdisjoint(own)], pairs, result)
    result.borrowed = [name for name, old, new in zip(names, usual, result.splits, strict=True) if old != new == "test"]
    return result


def _keep_out_of_test(
    barred: frozenset[int], families: list[list[int]], held: set[int], result: Assignment
) -> list[list[int]]:
    """They are trained on, unless that would show a test scene or picture to the model. Gives the families left."""
    for family in (own for own in families if own and result.splits[own[0]] == "test"):
        may_train = barred.issuperset(family) and held.isdisjoint(family) and not result.given
        for index in barred.intersection(family):
            result.splits[index] = "train" if may_train else None
    return [kept for family in families if (kept := [index for index in family if result.splits[index]])]


def _held_out(
    pairs: Sequence[Pair],
    pictures: Sequence[bytes],
    names: Sequence[str],
    config: DataConfig,
    history: DataHistory,
    result: Assignment,
) -> set[int]:
    """The positions of the pairs that must be in `test`, whatever a hash or the data says."""
    stated = set(config.hold_out)
    tested = {at for at, picture in enumerate(pictures) if picture in history.tested}
    if kept := [names[at] for at in sorted(tested) if result.splits[at] not in ("test", None)]:
        result.inferences.append(
            f"Kept in `test`, as earlier runs in this workdir were tested on them: {listed(kept, _NAMED)}."
        )
    if unknown := sorted(stated - {*names, *(pair.name for pair in pairs)}):
        finding = f"data.hold_out names {listed(unknown, _NAMED)}, which the data doesn't have."
        fix = f"Give each image's path inside its source, such as {names[0]}"
        result.problems.append(Problem("unknown pair", unknown[0], finding, fix, "warning"))
    return tested | {at for at, pair in enumerate(pairs) if pair.name in stated or names[at] in stated}


def _family(
    members: list[int],
    pairs: Sequence[Pair],
    pictures: Sequence[bytes],
    classes: Sequence[frozenset[int]],
    history: DataHistory,
    held: set[int],
    open_to: set[Split],
    result: Assignment,
) -> Family:
    split, earlier = result.splits[members[0]], {history.splits.get(pictures[index]) for index in members}
    assert split
    if split not in open_to or not held.isdisjoint(members):
        open_to = set()
    elif earlier != {None}:  # a picture that the live model has learned from would flatter it
        open_to = open_to & {"train", *earlier} - {"test"}
    own = frozenset().union(*(classes[index] for index in members))
    place = min(position(pairs[index]) for index in members)
    return Family(members, own, place, split, frozenset(open_to), "validation" in earlier)


def _spread_rare_classes(families: list[Family], names: Sequence[str], config: DataConfig, result: Assignment) -> None:
    moved = stratify(families, config.test_share)
    for split in SPLITS:
        members = [index for family in moved if family.split == split for index in family.members]
        for index in members:
            result.splits[index] = split
        if members:
            files = listed([names[index] for index in members], _NAMED)
            result.inferences.append(f"Too few images of a rare class fell to `{split}`, so it also gets {files}.")


def _by_source(pairs: Sequence[Pair], splits: Sequence[Split | None]) -> dict[int, set[Split | None]]:
    found = defaultdict(set)
    for pair, split in zip(pairs, splits, strict=True):
        found[pair.source].add(split)
    return found


def _given_splits(pairs: Sequence[Pair], config: DataConfig, result: Assignment) -> list[Split | None]:
    """What the data says, after the rules for one and two splits. None is left to the hash."""
    given = [split_of(pair.split) if pair.split else None for pair in pairs]
    strange = {pair.split: pair for pair, split in zip(pairs, given, strict=True) if pair.split and not split}
    if strange and any(given):
        for word, pair in strange.items():
            finding = f"{pair.image} is in the split {word!r}, which is not train, validation or test."
            fix = f"Say which it is, such as --set 'data.splits={{{word}: train}}'"
            result.problems.append(set_problem("unknown split", pair.image, finding, fix))
    elif len(strange) > 1:
        pair = next(iter(strange.values()))
        words = list(map(str, strange))
        finding = f"The data's splits are {', '.join(words[:6])}, and none is train, validation or test."
        fix = (
            f"To keep them, say which is which: --set 'data.splits={{{words[0]}: train, {words[1]}: test}}'\n"
            "To split the data anew, use --set data.resplit=true"
        )
        result.problems.append(set_problem("unknown split", pair.image, finding, fix))

    stated = {index for index, source in enumerate(config.sources) if source.split}
    renames: dict[int, dict[Split | None, Split | None]] = {}
    for source, splits in _by_source(pairs, given).items():
        if source in stated:
            renames[source] = {}
        elif len(splits) == 1:  # one split is no split
            renames[source] = dict.fromkeys(splits, None if "train" not in splits or not stated else "train")
        else:
            renames[source] = {None: "train"}
            if not splits & {"train", None}:
                renames[source]["validation"] = "train"
                result.inferences.append("The data has no training split, so its validation split is trained on.")
    renamed = [renames[pair.source].get(split, split) for pair, split in zip(pairs, given, strict=True)]
    if "test" in renamed and stated:  # beside a source that is the test set, the others only train
        renamed = [split or "train" for split in renamed]
    if unlisted := sum(old is None and new == "train" for old, new in zip(given, renamed, strict=True)):
        result.inferences.append(f"Added to the training data: {counted(unlisted, 'pair')} in no given split.")

    if "test" not in renamed and "validation" in renamed:
        renamed = ["test" if split == "validation" else split for split in renamed]
        result.inferences.append("The data gives only two splits, so its validation split is used as `test`.")
    result.given = "test" in renamed
    if not result.given:
        result.inferences.append(
            "The data gives no test split, so each pair is put in a split by chance, from its group or its name."
        )
        return [None] * len(pairs)
    result.inferences.append(
        "The splits are the data's own, from its folders or lists. To split anew, set data.resplit=true."
    )
    if "validation" not in renamed:
        result.inferences.append(
            "The data gives no validation split, so some training pairs are taken for it, by chance."
        )
    return renamed


def families_of(pairs: Sequence[Pair], pictures: Sequence[bytes]) -> list[list[int]]:
    """Positions of the pairs that share a group or a picture, directly or through others."""
    parents = list(range(len(pairs)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first: dict[str | bytes, int] = {}
    for index, (pair, picture) in enumerate(zip(pairs, pictures, strict=True)):
        for key in (picture, fold(pair.group)) if pair.group else (picture,):
            parents[root(index)] = root(first.setdefault(key, index))
    families = defaultdict(list)
    for index in range(len(pairs)):
        families[root(index)].append(index)
    return list(families.values())


def _keep_together(
    family: list[int], pairs: Sequence[Pair], given: Sequence[Split | None], carved: bool, result: Assignment
) -> None:
    """The most held-out split wins, so a new copy never draws a test image into training."""
    leader = max(family, key=lambda index: SPLITS.index(result.splits[index]))
    split = result.splits[leader]
    for index in family:
        pair, own = pairs[index], result.splits[index]
        if own == split or given[index] is None or (carved and split == "validation"):
            result.splits[index] = split
        elif pair.group and fold(pair.group) == fold(pairs[leader].group or ""):
            finding = (
                f"{pair.image} is in {given[index]} and {pairs[leader].image} in {split}, "
                f"but both are of the group {pair.group}."
            )
            fix = "Put each group in one split, or split by group with --set data.resplit=true"
            result.problems.append(set_problem("group in two splits", pair.image, finding, fix))
        else:
            result.splits[index] = None
            finding = (
                f"{pair.image} ({given[index]}) is the same picture or scene as "
                f"{pairs[leader].image} ({split}), and is left out."
            )
            fix = "Keep each picture in one split."
            result.problems.append(Problem("same picture in two splits", pair.image, finding, fix, "warning"))


def _borrow(
    split: Split, families: list[list[int]], free: list[list[int]], pairs: Sequence[Pair], result: Assignment
) -> None:
    """In a tiny set, an empty split takes the `free` family that hashes nearest to it."""
    # An image that hashes into `test` may become a validation image there, but never a training image.
    for donor in ("train", "validation", *(["test"] if split == "validation" and not result.given else [])):
        able = [family for family in free if result.splits[family[0]] == donor]
        if able and donor != split and sum(result.splits[family[0]] == donor for family in families) > 1:
            nearest = max if split == "validation" else min
            family = nearest(able, key=lambda family: position(pairs[family[0]]))
            for index in family:
                result.splits[index] = split
            name = pairs[family[0]].name
            result.inferences.append(f"No image fell to {split} by chance, so {name} was moved there.")
            return
