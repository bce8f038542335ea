"""Several masks for one image, each of one class or one object: masks/crack/a.png, a_crack.png or a/masks/1.png."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import Annotation, RawMask, as_mask, looks_like_mask
from maskline.modules.data.decoding.polygons import area, painted, runs_of, smaller_on_top, union
from maskline.modules.data.decoding.rasters import UnreadableError, read_raster
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import (
    ORPHAN,
    endings_after_images,
    has_letter_mark,
    has_mask_mark,
    loose_image_key,
    loose_mask_key,
    make_pair,
)
from maskline.modules.data.pairing.listed import by_alphabet, number_labels
from maskline.modules.data.pairing.pairs import ClassTable, Discovery
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.tree import (
    Tree,
    lies_in,
    role_of,
    spelled,
    split_of,
    stem,
    words_without_splits,
)

NAME = "class-masks"
RANK = Rank.MERGED

_MOST_NUMBERED_CLASSES = 32
_MOST_OVERLAP = 0.3  # two annotators, or a field of view and what is in it, overlap far more
Owners = dict[str, tuple[str, str]]  # by mask: its image, and the rest of its own name


@dataclass(frozen=True, slots=True)
class MaskFiles(Annotation):
    path: str
    parts: tuple[tuple[int, str], ...]  # value, path

    def read(self, height: int, width: int) -> RawMask:
        regions = []
        for value, path in self.parts:
            try:
                if (inside := _inside(path)).shape != (height, width):
                    raise UnreadableError(f"is {inside.shape[1]}x{inside.shape[0]}, but its image is {width}x{height}")
            except UnreadableError as error:
                raise error if path == self.path else UnreadableError(f"goes with {path}, which {error}") from None
            regions.append((value, runs_of(inside, height, width)))
        return painted(smaller_on_top(regions), height, width, may_hold_several=True)

    def files(self) -> tuple[str, ...]:
        return tuple(path for _, path in self.parts)


def _inside(path: str) -> np.ndarray:  # -> [height, width] bool
    mask = as_mask(read_raster(Path(path)))
    values = mask.values if mask.palette is None else mask.palette[mask.values]
    if 2 < len(np.unique(values)) <= 16 and not mask.lossy:  # soft edges have more
        raise UnreadableError("has several values, but a mask of one class or object has only two")
    return values > (127 if mask.lossy else values.max() // 2)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    stated = settings.layout is not None
    if (settings.mask_pattern or settings.image_pattern) and not stated:
        return None
    images, masks = _images_and_masks(tree, settings)
    masks = [mask for mask in masks if re.search(settings.mask_pattern or "", posixpath.basename(mask), re.IGNORECASE)]
    owners = _owners(images, masks) if len(masks) > 1 else {}
    by_image = defaultdict(list)
    for mask, (image, _) in owners.items():
        by_image[image].append(mask)
    several = [masks for masks in by_image.values() if len(masks) > 1]
    # A few masks whose images are gone, such as a_flipped.png beside a.png, are not this layout.
    meant = 5 * len(several) > max(5, len(by_image)) or any(
        len({*map(loose_mask_key, masks)}) < len(masks) for masks in several
    )
    if not owners or not (stated or (meant and _are_parts(tree, several[:: 1 + len(several) // 8]))):
        return None

    found, names = Discovery([]), {mask: _name(mask, *owner) for mask, owner in owners.items()}
    values = _number(names, found)
    for image in images:
        if parts := tuple((values[mask], tree.path(mask)) for mask in by_image.get(image, ())):
            found.pairs.append(make_pair(tree, image, MaskFiles(parts[0][1], parts)))
        else:
            found.unmasked.append(make_pair(tree, image, None))
    for path in (tree.path(mask) for mask in masks if mask not in owners):
        finding = f"{path} has no image, and is left out."
        found.problems.append(Problem(ORPHAN, path, finding, "Add the image.", "warning"))
    example = " and ".join(max(by_image.values(), key=len)[:2])
    found.inferences.append(
        f"Each image's mask files are merged into one mask, such as {example}. "
        "To use only one kind, set data.masks or data.mask_pattern."
    )
    return found


def _images_and_masks(tree: Tree, settings: LayoutSettings) -> tuple[list[str], list[str]]:
    roles, images, masks = {folder: role_of(folder) for folder in tree.images}, list[str](), list[str]()
    for folder, files in tree.images.items():
        named = lies_in(folder, settings.images) if settings.images else roles[folder] == "image"
        is_masks = roles[folder] == "mask" or (not named and bool(settings.images or "image" in roles.values()))
        if lies_in(folder, settings.masks) if settings.masks else is_masks:
            masks += files
        elif not is_masks:
            # Beside a_RAW.jpg, a_CRACK.png needs no mark of its own.
            beside = {file for (_, mark), found in endings_after_images(files).items() if mark for file in found}
            for file in files:
                is_mask = file in beside or (has_mask_mark(file) and not has_letter_mark(file))
                (masks if is_mask and not settings.masks else images).append(file)
    return images, masks


def _owners(images: list[str], masks: list[str]) -> Owners:
    """Finds each mask's image by the one rule that fits the most masks, so that a chance likeness of names decides
    nothing."""

    def only(key: Callable[[str], Iterable[object]]) -> dict[object, str]:
        holders = defaultdict(list)
        for image in images:
            for candidate in key(image):
                holders[candidate].append(image)
        return {holder: files[0] for holder, files in holders.items() if len(files) == 1}

    def split(file: str) -> str | None:
        return split_of(posixpath.dirname(file))

    def homes(file: str) -> list[str]:
        return [folder for folder in (posixpath.dirname(file), posixpath.dirname(posixpath.dirname(file))) if folder]

    by_home, by_stem = (
        only(homes),
        only(
            lambda image: {
                (in_split, name)
                for in_split in (split(image), None)
                for name in (spelled(stem(image)), loose_image_key(image))
            }
        ),
    )
    in_home, by_start, in_folder = Owners(), Owners(), Owners()
    for mask in masks:
        name, mask_split = spelled(stem(mask)), split(mask)
        cuts = [len(name), *(gap.start() for gap in reversed(list(re.finditer(r"[-_. ]", name))))]
        if cut := next((cut for cut in cuts if (mask_split, name[:cut]) in by_stem), None):
            by_start[mask] = by_stem[mask_split, name[:cut]], name[cut:]
        if folder := next((f for f in spelled(mask).split("/")[-2::-1] if (mask_split, f) in by_stem), None):
            in_folder[mask] = by_stem[mask_split, folder], name
        if home := next((home for home in homes(mask) if home in by_home), None):
            in_home[mask] = (
                by_home[home],
                name.removeprefix(spelled(stem(by_home[home]))).removeprefix(loose_image_key(by_home[home])),
            )
    return max(in_home, by_start, in_folder, key=lambda rule: (len(rule), len({image for image, _ in rule.values()})))


def _are_parts(tree: Tree, samples: list[list[str]]) -> bool:
    """Says whether these images' masks each mark another part of it."""
    shared = rest = 0
    for paths in ([tree.path(mask) for mask in masks[:16]] for masks in samples):
        if not all(looks_like_mask(Path(path)) for path in paths):
            return False
        try:
            regions = [runs_of(inside, *inside.shape) for inside in map(_inside, paths)]
        except UnreadableError:
            return False
        areas = list(map(area, regions))
        shared, rest = shared + sum(areas) - area(union(regions)), rest + sum(areas) - max(areas)
    return shared < _MOST_OVERLAP * rest


