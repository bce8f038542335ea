"""Gives every pair a split, in a way that adding data or changing the seed never moves one out of `test`."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from maskline.modules.config.data import SPLITS, DataConfig, Split
from maskline.modules.data.description import ClassInfo, Slicing
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.problems import Problem, set_problem
from maskline.modules.data.sources.tree import fold, split_of
from maskline.modules.data.survey.duplicates import Sketch, connected, duplicate_sets
from maskline.modules.data.survey.stratification import Family, stratify
from maskline.modules.wording import counted, listed

_NAMED = 3  # files in a message
# The order in which a stack's blocks are taken for `test`; `validation` starts from the other end. Blocks that touch
# need only one gap on each side.
_BLOCK_ORDER = (6, 7, 5, 8, 4, 9, 3, 0, 1, 2)
BLOCKS = len(_BLOCK_ORDER)
_LEAST_GAP = 2  # slices
# Stands for a mask however a tool numbers its classes: the classes' pixels, sorted. Any edit changes them.
Areas = tuple[int, ...]


def areas_of(pixels: np.ndarray) -> Areas:
    """Gives the classes' areas from the pixels of each class index."""
    return tuple(sorted(pixels[pixels > 0].tolist()))


@dataclass(frozen=True)
class DataHistory:
    tested: frozenset[bytes] = frozenset()  # the digest of each picture that has been in `test`
    splits: Mapping[bytes, str] = field(default_factory=dict)  # of the live model's pictures
    classes: tuple[ClassInfo, ...] = ()  # the live model's
    suggested: Mapping[bytes, set[Areas]] = field(default_factory=dict)  # the masks that models drew, by picture
    learned: frozenset[bytes] = frozenset()  # what the released models trained or validated on
    sketches: Mapping[bytes, Sketch] = field(default_factory=dict)  # of the pictures of earlier runs
    slicing: Slicing | None = None  # the live model's


NO_HISTORY = DataHistory()


@dataclass
class Assignment:
    splits: list[Split | None]  # for each pair; None leaves it out
    given: bool = False  # the data has its own test split
    borrowed: list[str] = field(default_factory=list)  # in `test`, though a hash or the data puts them elsewhere
    inferences: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def position(pair: Pair) -> float:
    """Says where in [0, 1) a pair falls. Changing this would move released models' test images."""
    if pair.in_volume and pair.in_volume.block is not None:
        return (_BLOCK_ORDER.index(pair.in_volume.block) + 0.5) / BLOCKS
    return int.from_bytes(hashlib.sha256(_key(pair).encode("utf-8", "replace")).digest()[:8], "big") / 2**64


def _key(pair: Pair) -> str:
    return fold(pair.scene or pair.group or posixpath.splitext(pair.name)[0])


@dataclass(frozen=True)
class Scenes:
    pairs: list[Pair]  # each with its `scene`, if it has a near-duplicate
    earlier: list[frozenset[bytes]]  # for each pair, its picture and the pictures of earlier runs that it duplicates
    inferences: list[str]


def find_scenes(
    pairs: Sequence[Pair], pictures: Sequence[bytes], sketches: Sequence[Sketch], history: DataHistory
) -> Scenes:
    """Joins near-duplicates, and so their groups. A picture that has left the data is still found by its sketch."""
    gone = sorted((history.tested | history.learned).intersection(history.sketches).difference(pictures))
    sets, look_alikes = duplicate_sets([*sketches, *(history.sketches[picture] for picture in gone)])
    numbers, gone_by_set = sets.tolist()[: len(pairs)], defaultdict(set)
    for picture, number in zip(gone, sets.tolist()[len(pairs) :], strict=True):
        gone_by_set[number].add(picture)
    joined, inferences = list(pairs), []
    family_of = {at: family[0] for family in families_of(pairs, pictures) for at in family}
    in_sets = [replace(pair, scene=str(number)) for pair, number in zip(pairs, numbers, strict=True)]
    scenes = [family for family in families_of(in_sets, pictures) if len({family_of[at] for at in family}) > 1]
    for members in scenes:
        name = min(_key(pairs[at]) for at in members)
        for at in members:
            joined[at] = replace(pairs[at], scene=name)
    if scenes:
        copy = next(at for at in scenes[0] if family_of[at] != family_of[scenes[0][0]])
        inferences.append(
            f"Near-duplicates join {counted(sum(map(len, scenes)), 'pair')} into {counted(len(scenes), 'group')}, "
            f"such as {pairs[scenes[0][0]].name} and {pairs[copy].name}. Each group stays in one split. "
            "If they show different parts, use --set data.near_duplicates=separate"
        )
    if look_alikes:
        inferences.append(
            f"{counted(look_alikes, 'picture')} look alike, as parts in a fixture do. They count as different parts."
        )
    earlier = [
        frozenset([picture, *gone_by_set.get(number, ())]) for picture, number in zip(pictures, numbers, strict=True)
    ]
    return Scenes(joined, earlier, inferences)


