"""DAGM 2007: Class1/Train/0001.PNG, with the masks of defective images in Class1/Train/Label/."""

import posixpath
from pathlib import Path

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.pairs import DEFECTS, Discovery
from maskline.modules.data.sources.tree import Tree, fold, split_of, stem
from maskline.modules.text_files import read_text

NAME = "dagm"
RANK = Rank.PUBLISHED


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    label_folders = {posixpath.dirname(f): f for f in tree.images if fold(posixpath.basename(f)) == "label"}
    masks = [file for folder in label_folders.values() for file in tree.images[folder]]
    listings = tree.matching(r"label/labels\.txt")
    in_splits = all(split_of(posixpath.basename(folder)) for folder in label_folders)
    if not masks or not all(fold(stem(mask)).endswith("_label") for mask in masks):
        return None
    if not (listings or in_splits) or not label_folders.keys() <= tree.images.keys():
        return None

    found = Discovery([], DEFECTS, unmasked_are_empty=True)
    labelled = {*label_folders, *(posixpath.dirname(posixpath.dirname(listing)) for listing in listings)}
    for folder, images in tree.images.items():
        if folder in labelled:
            pair_files(tree, images, tree.images.get(label_folders.get(folder, "/"), []), settings, found)
        elif split_of(posixpath.basename(folder)):
            found.unlabelled += pair_files(tree, images, [], settings).unmasked
    defective = set()
    for listing in listings:  # rows of: number, 1 if defective, file, ...
        rows = (line.split() for line in read_text(Path(tree.path(listing))).split("\n"))
        found.used[tree.path(listing)] = "list of defects"
        folder = posixpath.dirname(posixpath.dirname(listing))
        defective |= {tree.locate(row[2], folder) for row in rows if len(row) > 2 and row[1] == "1"}
    found.require_masks(lambda pair: pair.image in defective, "its Labels.txt lists it as defective")
    return found
