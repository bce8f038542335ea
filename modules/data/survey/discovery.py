"""Reads each source into pairs, with their classes, splits and groups."""

import os
import posixpath
import re
import secrets
import shutil
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from maskline.modules.cache import address_of, cache_root
from maskline.modules.config.data import GOOD_LAYOUT, UNLABELLED, DataConfig, Source
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.rasters import FORMAT_NAMES
from maskline.modules.data.description import Slicing
from maskline.modules.data.labels.named_classes import as_mapping
from maskline.modules.data.layouts import Rank, all_layouts, manifest
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, Pair
from maskline.modules.data.pairing.split_lists import LIST_NAMES, apply_split_lists
from maskline.modules.data.pairing.tables import chosen_table, find_class_table
from maskline.modules.data.problems import Authority, Claim, Problem, offer
from maskline.modules.data.sources.fetching import TFDS_PREFIX, fetch, source_name
from maskline.modules.data.sources.tree import (
    TEXT_EXTENSIONS,
    Tree,
    extension,
    fold,
    lies_in,
    list_files,
    role_of,
    split_of,
)
from maskline.modules.data.survey.detection import detect_layout
from maskline.modules.data.survey.leftovers import require_no_orphans, unread_lists
from maskline.modules.data.survey.slicing import cut_into_slices
from maskline.modules.errors import InputError
from maskline.modules.events import Listener, ignore
from maskline.modules.files import copy_folder
from maskline.modules.mounts import is_remote
from maskline.modules.text_files import legacy_encoding
from maskline.modules.wording import counted

_MOST_NAMES = 32  # for one folder; more are a tangle of links, and no layout

SOURCES_FOLDER = "sources"  # in the workdir


@dataclass
class FoundSource:
    settings: Source
    layout: str
    found: Discovery


def discover(config: DataConfig, listener: Listener = ignore, slicing: Slicing | None = None) -> list[FoundSource]:
    return read_sources(fetch_sources(config, listener), config, slicing)


def fetch_sources(config: DataConfig, listener: Listener) -> list[tuple[Source, Path]]:
    """Fetches the sources. Gives each one's settings, and its folder on this machine."""
    places = []
    for given in config.sources_to_read:
        settings = config.settings_for(given)
        location = fetch(settings, listener)
        if settings.path.startswith(TFDS_PREFIX):  # there, these two settings named features
            settings = settings.model_copy(update={"images": None, "masks": None})
        elif location.is_file():  # a manifest or an annotation file
            location, settings = location.parent, settings.model_copy(update={"masks": location.name})
        places.append((_with_inner_paths(settings, location), location))
    return places


def read_sources(
    places: list[tuple[Source, Path]], config: DataConfig, slicing: Slicing | None = None
) -> list[FoundSource]:
    """Finds the pairs. `slicing` is that of the model which will be scored on them."""
    sources = []
    for index, (settings, location) in enumerate(places):
        layout, found = (
            _all_images(location) if settings.layout == UNLABELLED else _read_folder(location, settings, config)
        )
        if is_remote(settings.path):
            _require_fetched(found, location)
        if (
            layout != UNLABELLED
            and (pattern := settings.group_pattern)
            and not any(re.search(pattern, p.name) for p in found.pairs)
        ):
            examples = ", ".join(pair.name for pair in found.pairs[:3])
            raise InputError(
                f"data.group_pattern is {pattern}, which fits no image's path.\n"
                f"Write a regular expression for paths such as {examples}. Put ( ) around the group's name."
            )
        found.pairs = [_finish(pair, index, settings, config) for pair in found.pairs]
        sources.append(FoundSource(settings, layout, found))
    cut_into_slices([source.found for source in sources if source.layout != UNLABELLED], config, slicing)
    return sources


