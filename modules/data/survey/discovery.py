"""Finds a source's layout, and with it the pairs."""

import os
import posixpath
import re
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path

from maskline.modules.config.data import DataConfig, Source
from maskline.modules.data.decoding import codes
from maskline.modules.data.layouts import all_layouts, manifest
from maskline.modules.data.pairing.class_tables import find_class_table
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.pairing.split_lists import apply_split_lists
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.fetching import TFDS_PREFIX, fetch, source_name
from maskline.modules.data.sources.folder_names import split_of
from maskline.modules.data.sources.tree import Tree, fold, lies_in, list_files
from maskline.modules.errors import InputError, suggestion
from maskline.modules.events import Listener, ignore
from maskline.modules.wording import counted

_MOST_NAMES = 32  # for one folder; more are a tangle of links, and no layout


@dataclass
class FoundSource:
    settings: Source
    layout: str
    found: Discovery


def discover(config: DataConfig, listener: Listener = ignore) -> list[FoundSource]:
    sources = []
    for index, given in enumerate(config.sources):
        settings = config.settings_for(given)
        location = fetch(settings, listener)
        if settings.path.startswith(TFDS_PREFIX):  # there, these two settings named features
            settings = settings.model_copy(update={"images": None, "masks": None})
        elif location.is_file():  # a manifest or an annotation file
            location, settings = location.parent, settings.model_copy(update={"masks": location.name})
        settings = _with_inner_paths(settings, location)
        layout, found = _read_folder(location, settings, config)
        if (pattern := settings.group_pattern) and not any(re.search(pattern, p.name) for p in found.pairs):
            examples = ", ".join(pair.name for pair in found.pairs[:3])
            raise InputError(
                f"data.group_pattern is {pattern}, which fits no image's path.\n"
                f"Write a regular expression for paths such as {examples}. Put ( ) around the group's name."
            )
        found.pairs = [_finish(pair, index, settings, config) for pair in found.pairs]
        sources.append(FoundSource(settings, layout, found))
    return sources


def _read_folder(root: Path, settings: Source, config: DataConfig) -> tuple[str, Discovery]:
    """Where links reach a folder again, a layout or a list may need their names, as with images -> JPEGImages.

    So those names are used, unless they give an image twice or cause errors.
    """
    tree = Tree(root)
    if not tree.repeats:
        return _read_tree(tree, settings, config)
    linked = None
    with suppress(InputError):
        files, incomplete = list_files(root, _MOST_NAMES)
        linked = None if incomplete else _read_tree(Tree(root, files), settings, config)
    if linked is None or _has_repeats(linked[1]):
        return _read_tree(tree, settings, config)
    with suppress(InputError):
        if _errors(linked[1]) and _errors((once := _read_tree(tree, settings, config))[1]) < _errors(linked[1]):
            return once
    return linked


def _errors(found: Discovery) -> int:
    return sum(problem.severity == "error" for problem in found.problems)


def _has_repeats(found: Discovery) -> bool:
    """Whether one file is the image of two pairs, or both an image and a mask."""
    real_folder = cache(os.path.realpath)

    def place(path: str) -> tuple[str, str]:
        return real_folder(os.path.dirname(path)), os.path.basename(path)

    images = {place(pair.image) for pair in found.pairs}
    return len(images) < len(found.pairs) or any(place(pair.mask.path) in images for pair in found.pairs if pair.mask)


def _read_tree(tree: Tree, settings: Source, config: DataConfig) -> tuple[str, Discovery]:
    tree = tree if settings.images or settings.masks else tree.unwrapped()
    layout, found = _detect(tree, settings)
    if layout != manifest.NAME and not (settings.layout or settings.masks):
        found.problems += manifest.unused_tables(tree)
    # Classes stated by their values need no table, and so get round one that can't be read.
    stated = [codes.parse(text) for item in config.classes for text in item.value]
    if found.table is None and (not stated or None in stated):
        found.table = find_class_table(tree)
    if not any(pair.split for pair in found.pairs) and not found.listing:
        apply_split_lists(tree, tree.matching(r"(autosplit_)?(trainval|train|val|valid|validation|test)\.txt"), found)
    by_layout = "empty" if found.unmasked_are_empty else "error"
    _settle_unmasked(found, found.unmasked, settings.missing_masks or by_layout)
    _settle_unmasked(found, found.unlabelled, settings.missing_masks or "error")
    return layout, found


def _with_inner_paths(settings: Source, root: Path) -> Source:
    """Folders may also be given in full, or from the current folder."""
    inner = {}
    for key in ("images", "masks"):
        given = getattr(settings, key)
        if given and os.path.exists(given) and (os.path.isabs(given) or not (root / given).exists()):
            inner[key] = os.path.relpath(given, root)
            if inner[key].startswith(".."):
                raise InputError(
                    f"data.{key} is {given}, which is outside {root}.\n"
                    "As the data, give a folder that holds both the images and the masks."
                )
    return settings.model_copy(update=inner)


