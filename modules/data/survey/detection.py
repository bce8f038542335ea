"""Finds which layout a folder is in. If none fits, or several do, it says which settings would decide."""

import posixpath
from collections import Counter
from contextlib import suppress
from itertools import groupby

from maskline.modules.config.data import GOOD_LAYOUT, Source
from maskline.modules.data.decoding.rasters import FORMAT_NAMES, SECOND_CHOICES, how_to_convert
from maskline.modules.data.layouts import Layout, Rank, all_layouts
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.problems import Problem, Question
from maskline.modules.data.sources.tree import Tree, extension, fold, is_image, lies_in, role_of
from maskline.modules.data.survey.leftovers import patterns_that_pair
from maskline.modules.errors import InputError, suggestion
from maskline.modules.wording import counted


def detect_layout(tree: Tree, settings: Source) -> tuple[str, Discovery]:
    """Detects the layout. Files such as a.npy are often a cache of a.png, so they are used only if they give more
    pairs."""
    usual = [file for file in tree.files if extension(file) not in SECOND_CHOICES]
    if len(usual) == len(tree.files):
        return _detect(tree, settings)
    try:
        best = _detect(Tree(tree.root, usual), settings)
    except InputError:
        return _detect(tree, settings)
    with suppress(InputError):
        return max(best, _detect(tree, settings), key=lambda reading: len(reading[1].pairs))
    return best


def _detect(tree: Tree, settings: Source) -> tuple[str, Discovery]:
    if not tree.files and settings.layout != GOOD_LAYOUT:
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
    ordered = sorted(layouts.values(), key=lambda layout: layout.RANK)
    for rank, rivals in groupby(ordered, key=lambda layout: layout.RANK):
        tried = {layout.NAME: layout.discover(tree, settings) for layout in rivals}
        matches = {name: found for name, found in tried.items() if found and _honours(found, tree, settings)}
        if len(matches) > 1:
            raise _choice(tree, matches).error()
        if matches:
            name, found = matches.popitem()
            if rank < Rank.DRAWN and not settings.masks:
                _name_rivals(tree, settings, name, found, [entry for entry in ordered if entry.RANK == Rank.DRAWN])
            return name, found
    raise _no_pairs(tree, settings)


def _choice(tree: Tree, matches: dict[str, Discovery]) -> Question:
    answers = {f"For {name} ({_about(tree, found)})": f"data.layout={name}" for name, found in matches.items()}
    return Question(f"{tree.root} can be read in more than one layout.", answers)


def _about(tree: Tree, found: Discovery) -> str:
    example = next((f", such as in {tree.name_of(pair.mask.path)}" for pair in found.pairs if pair.mask), "")
    return counted(len(found.pairs), "pair") + example


def _name_rivals(tree: Tree, settings: Source, name: str, found: Discovery, others: list[Layout]) -> None:
    """Names the other files that could give the labels. Masks are often made from a tool's file, which stays beside
    them."""
    taken = {pair.mask.path for pair in found.pairs if pair.mask} | found.used.keys()
    rest = Tree(tree.root, [file for file in tree.files if is_image(file) or tree.path(file) not in taken])
    for layout in others:
        with suppress(InputError):  # the ledger shows that the file is not used
            if (other := layout.discover(rest, settings)) and other.pairs:
                found.left_out |= dict.fromkeys(
                    other.used.keys() | {pair.mask.path for pair in other.pairs if pair.mask},
                    "it is read in another layout",
                )
                choice = _choice(tree, {name: found, layout.NAME: other})
                finding = f"{choice.finding} It is read as {name}."
                found.problems.append(Problem("rival files", str(tree.root), finding, choice.fix, "warning"))


def _honours(found: Discovery, tree: Tree, settings: Source) -> bool:
    """Says whether a layout takes its masks from data.masks. One that doesn't is not the one meant."""
    if not settings.masks or settings.layout or found.listing:
        return True
    paths = (pair.mask.path.removeprefix(tree.path("")) for pair in found.pairs if pair.mask)
    return all(lies_in(path, settings.masks) or settings.masks == "." for path in paths)


def _no_pairs(tree: Tree, settings: Source) -> InputError:
    if settings.layout == GOOD_LAYOUT:
        return InputError(f"{tree.root} holds no images.\nGive --good a folder of {FORMAT_NAMES} files.")
    if foreign := next(filter(how_to_convert, map(tree.path, tree.files)), None):
        finding, _, way = str(how_to_convert(foreign)).partition("; ")
        return InputError(f"{foreign} {finding}.\n{way[0].upper()}{way[1:]}.")
    home = tree.root.parent if role_of(tree.root.name) == "image" else tree.root  # images/ alone is unwrapped
    empty = [
        path for path in home.glob("*/") if role_of(path.name) == "mask" and path.is_dir() and not any(path.glob("*"))
    ]
    if tree.images and empty:
        return InputError(
            f"{empty[0]} holds no masks.\n"
            "Put a mask there for each image, under the image's name. Good parts need none: give those with --good."
        )
    if offers := list(patterns_that_pair(tree)):
        return InputError(
            "\n".join([f"The masks in {tree.root} have more words in their names than the images.", *offers])
        )
    counts = Counter({folder or ".": len(files) for folder, files in tree.images.items()})
    seen = ", ".join(f"{count} in {folder}/" for folder, count in counts.most_common(4))
    others = {extension(file): file for file in tree.files if not is_image(file)}
    unread = (
        f" These files are in no format that Maskline reads: {', '.join([*others.values()][:4])}." if others else ""
    )
    kind = f"in the {settings.layout} layout" if settings.layout else "of image and mask"
    return InputError(
        f"{tree.root} has no pairs {kind} (image files: {seen or 'none'}).{'' if settings.layout else unread}\n"
        "Put the images in images/, and masks of the same names in masks/.\n"
        "If these are images of good parts, give the folder with --good, and not with --data.\n"
        "If the folders have other names, give them with data.images and data.masks.\n"
        "If the files' names differ, say how they match with data.image_pattern and data.mask_pattern."
    )