def _all_images(root: Path) -> tuple[str, Discovery]:
    tree = Tree(root)
    if not (images := [file for folder, files in tree.images.items() if role_of(folder) != "mask" for file in files]):
        raise InputError(f"{root} holds no images.\nGive --unlabelled a folder of {FORMAT_NAMES} files.")
    return UNLABELLED, Discovery([Pair(image, tree.path(image), None) for image in images])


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
    """Reads a folder. Where links reach a folder twice, a layout may need both names, as with images -> JPEGImages.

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
    """Says whether one file is the image of two pairs, or both an image and a mask."""
    real_folder = cache(os.path.realpath)

    def place(path: str) -> tuple[str, str]:
        return real_folder(os.path.dirname(path)), os.path.basename(path)

    images = {place(pair.image) for pair in found.pairs}
    return len(images) < len(found.pairs) or any(place(pair.mask.path) in images for pair in found.pairs if pair.mask)


def _read_tree(tree: Tree, settings: Source, config: DataConfig) -> tuple[str, Discovery]:
    whole, tree = tree, tree.without(settings.exclude) if settings.exclude else tree
    excluded = dict.fromkeys(map(whole.path, set(whole.files) - set(tree.files)), "data.exclude names it")
    tree = tree if settings.images or settings.masks else tree.unwrapped()
    layout, found = detect_layout(tree, settings)
    found.left_out |= excluded
    if layout != manifest.NAME and not (settings.layout or settings.masks):
        found.problems += manifest.unused_tables(tree)
    # Classes stated by their values need no table, and so get round one that can't be read.
    stated = [codes.parse(text) for item in config.classes for text in item.value]
    if (found.table is None or found.table.by_layout) and (not stated or None in stated):
        found.table = _overruling(find_class_table(tree, settings), found.table)
    if found.table and os.path.isfile(found.table.origin) and not found.table.maybe_objects:
        found.used |= dict.fromkeys({found.table.origin, *found.table.copies} - found.used.keys(), "class table")
    if settings.class_table and not stated and tree.path(chosen_table(tree, settings)) not in found.used:
        raise InputError(
            f"data.class_table is {settings.class_table}, but the {layout} layout can't take classes from it.\n"
            "Remove the setting. To rename or merge classes, use data.classes."
        )
    if not any(pair.split for pair in found.pairs) and not found.listing and layout != GOOD_LAYOUT:
        labels = {pair.mask.path for pair in found.pairs if pair.mask}
        apply_split_lists(tree, [file for file in tree.matching(LIST_NAMES) if tree.path(file) not in labels], found)
    if not (settings.missing_masks or found.unmasked_are_empty):
        _keep_good_parts(found)
    _settle_unmasked(tree, found, found.unmasked, settings, found.unmasked_are_empty)
    _settle_unmasked(tree, found, found.unlabelled, settings, False)
    found.problems += list(name_problems(found, str(tree.root)))
    is_whole = found.listing or all_layouts()[layout].RANK in (Rank.STATED, Rank.PUBLISHED, Rank.UNLABELLED)
    has_splits = config.resplit or settings.split or any(pair.split for pair in found.pairs)
    if not (is_whole or has_splits or _errors(found)) and (question := unread_lists(tree, found)):
        found.questions.append(question)
    return layout, found


def _overruling(stated: ClassTable | None, usual: ClassTable | None) -> ClassTable | None:
    """A file's classes overrule those that the layout usually has, unless it only lists those again."""
    if not (stated and usual):
        return stated or usual
    known = {fold(entry.name) for entry in usual.entries}
    return usual if 2 * sum(fold(entry.name) in known for entry in stated.entries) > len(stated.entries) else stated


def _with_inner_paths(settings: Source, root: Path) -> Source:
    """Makes the settings' folders relative to the source. They may be given in full, or from the current folder."""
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


