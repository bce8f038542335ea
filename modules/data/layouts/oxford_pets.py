"""Oxford-IIIT Pet: images/, annotations/trimaps/, and lists of the splits in annotations/."""

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.pairing.split_lists import apply_split_lists
from maskline.modules.data.sources.tree import Tree, fold

NAME = "oxford-pets"
RANK = Rank.PUBLISHED

TRIMAP = ClassTable(
    "the Oxford Pets layout", (TableEntry("pet", 1), TableEntry("background", 2), TableEntry("outline", 3))
)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    folders = {fold(folder): files for folder, files in tree.images.items()}
    # Unpacking each archive into a folder of its own name doubles that name.
    images = folders.get("images") or folders.get("images/images")
    masks = folders.get("annotations/trimaps") or folders.get("annotations/annotations/trimaps")
    if not images or not masks:
        return None
    found = pair_files(tree, images, masks, settings, Discovery([], TRIMAP))
    apply_split_lists(tree, tree.matching(r"annotations/(trainval|train|val|test)\.txt"), found)
    return found
