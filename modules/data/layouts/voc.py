"""Pascal VOC: JPEGImages/, SegmentationClass/, and lists of the splits in ImageSets/Segmentation/."""

import re

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.pairs import ClassTable, Discovery
from maskline.modules.data.pairing.split_lists import apply_split_lists
from maskline.modules.data.pairing.tables import find_class_table, numbered
from maskline.modules.data.sources.tree import Tree, fold

NAME = "voc"
RANK = Rank.PUBLISHED

_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    if tree.matching(r"labelmap\.txt") and settings.layout != NAME:
        return None  # CVAT's variant
    found = read_voc_folders(tree, settings)
    # Many tools borrow the layout, so the challenge's names go only with its own file names.
    if found and all(re.search(r"/20(0[7-9]|1[0-2])_\d{6}\.jpg$", pair.name) for pair in found.pairs):
        found.table = find_class_table(tree, settings) or ClassTable("Pascal VOC", tuple(numbered(_CLASSES.split())))
    return found


def read_voc_folders(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    def below(*names: str) -> dict[str, list[str]]:
        """Gives the files of the first of these folders that exists, by the rest of their folder's path."""
        for name in names:
            parts = {f: f"/{fold(f)}/".partition(f"/{name}/") for f in tree.images}
            if inside := {before + "/" + after: tree.images[f] for f, (before, hit, after) in parts.items() if hit}:
                return inside
        return {}

    images = below("jpegimages", "images")
    masks = below(
        *([fold(settings.masks).strip("/")] if settings.masks else ["segmentationclass", "segmentationclasspng"])
    )
    if not images.keys() & masks.keys() or not (below("jpegimages") or below("segmentationclass")):
        return None
    found = Discovery([])
    for folder in sorted(images.keys() | masks.keys()):
        pair_files(tree, images.get(folder, []), masks.get(folder, []), settings, found)
    apply_split_lists(tree, tree.matching(r"imagesets/segmentation/[^/]+\.txt"), found)
    return found