def _keep_good_parts(found: Discovery) -> None:
    """Keeps the images that have no mask and lie in a folder such as good/ or OK/."""
    by_quality = defaultdict(list)
    for pair in found.unmasked:
        by_quality[pair.is_in_good_folder].append(pair)
    if good := by_quality[True]:
        found.pairs, found.unmasked = found.pairs + good, by_quality[False]
        folder = posixpath.dirname(good[0].name)
        found.inferences.append(f"Kept as good parts: {counted(len(good), 'image')} with no mask, as in {folder}/.")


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
        if lost := [pair for pair in unmasked if not (pair.mask or pair.is_in_good_folder)]:
            require_no_orphans(found, lost)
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


def name_problems(found: Discovery, place: str) -> Iterator[Problem]:
    yield from _similar_labels(found, place)
    yield from _legacy_text(found)


def _similar_labels(found: Discovery, place: str) -> Iterator[Problem]:
    if not (found.table and found.table.shapes):
        return
    series = defaultdict(list)
    for name in dict.fromkeys(entry.name for entry in found.table.entries if entry.name != "__ignore__"):
        series[re.sub(r"(?<=[^\W\d_])[-_ ]?\d+$|(?<=\w)[.,;:]+$", "", unicodedata.normalize("NFKC", name))].append(name)
    if alike := next((names for names in series.values() if len(names) > 1), None):
        finding = f"The labels {', '.join(alike[:3])} are nearly the same, but each is read as a class of its own."
        merged = as_mapping({names[0] if len(names) == 1 else stem: names for stem, names in series.items()})
        fix = offer("If they are one class, as where numbers count objects", f"data.classes={merged}")
        yield Problem("similar labels", place, finding, fix, "warning")


def _legacy_text(found: Discovery) -> Iterator[Problem]:
    """Bytes alone can't tell one code page from another, but a person sees at once if a word is garbled."""
    names = [entry.name for entry in found.table.entries] if found.table else []
    names += [text for pair in found.pairs for text in (pair.group or "", *pair.slices)]
    files = [problem.file for problem in found.problems if problem.kind == "unreadable file"]
    if not all(
        text.isascii() and text.isprintable() for text in (*names, *(problem.finding for problem in found.problems))
    ):
        files += [*found.used, *(pair.mask.path for pair in found.pairs if pair.mask)]
    for path in dict.fromkeys(files):
        is_guessed = extension(path) in TEXT_EXTENSIONS and extension(path) != "xml"  # which states its own
        if is_guessed and os.access(path, os.R_OK) and (legacy := legacy_encoding(Path(path))):
            finding = "{} is not in UTF-8. It is read as {}, which gives words such as {}.".format(path, *legacy)
            fix = "If that looks wrong, the file has another encoding, such as GBK or Shift-JIS. Save it as UTF-8."
            yield Problem("text encoding", path, finding, fix, "warning")


@contextmanager
def discovered_for_workers(
    config: DataConfig, shared: str | None, listener: Listener, slicing: Slicing | None = None
) -> Iterator[list[FoundSource]]:
    """Finds the pairs. With a `shared` folder, they are read from copies there, which last until the block ends."""
    if shared is None:
        yield discover(config, listener, slicing)
        return
    home, cache = Path(shared, secrets.token_hex(4)), cache_root()

    def copy_of(folder: Path) -> Path:
        if not folder.is_relative_to(cache):
            return folder
        if not (copy := home / folder.relative_to(cache)).exists():
            copy_folder(folder, copy)
        return copy

    def with_shared_image(pair: Pair) -> Pair:
        """Copies an image that was inside its annotation file to the shared folder, from its own folder in the
        cache."""
        image = Path(pair.image)
        is_embedded = image.is_relative_to(cache) and not image.is_relative_to(home)
        return replace(pair, image=str(copy_of(image.parent) / image.name)) if is_embedded else pair

    try:
        sources = read_sources(
            [(source, copy_of(folder)) for source, folder in fetch_sources(config, listener)], config, slicing
        )
        for source in sources:
            source.found.pairs = list(map(with_shared_image, source.found.pairs))
        yield sources
    finally:
        shutil.rmtree(home, ignore_errors=True)
