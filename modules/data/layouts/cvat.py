"""CVAT's segmentation mask export: Pascal VOC's folders, with colours named in labelmap.txt."""

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import Rank
from maskline.modules.data.layouts.voc import read_voc_folders
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.sources.tree import Tree
from maskline.modules.errors import InputError

NAME = "cvat"
RANK = Rank.PUBLISHED


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    if not tree.matching(r"labelmap\.txt"):
        return None
    masks_only = all("segmentation" in folder.lower() for folder in tree.images)
    if tree.matching(r"segmentationclass/.+") and masks_only:
        raise InputError(
            f"{tree.root} is a CVAT export with masks but no images.\n"
            "Export it again with `Save images` on, or copy the images into JPEGImages/."
        )
    return read_voc_folders(tree, settings)  # labelmap.txt is found as any class table is
