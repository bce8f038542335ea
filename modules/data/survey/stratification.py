"""Spreads the rare classes over the splits, where a hash of the names has left one split with too few."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from maskline.modules.config.data import Split

_RARE = 0.5  # of the families
_ENOUGH = 10  # test families with a class; with more, the hash's luck hardly matters
_LEAST = 3  # of them, where the class has three times as many in all
_FOR_VALIDATION = 5  # families with a class, before one is spared for validation
_MOST_GROWTH = 1.5  # of the test split, or many rare classes would take over a small set


@dataclass(eq=False)
class Family:
    """Pairs that must stay in one split."""

    members: list[int]
    classes: frozenset[int]  # without the background
    position: float  # its hash
    split: Split
    may_go_to: frozenset[Split]
    was_validation: bool = False  # for the live model


def stratify(families: list[Family], test_share: float) -> list[Family]:
    """Gives the families that it has moved. Given its own result again, it moves none."""
    by_class: dict[int, list[Family]] = defaultdict(list)
    for family in sorted(families, key=lambda family: family.position):
        for index in family.classes:
            by_class[index].append(family)
    rare = sorted((len(having), index) for index, having in by_class.items() if len(having) < _RARE * len(families))
    counts = Counter((family.split, index) for family in families for index in family.classes)
    moved: list[Family] = []

    def can_be_spared(family: Family) -> bool:
        """Says whether a family may move. Training keeps half of each class, and validation keeps one family."""
        if family.split == "validation":
            return all(counts["validation", index] > 1 for index in family.classes)
        return family.split == "train" and all(
            2 * (counts["train", index] - 1) >= len(by_class[index]) for index in family.classes
        )

    def move_first(able: list[Family], split: Split) -> bool:
        family = next(
            (candidate for candidate in able if split in candidate.may_go_to and candidate not in moved), None
        )
        if family:
            counts.subtract((family.split, index) for index in family.classes)
            counts.update((split, index) for index in family.classes)
            family.split = split
            moved.append(family)
        return bool(family)

    for _, index in rare:
        if not counts["train", index]:
            move_first(sorted(by_class[index], key=lambda family: family.split == "test"), "train")
    room = math.ceil(_MOST_GROWTH * test_share * len(families)) - sum(family.split == "test" for family in families)
    for level in range(1, _ENOUGH + 1):  # each class gets its first before any gets a second
        for total, index in rare:
            wanted = max(round(test_share * total), min(_LEAST, (total + 1) // 3))
            if room > 0 and counts["test", index] < min(level, wanted):
                room -= move_first(list(filter(can_be_spared, by_class[index])), "test")
    for total, index in rare:
        if total >= _FOR_VALIDATION and not counts["validation", index]:
            able = sorted(
                filter(can_be_spared, by_class[index]),
                key=lambda candidate: (candidate.was_validation, candidate.position),
            )
            move_first(able[::-1], "validation")
    return moved
