"""Checks a reading of the data against the files that it leaves over, which may show that it is wrong."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from maskline.modules.data.decoding.masks import looks_like_mask
from maskline.modules.data.pairing.by_name import ORPHAN, endings_after_images
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.problems import Question, offer
from maskline.modules.data.sources.tree import PAPERWORK, TEXT_EXTENSIONS, Tree, extension, is_image, spelled, stem
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_text
from maskline.modules.wording import listed

_MOST_FILES, _MOST_BYTES = 20, 2**26  # that are looked into, the nearest to the top first
_SAYS_NOTHING = re.compile(rf"{PAPERWORK.pattern}|.*(md5|sha\d*|checksum).*", re.IGNORECASE)
_LEAST_NAME = 4  # characters; a shorter one, such as 12, could be any number in a table


def unread_lists(tree: Tree, found: Discovery) -> Question | None:
    """Asks about unread files that name most of the images. They may hold the splits, the groups or better labels."""
    known = {*found.used, *found.left_out, *(path for pair in found.pairs if pair.mask for path in pair.mask.files())}
    known |= {problem.file for problem in found.problems}
    texts = (file for file in tree.files if extension(file) in TEXT_EXTENSIONS and tree.path(file) not in known)
    files = sorted(
        (file for file in texts if not _SAYS_NOTHING.fullmatch(stem(file))), key=lambda file: file.count("/")
    )
    named = {file: _images_named(Path(tree.path(file)), found.pairs) for file in files[:_MOST_FILES]}
    named = {file: images for file, images in named.items() if len(images) > max(1, len(found.pairs) / 20)}
    if 2 * len(images := set[str]().union(*named.values())) <= len(found.pairs):
        return None
    return Question(
        f"{len(images):,} of the {len(found.pairs):,} images are named in {listed(list(named), 4)}, which Maskline "
        f"doesn't read. If that gives their splits or groups, put those in a manifest: a CSV file in {tree.root} with "
        "the columns image, mask, split and group.",
        {"If it gives neither": f"data.exclude={json.dumps(list(named), ensure_ascii=False)}"},
        "file not read",
    )


def _images_named(path: Path, pairs: list[Pair]) -> set[str]:
    cells = set[str]()
    with suppress(OSError, InputError):
        text = spelled(read_text(path)) if path.stat().st_size <= _MOST_BYTES else ""
        cells = {cell.strip(" -") for cell in re.split(r"[\n\t,;:|\"'/\\\[\]<>]", text)}
        cells |= {word for cell in cells for word in cell.split()}

    def is_named(name: str) -> bool:
        return name in cells or (len(stem(name)) >= _LEAST_NAME and stem(name) in cells)

    return {pair.name for pair in pairs if is_named(spelled(posixpath.basename(pair.name)))}


def require_no_orphans(found: Discovery, kept: list[Pair]) -> None:
    """Stops images from being `kept` as clean while labels lack an image: those may be theirs."""
    for at, problem in enumerate(found.problems):
        if problem.kind == ORPHAN:
            finding = (
                f"{problem.file} has no image, and {kept[0].image} would be taken as clean, since it has no label."
            )
            fix = (
                "If they belong together, give them the same name.\n"
                "If not, remove the labels that have no image, or name them in data.exclude.\n"
                + offer("To leave out the images that have no label", "data.missing_masks=skip")
            )
            found.problems[at] = replace(problem, finding=finding, fix=fix, severity="error", skippable=False)


def patterns_that_pair(tree: Tree) -> Iterator[str]:
    """Offers the settings for masks that have their image's name and some more words."""
    endings = sorted(endings_after_images(list(filter(is_image, tree.files))).items(), key=lambda item: -len(item[1]))
    for (ending, mark), files in endings[:4]:
        if len(files) > 1 and looks_like_mask(Path(tree.path(files[0]))):
            line = offer(f"For the masks that end in {ending}", f"data.mask_pattern=^(.+){re.escape(ending)}$")
            yield line + f" --set {shlex.quote(f'data.image_pattern=^(.+){re.escape(mark)}[.]')}" * bool(mark)
