"""What LabelMe's converter for single files writes: a folder for each image, which numbers its classes anew."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import Annotation, MaskFile, RawMask
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import make_pair
from maskline.modules.data.pairing.listed import by_alphabet, number_labels
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.sources.tree import Tree
from maskline.modules.text_files import read_text

NAME = "labelme-folders"
RANK = Rank.DRAWN


@dataclass(frozen=True, slots=True)
class Renumbered(Annotation):
    path: str
    values: tuple[int, ...]  # by the number in the file

    def read(self, height: int, width: int) -> RawMask:
        numbers = MaskFile(self.path).read(height, width).values
        if not 0 <= numbers.min() <= numbers.max() < len(self.values):
            raise UnreadableError("has a value that the label_names.txt beside it has no line for")
        return RawMask(np.array(self.values, np.int32)[numbers])


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    files, names = set(tree.files), {}
    for table in tree.matching(r"label_names\.txt"):
        folder = posixpath.dirname(table)
        if {f"{folder}/img.png", f"{folder}/label.png"} <= files:
            names[folder] = [name.strip() for name in read_text(Path(tree.path(table))).split("\n") if name.strip()]
    if not names:
        return None
    values = {"_background_": 0}
    labels = sorted({name for labels in names.values() for name in labels} - set(values), key=by_alphabet)
    found = Discovery([], number_labels("LabelMe's label_names.txt files", labels, values))
    for folder, in_folder in names.items():
        mask = Renumbered(tree.path(f"{folder}/label.png"), tuple(values[name] for name in in_folder))
        found.pairs.append(make_pair(tree, f"{folder}/img.png", mask))
        found.used[tree.path(f"{folder}/label_names.txt")] = "class table"
    return found
