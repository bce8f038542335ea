"""CVAT's segmentation mask export: Pascal VOC's folders, with colours named in labelmap.txt."""

from contextlib import suppress
from pathlib import Path

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.rasters import UnreadableError, read_raster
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
    found = read_voc_folders(tree, settings)  # labelmap.txt is found as any class table is
    if found and settings.missing_masks != "empty":
        # CVAT writes a black mask for every image with no shape, whether or not anybody has looked at it.
        blank = {pair.image for pair in found.pairs if pair.mask and _is_black(pair.mask.path)}
        found.unlabelled += [pair for pair in found.pairs if pair.image in blank]
        found.pairs = [pair for pair in found.pairs if pair.image not in blank]
    return found


def _is_black(path: str) -> bool:
    with suppress(UnreadableError):  # the survey names the file
        return not read_raster(Path(path)).pixels.any()
    return False