def assign_splits(
    pairs: Sequence[Pair],
    pictures: Sequence[bytes],
    config: DataConfig,
    history: DataHistory = NO_HISTORY,
    classes: Sequence[frozenset[int]] = (),
    model_labelled: frozenset[int] = frozenset(),
    earlier: Sequence[frozenset[bytes]] = (),
) -> Assignment:
    """Gives each pair its split. `pictures` are digests of the images, and `classes` each pair's foreground classes.

    `model_labelled` are the positions of the pairs whose masks are still as a model drew them.
    `earlier` is as in Scenes.
    """
    result, earlier = Assignment([]), earlier or [frozenset([picture]) for picture in pictures]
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
    stated, names = list(result.splits), [pair.file_name(len(config.all_sources)) for pair in pairs]
    for family in families:
        _keep_together(family, pairs, given, carve, result)
    usual = list(result.splits)

    asked = _asked_for(pairs, names, config, result)
    held = asked | {at for at, known in enumerate(earlier) if not history.tested.isdisjoint(known)}
    # What a released model has learned, with the split that it has for the live model, if any.
    learned = {
        at: min(filter(None, map(history.splits.get, known)), key=SPLITS.index, default=None)
        for at, known in enumerate(earlier)
        if not history.learned.isdisjoint(known)
    }
    for family in families:
        if asked.isdisjoint(family) and any(at in learned for at in family):
            _keep_learned(family, learned, held, stated, carve, result)
        elif not held.isdisjoint(family):
            for at in (at for at in family if result.splits[at] or at in held):
                result.splits[at] = "test"
    _describe_changes(names, usual, held - asked, stated, result)
    families = _keep_out_of_test(model_labelled, families, held, result)
    barred = model_labelled.union(learned)
    free = [family for family in families if held.isdisjoint(family)]
    if classes:
        open_to: set[Split] = set(SPLITS) if not result.given else {"train", "validation"} if carve else set()
        with_classes = [
            _family(
                members, pairs, classes, learned, held, open_to - {"test"} if barred & {*members} else open_to, result
            )
            for members in families
        ]
        _spread_rare_classes(with_classes, names, config, result)
    for split in reversed(SPLITS):
        if split not in result.splits:
            _borrow(
                split,
                families,
                [members for members in free if split != "test" or barred.isdisjoint(members)],
                pairs,
                result,
            )
    result.borrowed = [name for name, old, new in zip(names, usual, result.splits, strict=True) if old != new == "test"]
    _leave_gaps(pairs, result)
    return result


def _leave_gaps(pairs: Sequence[Pair], result: Assignment) -> None:
    """Leaves out the slices beside a stack's test blocks, which show nearly the same, or have them as neighbours."""
    cuts = {at: pair.in_volume for at, pair in enumerate(pairs) if pair.in_volume and pair.in_volume.block is not None}
    near = set()
    for cut in (cut for at, cut in cuts.items() if result.splits[at] == "test"):
        gap = max(_LEAST_GAP, *cut.slicing.offsets)
        near |= {(cut.stack_digest, place) for place in range(cut.place - gap, cut.place + gap + 1)}
    gaps = [at for at, cut in cuts.items() if (cut.stack_digest, cut.place) in near and result.splits[at] != "test"]
    for at in gaps:
        result.splits[at] = None
    if near:
        file = pairs[min(cuts)].image
        finding = (
            "There are too few stacks to keep a whole one for the test, so it gets a block of slices from "
            f"{file}. {counted(len(gaps), 'labelled slice')} beside that block are not used. "
            "The scores say little about any other specimen, and are probably too high."
        )
        result.problems.append(
            Problem("too few stacks", file, finding, "Label slices of three or more stacks.", "warning")
        )


def _keep_out_of_test(
    barred: frozenset[int], families: list[list[int]], held: set[int], result: Assignment
) -> list[list[int]]:
    """Sends these to `train`, unless that would show a test scene or picture to the model. Gives the families left."""
    families = [kept for family in families if (kept := [index for index in family if result.splits[index]])]
    for family in (family for family in families if result.splits[family[0]] == "test"):
        may_train = barred.issuperset(family) and held.isdisjoint(family) and not result.given
        for index in barred.intersection(family):
            result.splits[index] = "train" if may_train else None
    return [kept for family in families if (kept := [index for index in family if result.splits[index]])]


def _asked_for(pairs: Sequence[Pair], names: Sequence[str], config: DataConfig, result: Assignment) -> set[int]:
    """Gives the positions of the pairs that data.hold_out names."""
    stated = set(config.hold_out)
    spellings = [pair.spellings(len(config.all_sources)) for pair in pairs] if stated else []
    if unknown := sorted(stated.difference(*spellings)):
        finding = f"data.hold_out names {listed(unknown, _NAMED)}, which the data doesn't have."
        fix = f"Give each image's path inside its source, such as {names[0]}"
        result.problems.append(Problem("unknown pair", unknown[0], finding, fix, "warning"))
    return {at for at, of_pair in enumerate(spellings) if of_pair & stated}


