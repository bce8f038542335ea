"""Finds a source's layout, and with it the pairs."""

import os
import posixpath
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from maskline.modules.cache import address_of
from maskline.modules.config.data import DataConfig, Source
from maskline.modules.data.authority import Authority, Claim, offer
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.rasters import SECOND_CHOICES
from maskline.modules.data.layouts import manifest
from maskline.modules.data.pairing.class_tables import chosen_table, find_class_table
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.pairing.split_lists import LIST_NAMES, apply_split_lists
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.fetching import TFDS_PREFIX, fetch, source_name
from maskline.modules.data.sources.folder_names import split_of
from maskline.modules.data.sources.tree import Tree, extension, fold, lies_in, list_files
from maskline.modules.data.survey.detection import detect
from maskline.modules.data.survey.name_problems import name_problems
from maskline.modules.errors import InputError
from maskline.modules.events import Listener, ignore
from maskline.modules.mounts import is_remote
from maskline.modules.wording import counted

_MOST_NAMES = 32  # for one folder; more are a tangle of links, and no layout


@dataclass
class FoundSource:
    settings: Source
    layout: str
    found: Discovery


def discover(config: DataConfig, listener: Listener = ignore) -> list[FoundSource]:
    return read_sources(fetch_sources(config, listener), config)


def fetch_sources(config: DataConfig, listener: Listener) -> list[tuple[Source, Path]]:
    """Each source's settings, and its folder on this machine."""
    places = []
    for given in config.sources:
        settings = config.settings_for(given)
        location = fetch(settings, listener)
        if settings.path.startswith(TFDS_PREFIX):  # there, these two settings named features
            settings = settings.model_copy(update={"images": None, "masks": None})
        elif location.is_file():  # a manifest or an annotation file
            location, settings = location.parent, settings.model_copy(update={"masks": location.name})
        places.append((_with_inner_paths(settings, location), location))
    return places


def read_sources(places: list[tuple[Source, Path]], config: DataConfig) -> list[FoundSource]:
    sources = []
    for index, (settings, location) in enumerate(places):
        layout, found = _read_folder(location, settings, config)
        if is_remote(settings.path):
            _require_fetched(found, location)
        if (pattern := settings.group_pattern) and not any(re.search(pattern, p.name) for p in found.pairs):
            examples = ", ".join(pair.name for pair in found.pairs[:3])
            raise InputError(
                f"data.group_pattern is {pattern}, which fits no image's path.\n"
                f"Write a regular expression for paths such as {examples}. Put ( ) around the group's name."
            )
        found.pairs = [_finish(pair, index, settings, config) for pair in found.pairs]
        sources.append(FoundSource(settings, layout, found))
    return sources


def _require_fetched(found: Discovery, root: Path) -> None:
    """Refuses a list that leads out of the folder that was fetched. What the cache holds there may be old."""
    for pair in found.pairs:
        for path in map(os.path.normpath, (pair.image, *(pair.mask.files() if pair.mask else ()))):
            if not path.startswith(f"{root}/") and address_of(Path(path)) != path:
                raise InputError(
                    f"{address_of(Path(path))} is listed, but lies outside {address_of(root)}.\n"
                    "Give --data a folder that holds the list and all its files, and name the list with data.masks."
                )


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
    layout, found = _detect_without_copies(tree, settings)
    if layout != manifest.NAME and not (settings.layout or settings.masks):
        found.problems += manifest.unused_tables(tree)
    # Classes stated by their values need no table, and so get round one that can't be read.
    stated = [codes.parse(text) for item in config.classes for text in item.value]
    if found.table is None and (not stated or None in stated):
        found.table = find_class_table(tree, settings)
    if found.table and os.path.isfile(found.table.origin) and not found.table.maybe_objects:
        found.used |= dict.fromkeys({found.table.origin, *found.table.copies} - found.used.keys(), "class table")
    if settings.class_table and not stated and tree.path(chosen_table(tree, settings)) not in found.used:
        raise InputError(
            f"data.class_table is {settings.class_table}, but the {layout} layout can't take classes from it.\n"
            "Remove the setting. To rename or merge classes, use data.classes."
        )
    if not any(pair.split for pair in found.pairs) and not found.listing:
        labels = {pair.mask.path for pair in found.pairs if pair.mask}
        apply_split_lists(tree, [file for file in tree.matching(LIST_NAMES) if tree.path(file) not in labels], found)
    _settle_unmasked(tree, found, found.unmasked, settings, found.unmasked_are_empty)
    _settle_unmasked(tree, found, found.unlabelled, settings, False)
    found.problems += list(name_problems(found, str(tree.root)))
    return layout, found


def _detect_without_copies(tree: Tree, settings: Source) -> tuple[str, Discovery]:
    """Files such as a.npy are often a cache of a.png. They are used only if they give more pairs."""
    usual = [file for file in tree.files if extension(file) not in SECOND_CHOICES]
    if len(usual) == len(tree.files):
        return detect(tree, settings)
    try:
        best = detect(Tree(tree.root, usual), settings)
    except InputError:
        return detect(tree, settings)
    with suppress(InputError):
        return max(best, detect(tree, settings), key=lambda reading: len(reading[1].pairs))
    return best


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


def _settle_unmasked(
    tree: Tree, found: Discovery, unmasked: list[Pair], settings: Source, empty_by_layout: bool
) -> None:
    """Keeps images with no label as clean only where the user or the layout says that they are."""
    # As in competitions. Even data.missing_masks=empty leaves these out: it answers a question about the others.
    withheld = [pair for pair in unmasked if split_of(pair.split or "") == "test"]
    if withheld and not empty_by_layout and all(split_of(pair.split or "") != "test" for pair in found.pairs):
        found.leave_out(withheld, "it has no mask")
        found.inferences.append(f"The {len(withheld)} test images have no masks at all, and are left out.")
        unmasked = [pair for pair in unmasked if split_of(pair.split or "") != "test"]
    if not unmasked:
        return
    lack, not_yet = (
        "shape" if unmasked[0].mask else "mask",
        offer("If they are not labelled yet", "data.missing_masks=skip"),
    )
    kept = f"Kept as all background: {counted(len(unmasked), 'image')} with no {lack}."
    policy = found.settle(
        Claim(Authority.SETTING, settings.missing_masks, kept if settings.missing_masks == "empty" else ""),
        Claim(Authority.CONVENTION, "empty" if empty_by_layout else None, f"{kept} {not_yet}"),
        Claim(Authority.GUESS, "error"),
    )
    if policy == "empty":
        found.pairs += unmasked
        return
    found.leave_out(unmasked, f"it has no {lack}")
    if policy == "skip":
        found.inferences.append(f"Left out: {counted(len(unmasked), 'image')} with no {lack}.")
    else:
        fix = f"{offer('If they show only background', 'data.missing_masks=empty')}\n{not_yet}"
        for image in (pair.image for pair in unmasked):
            finding = f"{image} has no {lack}.{tree.unread_twin(image)}"
            found.problems.append(Problem("image with no mask", image, finding, fix))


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
