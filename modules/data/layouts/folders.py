"""Images and masks in parallel folders, with or without split folders."""

import posixpath
from collections import Counter
from pathlib import Path

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.authority import Question
from maskline.modules.data.decoding.masks import looks_like_mask
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_folder import FolderMatcher, Keys, linked_groups
from maskline.modules.data.pairing.by_name import make_pair, pair_files, rules_for
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.folder_names import role_of
from maskline.modules.data.sources.tree import Tree, lies_in

NAME = "folders"
RANK = Rank.GENERAL


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    return read_folders(tree, settings, Discovery([]))


def read_folders(tree: Tree, settings: LayoutSettings, found: Discovery) -> Discovery | None:
    image_key, mask_key = rules_for(settings)[-1]
    roles = {folder: _role(tree, folder, settings) for folder in tree.images}
    images: Keys = {f: {*filter(None, map(image_key, tree.images[f]))} for f in roles if roles[f] == "image"}
    names = set() if settings.mask_pattern else set().union(*images.values())

    def key(mask: str) -> str | None:  # an image's own name may look marked, as in eye_L or mask_01
        return own if (own := image_key(mask)) in names else mask_key(mask)

    masks: Keys = {f: {*filter(None, map(key, tree.images[f]))} for f in roles if roles[f] == "mask"}
    partners = FolderMatcher(images, masks).partners()
    if not partners:
        return None

    clusters = linked_groups(partners)
    for image_folders, mask_folders in clusters:
        _ask_if_rivals(tree, mask_folders, masks, "masks")
        _ask_if_rivals(tree, image_folders, images, "images")
        files = [[file for f in folders for file in tree.images[f]] for folders in (image_folders, mask_folders)]
        pair_files(tree, files[0], files[1], settings, found)
    for image_folders, mask_folders in clusters[:3]:
        found.inferences.append(f"Images in {image_folders[0] or '.'}/ pair with masks in {mask_folders[0]}/.")

    paired = {folder for cluster in clusters for folders in cluster for folder in folders}
    paired_keys = set().union(*(images[folder] for folder in images.keys() & paired))
    parents = {posixpath.dirname(folder) for folder in images.keys() & paired} - {""}
    for folder in sorted(roles.keys() - paired):
        kin = posixpath.dirname(folder) in parents  # a sibling, as parts/good is of parts/cracked
        other_view = not kin and folder in images and images[folder] <= paired_keys
        if folder in images and not other_view and (kin or role_of(folder) == "image"):
            found.unmasked += [make_pair(tree, image, None) for image in tree.images[folder]]
        elif roles[folder]:
            path = tree.path(folder)
            finding = f"{path} is left out: its {len(tree.images[folder])} image files pair with nothing."
            fix = "If they belong to the data, name the folders with data.images and data.masks."
            found.problems.append(Problem("folder not used", path, finding, fix, "warning"))
    return found


def _role(tree: Tree, folder: str, settings: LayoutSettings) -> str | None:
    if settings.masks and lies_in(folder, settings.masks):
        return "mask"
    if settings.images and lies_in(folder, settings.images) and (settings.masks or role_of(folder) != "mask"):
        return "image"
    role = role_of(folder)
    if role is None:  # a name such as `vessels` says nothing, so look inside
        role = "mask" if all(looks_like_mask(Path(tree.path(f))) for f in tree.images[folder][:3]) else "image"
    return None if (settings.masks if role == "mask" else settings.images) else role


def _ask_if_rivals(tree: Tree, folders: list[str], keys: Keys, setting: str) -> None:
    holders = Counter(key for folder in folders for key in keys[folder])
    rivals = [f for f in folders if 2 * sum(holders[key] > 1 for key in keys[f]) > len(keys[f])]
    if len(rivals) < 2:
        return
    # Without the part in common, the setting holds for every split.
    common = posixpath.commonpath(rivals)
    names = [posixpath.relpath(folder, common or ".") if folder != common else folder for folder in rivals]
    answers = {f"For {name}": f"data.{setting}={name}" for name in names}
    answers |= {"If each holds the masks of one class": "data.layout=class-masks"} if setting == "masks" else {}
    raise Question(f"In {tree.path(common)}, {' and '.join(names)} could each be the {setting}.", answers).error()