def _keep_learned(
    family: list[int],
    learned: Mapping[int, str | None],
    held: set[int],
    stated: Sequence[Split | None],
    carved: bool,
    result: Assignment,
) -> None:
    """Keeps a family that a released model has learned from out of `test`, where it would flatter that model.

    Members that must not be trained on either, as they were test images or the data says they are, are left out.
    """
    before = {learned.get(at) for at in family} - {None} or {result.splits[at] for at in family}
    split: Split = "validation" if before == {"validation"} else "train"
    for at in family:
        if at in held or (result.given and stated[at] == "test"):
            result.splits[at] = None
        else:
            is_given = result.given and not carved and all(stated[other] != "test" for other in family)
            result.splits[at] = result.splits[at] if is_given else split


def _describe_changes(
    names: Sequence[str],
    usual: Sequence[Split | None],
    tested: set[int],
    stated: Sequence[Split | None],
    result: Assignment,
) -> None:
    """Says which pairs are not where a hash or the data alone would put them."""
    changed = defaultdict(list)
    for at, split in enumerate(result.splits):
        if split is None and (at in tested or stated[at] == "test"):
            changed["Left out of `test`: {} that a released model has learned, or their near-duplicates"].append(at)
        elif split is None:
            changed["Left out: {} with a copy or a near-duplicate in the test or validation split"].append(at)
        elif split != usual[at] and at in tested:
            changed["Kept in `test`: {} that earlier runs in this workdir were tested on"].append(at)
        elif split != usual[at] and split != "test":
            changed["Kept in their splits: {} that a released model has learned from"].append(at)
    for text, places in changed.items():
        files = listed([names[at] for at in places], _NAMED)
        result.inferences.append(f"{text.format(counted(len(places), 'pair'))} ({files}).")


def _family(
    members: list[int],
    pairs: Sequence[Pair],
    classes: Sequence[frozenset[int]],
    learned: Mapping[int, str | None],
    held: set[int],
    open_to: set[Split],
    result: Assignment,
) -> Family:
    split, earlier = result.splits[members[0]], {learned.get(index) for index in members}
    assert split
    if split not in open_to or not held.isdisjoint(members):
        open_to = set()
    elif earlier != {None}:
        open_to = open_to & {"train", *earlier}
    shown = frozenset().union(*(classes[index] for index in members))
    place = min(position(pairs[index]) for index in members)
    return Family(members, shown, place, split, frozenset(open_to), "validation" in earlier)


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
    """Gives the splits that the data states, after the rules for one and two splits. None is left to the hash."""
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

    stated = {index for index, source in enumerate(config.all_sources) if source.split}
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
    """Gives the positions of the pairs that share a picture, a group or a scene, directly or through others."""
    first: dict[tuple[str, str | bytes], int] = {}
    links = [
        (index, first.setdefault((kind, key), index))
        for index, (pair, picture) in enumerate(zip(pairs, pictures, strict=True))
        for kind, key in (("picture", picture), ("group", fold(pair.group or "")), ("scene", pair.scene))
        if key
    ]
    families = defaultdict(list)
    for index, number in enumerate(connected(len(pairs), *np.array(links, int).reshape(-1, 2).T).tolist()):
        families[number].append(index)
    return list(families.values())


def _keep_together(
    family: list[int], pairs: Sequence[Pair], given: Sequence[Split | None], carved: bool, result: Assignment
) -> None:
    """Gives a family one split. The most held-out one wins, so a new copy never draws a test image into training.

    Where the data's own splits part a family, the other members are left out.
    """
    ordered = sorted(family, key=lambda index: -SPLITS.index(result.splits[index]))
    split = result.splits[ordered[0]]
    leaders: dict[str, int] = {}
    for index in ordered:
        pair = pairs[index]
        leader = leaders.setdefault(fold(pair.group), index) if pair.group else index
        if given[index] and given[leader] and given[index] != given[leader]:
            finding = (
                f"{pair.image} is in {given[index]} and {pairs[leader].image} in {given[leader]}, "
                f"but both are of the group {pair.group}."
            )
            fix = "Put each group in one split, or split by group with --set data.resplit=true"
            result.problems.append(set_problem("group in two splits", pair.image, finding, fix))
        elif result.splits[index] == split or given[index] is None or (carved and split == "validation"):
            result.splits[index] = split
        else:
            result.splits[index] = None


def _borrow(
    split: Split, families: list[list[int]], free: list[list[int]], pairs: Sequence[Pair], result: Assignment
) -> None:
    """Fills an empty split of a tiny set, with the `free` family that hashes nearest to it."""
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
