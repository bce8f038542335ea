"""Cityscapes: leftImg8bit/<split>/<city>/ and gtFine/<split>/<city>/, with the benchmark's 19 classes."""

import re
from dataclasses import replace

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
)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    own_classes = bool(tree.matching(r"label_colors\.txt"))  # CVAT writes this layout too
    kind = "color" if own_classes else "labelIds"
    images = tree.matching(r"[^/]+_leftImg8bit\.\w+")
    masks = tree.matching(rf"[^/]+_gtFine_{kind}\.png") or tree.matching(rf"[^/]+_gtCoarse_{kind}\.png")
    if not images or not masks:
        return None
    patterns = {"image_pattern": r"(.+)_leftImg8bit\.", "mask_pattern": r"(.+)_gt(?:Fine|Coarse)_"}
    found = pair_files(tree, images, masks, LayoutSettings(**patterns), Discovery([], None if own_classes else _TABLE))
    found.pairs = [_by_sequence(pair) for pair in found.pairs]
    tests = [pair for pair in found.pairs if pair.split == "test"]
    if tests and not own_classes and all(map(_is_withheld, tests[:5])):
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


def _is_withheld(pair: Pair) -> bool:
    """The published test masks mark only the car's bonnet and the image's border."""
    try:
        return pair.mask is not None and int(pair.mask.read(0, 0).values.max()) < min(_NAMES)
    except UnreadableError:
        return False
