"""MVTec AD: train/good/, test/<kind>/ and ground_truth/<kind>/, for one product or for several.

MVTec AD 2 has test_public/<kind>/ and test_public/ground_truth/<kind>/.
"""

import re
from dataclasses import replace

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.pairs import DEFECTS, Discovery, Pair
from maskline.modules.data.sources.tree import Tree, fold

NAME = "mvtec"
RANK = Rank.PUBLISHED

_FOLDER = re.compile(r"(.*/|)(train|validation|test|ground_truth)/([^/]+)")
_SECOND_SET = {"test_public/ground_truth/": "ground_truth/", "test_public/": "test/"}


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    names = ((re.sub("|".join(_SECOND_SET), lambda match: _SECOND_SET[match[0]], fold(f)), f) for f in tree.images)
    folders = {match.groups(): tree.images[folder] for name, folder in names if (match := _FOLDER.fullmatch(name))}
    if not any(part == "ground_truth" and (product, "test", kind) in folders for product, part, kind in folders):
        return None

    found = Discovery([], DEFECTS, unmasked_are_empty=True)
    for (product, part, kind), images in folders.items():
        if part != "ground_truth":
            masks = folders.get((product, "ground_truth", kind), []) if part == "test" else []
            pair_files(tree, images, masks, settings, found)
    found.pairs, found.unmasked = ([_by_kind(pair) for pair in pairs] for pairs in (found.pairs, found.unmasked))
    found.require_masks(lambda pair: pair.slices[0] not in ("kind=good", "kind=ok"), "it is not in a `good` folder")
    found.inferences.append(
        "MVTec's own training images have no defects to learn from, so Maskline makes its own splits. "
        "The scores can't be compared with published ones."
    )
    return found


def _by_kind(pair: Pair) -> Pair:
    *product, _, kind, _ = fold(pair.name).split("/")
    return replace(pair, split=None, slices=(f"kind={kind}", *(f"product={name}" for name in product[-1:])))
