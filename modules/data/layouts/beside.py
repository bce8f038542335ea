"""Masks beside their images, told apart by a suffix (a_mask.png) or by the extension (a.jpg, a.png)."""

import re
from collections import defaultdict
from pathlib import Path

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import looks_like_mask
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import (
    has_letter_mark,
    has_mask_mark,
    loose_image_key,
    loose_mask_key,
    pair_files,
)
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.sources.tree import Tree, extension, fold, lies_in, role_of, stem

NAME = "beside"
RANK = Rank.GENERAL


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    wanted = settings.images or settings.masks
    folders = {f: files for f, files in tree.images.items() if not wanted or lies_in(f, wanted)}
    masks = {folder: _masks_among(tree, files, settings) for folder, files in folders.items()}
    found = Discovery([])
    for folder, files in folders.items():
        if masks[folder] or role_of(folder) != "mask":
            images = [file for file in files if file not in masks[folder]]
            if settings.mask_pattern and not settings.image_pattern:  # such as another annotator's masks
                images = [file for file in images if not has_mask_mark(file)]
            pair_files(tree, images, sorted(masks[folder]), settings, found)
    # One chance match among parallel folders is not this layout.
    elsewhere = sum(len(files) for f, files in folders.items() if not masks[f] and role_of(f) == "mask")
    if not any(masks.values()) or not (found.pairs or found.problems) or elsewhere > 2 * len(found.pairs):
        return None
    for pair in found.pairs[:1]:
        assert pair.mask
        found.inferences.append(
            f"Masks lie beside their images, as {Path(pair.mask.path).name} beside {Path(pair.image).name}."
        )
    return found


def _masks_among(tree: Tree, files: list[str], settings: LayoutSettings) -> set[str]:
    def fitting(pattern: str) -> set[str]:
        return {file for file in files if re.search(pattern, Path(file).name, re.IGNORECASE)}

    if settings.mask_pattern or settings.image_pattern:
        masks = (
            fitting(settings.mask_pattern)
            if settings.mask_pattern
            else set(files) - fitting(settings.image_pattern or "")
        )
        return masks if len(masks) < len(files) else set()

    marked = set(filter(has_mask_mark, files))
    for masks in ({file for file in marked if not has_letter_mark(file)}, marked):
        if {*map(loose_mask_key, masks)} & {loose_image_key(file) for file in files if file not in masks}:
            return masks
    return _by_extension(tree, files)


def _by_extension(tree: Tree, files: list[str]) -> set[str]:
    twins = defaultdict(list)
    for file in files:
        twins[fold(stem(file))].append(file)
    samples = [group for group in twins.values() if len({*map(extension, group)}) == 2 == len(group)]
    if 2 * len(samples) < len(files) / 4:
        return set()
    # Names can't say which is the mask, so a few pairs are opened. JPEG only breaks a tie.
    votes: dict[str, float] = defaultdict(float)
    for file in (file for group in samples[:5] for file in group):
        votes[extension(file)] += (
            looks_like_mask(Path(tree.path(file)))
            + 0.4 * (extension(file) == "png")
            - 0.4 * extension(file).startswith("j")
        )
    if not votes or max(votes.values()) < min(5, len(samples)) or len(set(votes.values())) == 1:
        return set()
    return {file for file in files if extension(file) == max(votes, key=votes.__getitem__)}
