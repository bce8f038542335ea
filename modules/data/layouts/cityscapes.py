"""Cityscapes: leftImg8bit/<split>/<city>/ and gtFine/<split>/<city>/, with the benchmark's 19 classes."""

import re
from dataclasses import replace

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, Pair, TableEntry
from maskline.modules.data.sources.tree import Tree

NAME = "cityscapes"
RANK = Rank.PUBLISHED

_NAMES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
_TABLE = ClassTable(
    "the Cityscapes benchmark",
    tuple(TableEntry(_NAMES.get(value, "void"), value, ignored=value not in _NAMES) for value in range(34)),
    by_layout=True,
)
_TRAIN_IDS = ClassTable(
    "the Cityscapes benchmark's training ids",
    (*(TableEntry(name, value) for value, name in enumerate(_NAMES.values())), TableEntry("void", 255, ignored=True)),
    by_layout=True,
)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    own_classes = bool(tree.matching(r"label_colors\.txt"))  # CVAT writes this layout too
    kinds = {"color": None} if own_classes else {"labelIds": _TABLE, "labelTrainIds": _TRAIN_IDS}
    images = tree.matching(r"[^/]+_leftImg8bit\.\w+")
    choices = (
        (tree.matching(rf"[^/]+_gt{quality}_{kind}\.png"), kinds[kind])
        for kind in kinds
        for quality in ("Fine", "Coarse")
    )
    masks, table = next((choice for choice in choices if images and choice[0]), ([], None))
    if not images or not masks:
        return None
    patterns = {"image_pattern": r"(.+)_leftImg8bit\.", "mask_pattern": r"(.+)_gt(?:Fine|Coarse)_"}
    found = pair_files(tree, images, masks, LayoutSettings(**patterns), Discovery([], table))
    found.pairs = [_by_sequence(pair) for pair in found.pairs]
    tests = [pair for pair in found.pairs if pair.split == "test"]
    if tests and table and all(_is_withheld(pair, table) for pair in tests[:5]):
        found.leave_out(tests, "Cityscapes doesn't publish its labels")
        found.pairs = [pair for pair in found.pairs if pair.split != "test"]
        found.inferences.append(
            f"The {len(tests)} test images are left out, because Cityscapes doesn't publish their labels."
        )
    return found


def _by_sequence(pair: Pair) -> Pair:
    named = re.search(r"([^/_]+)_(\d{6})_\d{6}_[^/]+$", pair.name)  # city, sequence, frame
    if not named:
        return pair
    return replace(pair, group=f"{pair.split}/{named[1]}_{named[2]}", slices=(f"city={named[1]}",))


def _is_withheld(pair: Pair, table: ClassTable) -> bool:
    """Says whether a mask is one of the published test masks, which mark only the car's bonnet and the image's
    border."""
    try:
        ignored = [entry.value or 0 for entry in table.entries if entry.ignored]
        return pair.mask is not None and bool(np.isin(pair.mask.read(0, 0).values, ignored).all())
    except UnreadableError:
        return False
