"""Finds the one layout that a folder is in."""

import posixpath
from collections import Counter
from contextlib import suppress
from itertools import groupby

from maskline.modules.config.data import Source
from maskline.modules.data.authority import Question
from maskline.modules.data.layouts import Layout, Rank, all_layouts
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.tree import Tree, extension, fold, is_image, lies_in
from maskline.modules.errors import InputError, suggestion
from maskline.modules.wording import counted


def detect(tree: Tree, settings: Source) -> tuple[str, Discovery]:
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
    ordered = sorted(layouts.values(), key=lambda layout: layout.RANK)
    for rank, rivals in groupby(ordered, key=lambda layout: layout.RANK):
        tried = {layout.NAME: layout.discover(tree, settings) for layout in rivals}
        matches = {name: found for name, found in tried.items() if found and _honours(found, tree, settings)}
        if len(matches) > 1:
            raise _choice(tree, matches).error()
        if matches:
            name, found = matches.popitem()
            if rank < Rank.DRAWN and not settings.masks:
                _name_rivals(tree, settings, name, found, [own for own in ordered if own.RANK == Rank.DRAWN])
            return name, found
    raise _no_pairs(tree, settings)


def _choice(tree: Tree, matches: dict[str, Discovery]) -> Question:
    answers = {f"For {name} ({_about(tree, found)})": f"data.layout={name}" for name, found in matches.items()}
    return Question(f"{tree.root} can be read in more than one layout.", answers)


def _about(tree: Tree, found: Discovery) -> str:
    example = next((f", such as in {tree.name_of(pair.mask.path)}" for pair in found.pairs if pair.mask), "")
    return counted(len(found.pairs), "pair") + example


def _name_rivals(tree: Tree, settings: Source, name: str, found: Discovery, others: list[Layout]) -> None:
    """Masks are often made from a tool's own file, which then stays beside them."""
    taken = {pair.mask.path for pair in found.pairs if pair.mask} | found.used.keys()
    rest = Tree(tree.root, [file for file in tree.files if is_image(file) or tree.path(file) not in taken])
    for layout in others:
        with suppress(InputError):  # the ledger shows that the file is not used
            if (other := layout.discover(rest, settings)) and other.pairs:
                choice = _choice(tree, {name: found, layout.NAME: other})
                finding = f"{choice.finding} It is read as {name}."
                found.problems.append(Problem("rival files", str(tree.root), finding, choice.fix, "warning"))


def _honours(found: Discovery, tree: Tree, settings: Source) -> bool:
    """A layout that takes its masks from elsewhere than data.masks is not the one meant."""
    if not settings.masks or settings.layout or found.listing:
        return True
    paths = (pair.mask.path.removeprefix(tree.path("")) for pair in found.pairs if pair.mask)
    return all(lies_in(path, settings.masks) or settings.masks == "." for path in paths)


def _no_pairs(tree: Tree, settings: Source) -> InputError:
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
        "If the folders have other names, give them with data.images and data.masks.\n"
        "If the files' names differ, say how they match with data.image_pattern and data.mask_pattern."
    )
