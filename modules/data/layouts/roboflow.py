"""Roboflow's mask export: train/, valid/ and test/, each with a.jpg, a_mask.png and _classes.csv."""

import posixpath

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.sources.tree import Tree, fold, stem

NAME = "roboflow"
RANK = Rank.PUBLISHED


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    if not any(posixpath.dirname(table) in tree.images for table in tree.matching(r"_classes\.csv")):
        return None
    found = Discovery([])  # _classes.csv is found as any class table is
    for files in tree.images.values():
        masks = {file for file in files if fold(stem(file)).endswith("_mask")}
        pair_files(tree, [file for file in files if file not in masks], sorted(masks), settings, found)
    return found if found.pairs else None