def _detect(tree: Tree, settings: Source) -> tuple[str, Discovery]:
    if not tree.files:
        raise InputError(f"{tree.root} is empty.\nPut images in an images/ folder there, and masks in masks/.")
    for key in ("images", "masks"):
        wanted = getattr(settings, key)
        places = {posixpath.dirname(file) for file in tree.files} if wanted else set()
        if wanted and not any(lies_in(path, wanted) for path in (*places, *tree.files)):
            hint = suggestion(wanted, sorted(places - {""})[:50])
            raise InputError(f"data.{key} is {wanted}, but {tree.root} has no such folder or file.\n{hint}")

    layouts = all_layouts()
    if settings.layout:
        if fold(settings.layout) not in layouts:
            raise InputError(
                f"data.layout is {settings.layout}, which is not a known layout. {suggestion(settings.layout, layouts)}"
            )
        layouts = {fold(settings.layout): layouts[fold(settings.layout)]}
    names = sorted(layouts, key=lambda name: layouts[name].RANK)
    for _, rivals in groupby(names, key=lambda name: layouts[name].RANK):
        tried = {name: layouts[name].discover(tree, settings) for name in rivals}
        matches = {name: found for name, found in tried.items() if found and _honours(found, tree, settings)}
        if len(matches) > 1:
            choices = "\n".join(
                f"For {name} ({len(found.pairs)} pairs), use --set data.layout={name}"
                for name, found in matches.items()
            )
            raise InputError(f"{tree.root} can be read in more than one layout. Choose one.\n{choices}")
        if matches:
            return matches.popitem()

    counts = Counter({folder or ".": len(files) for folder, files in tree.images.items()})
    seen = ", ".join(f"{count} in {folder}/" for folder, count in counts.most_common(4))
    kind = f"in the {settings.layout} layout" if settings.layout else "of image and mask"
    raise InputError(
        f"{tree.root} has no pairs {kind} (image files: {seen or 'none'}).\n"
        "Put the images in images/, and masks of the same names in masks/.\n"
        "If the folders have other names, give them with data.images and data.masks.\n"
        "If the files' names differ, say how they match with data.image_pattern and data.mask_pattern."
    )


def _honours(found: Discovery, tree: Tree, settings: Source) -> bool:
    """A layout that takes its masks from elsewhere than data.masks is not the one meant."""
    if not settings.masks or settings.layout or found.listing:
        return True
    paths = (pair.mask.path.removeprefix(tree.path("")) for pair in found.pairs if pair.mask)
    return all(lies_in(path, settings.masks) or settings.masks == "." for path in paths)


def _settle_unmasked(found: Discovery, unmasked: list[Pair], policy: str) -> None:
    labelled = {split_of(pair.split or "") for pair in found.pairs}
    withheld = [pair for pair in unmasked if split_of(pair.split or "") == "test" and "test" not in labelled]
    if withheld and policy != "empty":  # as in competitions
        found.inferences.append(f"The {len(withheld)} test images have no masks at all, and are left out.")
        unmasked = [pair for pair in unmasked if split_of(pair.split or "") != "test"]
    if unmasked and policy == "empty":
        found.pairs += unmasked
        found.inferences.append(f"Kept as all background: {counted(len(unmasked), 'image')} with no mask.")
    elif unmasked and policy == "skip":
        found.inferences.append(f"Left out: {counted(len(unmasked), 'image')} with no mask.")
    else:
        fix = (
            "If they show only background, use --set data.missing_masks=empty\n"
            "If they are not labelled yet, use --set data.missing_masks=skip"
        )
        found.problems += [Problem("image with no mask", p.image, f"{p.image} has no mask.", fix) for p in unmasked]


def _finish(pair: Pair, index: int, settings: Source, config: DataConfig) -> Pair:
    group = pair.group
    if group is None and ".rf." in pair.name:  # Roboflow's augmented copies of one picture
        group = f"{'' if config.resplit else pair.split or ''}/{posixpath.basename(pair.name).partition('.rf.')[0]}"
    if settings.group_pattern and (match := re.search(settings.group_pattern, pair.name)):
        group = match[1] or group
    folder = posixpath.dirname(pair.name)
    own_word = fold(pair.split or "")
    stated = [split for name, split in config.splits.items() if fold(name) == own_word or lies_in(folder, name)]
    split = settings.split or next(iter(stated), None) or (None if config.resplit else pair.split)
    slices = (f"source={source_name(settings)}", f"folder={folder or '.'}", *pair.slices)
    return replace(pair, source=index, group=group, split=split, slices=tuple(map(sys.intern, slices)))
