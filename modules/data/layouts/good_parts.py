"""Images of good parts, which need no masks: all of a folder in data.good, or else a folder such as good/ or OK/."""

from dataclasses import replace

from maskline.modules.config.data import GOOD_LAYOUT, LayoutSettings
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import make_pair
from maskline.modules.data.pairing.pairs import DEFECTS, Discovery
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.tree import Tree, quality_of, role_of
from maskline.modules.errors import InputError
from maskline.modules.wording import counted

NAME = GOOD_LAYOUT
RANK = Rank.UNLABELLED


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    # Masks that pair with nothing are a mistake to report, and no reason to learn from the good parts alone.
    masks = [folder for folder in tree.images if role_of(folder) == "mask"]
    if settings.layout:
        if wrong := [folder for folder in tree.images if folder in masks or quality_of(folder) == "bad"]:
            kind = "masks" if wrong[0] in masks else "defective parts"
            raise InputError(
                f"{tree.root} should hold only good parts, but the name of {wrong[0]}/ says that it holds {kind}.\n"
                "Give --good only the folder of good parts, and give labelled images with --data."
            )
        good = list(tree.images)
    else:
        good = [] if masks else [folder for folder in tree.images if quality_of(folder) == "good"]
    if not good:
        return None
    found = Discovery([], DEFECTS)
    for folder, images in tree.images.items():
        pairs = [replace(make_pair(tree, image, None), split=None) for image in images]
        if folder in good:
            found.pairs += pairs
            continue
        found.leave_out(pairs, "it has no mask")
        finding = f"{tree.path(folder)} is left out: it has {counted(len(pairs), 'image')}, and no masks."
        fix = "The model learns from the good parts alone. To learn from these too, draw masks for some of them."
        found.problems.append(Problem("folder not used", tree.path(folder), finding, fix, "warning"))
    return found
