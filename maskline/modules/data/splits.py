"""Gives every pair a split, in a way that adding data or changing the seed never moves one out of `test`."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from maskline.modules.config.data import SPLITS, DataConfig, Split
from maskline.modules.data.folder_names import split_of
from maskline.modules.data.pairs import Pair
from maskline.modules.data.problems import Problem, set_problem
from maskline.modules.data.tree import fold
from maskline.modules.wording import counted


@dataclass
class Assignment:
    splits: list[Split | None]  # for each pair; None leaves it out
    given: bool = False  # the data has its own test split
    borrowed: list[str] = field(default_factory=list)  # in `test`, though their names hash elsewhere
    inferences: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def position(pair: Pair) -> float:
    """Where in [0, 1) a pair falls. Changing this would move released models' test images."""
    key = fold(pair.group or posixpath.splitext(pair.name)[0])
    return int.from_bytes(hashlib.sha256(key.encode("utf-8", "replace")).digest()[:8], "big") / 2**64


def assign_splits(
    pairs: Sequence[Pair], pictures: Sequence[bytes], config: DataConfig, tested: frozenset[bytes] = frozenset()
) -> Assignment:
    """`pictures` are digests of the images: identical ones stay together, and `tested` ones stay in `test`."""
    result = Assignment([])
    given = _given_splits(pairs, config, result)
    for pair, picture, stated in zip(pairs, pictures, given, strict=True):
        if stated is None and picture in tested and position(pair) >= config.test_share:
            result.borrowed.append(pair.name)
    if result.borrowed:
        result.inferences.append(f"{len(result.borrowed)} pairs stay in `test`, where earlier runs had their pictures.")
    held_out = {*config.hold_out, *result.borrowed}
    carve = "validation" not in given

    def own_split(pair: Pair, stated: Split | None) -> Split:
        place = position(pair)
        if stated is None and (place < config.test_share or pair.name in held_out):
            return "test"
        if stated is None or (stated == "train" and carve):
            return "validation" if place >= 1 - config.validation_share else "train"
        return stated

    result.splits = [own_split(pair, stated) for pair, stated in zip(pairs, given, strict=True)]
    families = _families(pairs, pictures)
    for family in families:
        _keep_together(family, pairs, given, carve, result)
    for split in reversed(SPLITS):
        if split not in result.splits:
            _borrow(split, families, pairs, result)
    return result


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
            "To split by a hash of the names, use --set data.resplit=true"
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
                result.inferences.append("The data has no training split, so its validation split trains.")
    renamed = [renames[pair.source].get(split, split) for pair, split in zip(pairs, given, strict=True)]
    if "test" in renamed and stated:  # beside a source that is the test set, the others only train
        renamed = [split or "train" for split in renamed]
    if unlisted := sum(old is None and new == "train" for old, new in zip(given, renamed, strict=True)):
        result.inferences.append(f"Added to the training data: {counted(unlisted, 'pair')} in no given split.")

    if "test" not in renamed and "validation" in renamed:
        renamed = ["test" if split == "validation" else split for split in renamed]
        result.inferences.append("The data gives two splits, so its second is `test`.")
    result.given = "test" in renamed
    if not result.given:
        result.inferences.append("Splits come from a hash of each pair's group or name.")
        return [None] * len(pairs)
    result.inferences.append("The splits are the data's own, from its folders or lists. data.resplit disregards them.")
    if "validation" not in renamed:
        result.inferences.append("`validation` is carved from `train`, by a hash of each group or name.")
    return renamed


def _families(pairs: Sequence[Pair], pictures: Sequence[bytes]) -> list[list[int]]:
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


def _borrow(split: Split, families: list[list[int]], pairs: Sequence[Pair], result: Assignment) -> None:
    """In a tiny set, an empty split takes the family that hashes nearest to it."""
    # A test image may become a validation image there, but never a training image.
    for donor in ("train", "validation", *(["test"] if split == "validation" and not result.given else [])):
        able = [family for family in families if {result.splits[index] for index in family} == {donor}]
        if len(able) > 1 and donor != split:
            nearest = max if split == "validation" else min
            for index in nearest(able, key=lambda family: position(pairs[family[0]])):
                result.splits[index] = split
                result.borrowed += [pairs[index].name] if split == "test" else []
            result.inferences.append(f"No name hashes into `{split}`, so the nearest one is put there.")
            return