def _name(mask: str, image: str, rest: str) -> tuple[list[str], str]:
    """Gives the words that say what a mask shows, and the number at the end of its file's name."""
    mask_folders = [f for f in mask.split("/")[:-1] if f not in image.split("/") and spelled(f) != spelled(stem(image))]
    words = words_without_splits(rest)
    number = words.pop() if words and words[-1].isdigit() else ""
    return [word for folder in mask_folders for word in words_without_splits(folder)] + words, number


def _number(names: dict[str, tuple[list[str], str]], found: Discovery) -> dict[str, int]:
    """Gives each mask's value, and sets the class table."""
    common = set.intersection(*(set(words) for words, _ in names.values()))
    words = {
        mask: " ".join(word for word in mask_words if word not in common) for mask, (mask_words, _) in names.items()
    }
    labels = {mask: f"{words[mask]} {number}".strip() for mask, (_, number) in names.items()}
    kinds = sorted(set(labels.values()), key=by_alphabet)
    repeats = 2 * len(kinds) <= len(labels) or len(kinds) <= 4
    if len(set(words.values())) == 1:
        if repeats and 1 < len(kinds) <= _MOST_NUMBERED_CLASSES:
            found.table = ClassTable(next(iter(names)), (), maybe_objects=True)
            return {mask: kinds.index(label) + 1 for mask, label in labels.items()}
        return dict.fromkeys(names, 255)
    if not repeats or len(kinds) > _MOST_NUMBERED_CLASSES:  # the numbers count objects
        labels = words
    if len(set(labels.values())) > max(4, len(labels) / 2):  # and so do names that never come again
        return dict.fromkeys(names, 255)
    labels, values = {mask: label or "foreground" for mask, label in labels.items()}, dict[str, int]()
    found.table = number_labels("the masks' paths", sorted(set(labels.values()), key=by_alphabet), values)
    return {mask: values[label] for mask, label in labels.items()}
