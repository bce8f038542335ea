"""Pairs images with masks by their file names."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import Annotation, MaskFile
from maskline.modules.data.decoding.rasters import EXTENSIONS
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.problems import SKIP_FIX, Problem
from maskline.modules.data.sources.tree import Tree, spelled, split_of, stem

_MASK_WORD = (
    r"masks?|labels?|lbl|lab|gt|ground[-_ ]?truth|seg|segm|segmap|segmentation|anno?|annot|annotation"
    r"|target|trimap|manual\d?|[12](?:st|nd)ho"
)
_IMAGE_WORD = r"images?|img|im|raw|rgb|sat|input|orig|original|training|test"
_MASK_MARK = re.compile(
    rf"(?:[-_. ]+(?:{_MASK_WORD}|l|m)|(?<=\d)(?:mask|label|gt))$|^(?:{_MASK_WORD})(?:[-_. ]+|(?=\d))"
)
_IMAGE_MARK = re.compile(rf"[-_. ]+(?:{_IMAGE_WORD})$|^(?:{_IMAGE_WORD})(?:[-_. ]+|(?=\d))", re.IGNORECASE)
_NUMBERED_MASK = re.compile(r"(?<=[-_. ]mask)[-_ ]?\d{1,2}$")
_LEFT_EXTENSION = re.compile(rf"[._](?:{'|'.join(EXTENSIONS)}|ome)$")

ORPHAN = "mask with no image"
Key = Callable[[str], str | None]


def has_mask_mark(file: str) -> bool:
    return _unmarked(file) != spelled(stem(file))


def has_letter_mark(file: str) -> bool:
    """Says whether `_L` or `_M` marks these as masks. In other sets they stand for the left side or a size."""
    return bool(re.search(r"[-_. ][lm]$", spelled(stem(file))))


def without_image_mark(name: str) -> str:
    """Gives `a` for `a_RAW`."""
    return _IMAGE_MARK.sub("", name, count=1)


def _unmarked(mask: str) -> str:
    return _MASK_MARK.sub("", _NUMBERED_MASK.sub("", spelled(stem(mask))), count=1)


def loose_image_key(image: str) -> str:
    return without_image_mark(_LEFT_EXTENSION.sub("", spelled(stem(image))))


def loose_mask_key(mask: str) -> str:
    return without_image_mark(_LEFT_EXTENSION.sub("", _unmarked(mask)))


def _spelled_stem(file: str) -> str:
    return spelled(stem(file))


# From strict to loose, so that a looser rule never takes a file from its exact partner.
_RULES: tuple[tuple[Key, Key], ...] = (
    (posixpath.basename, stem),  # a.jpg, a.jpg.png
    (stem, stem),
    (_spelled_stem, _spelled_stem),
    (lambda image: spelled(posixpath.basename(image)), _unmarked),
    (_spelled_stem, lambda mask: _LEFT_EXTENSION.sub("", _unmarked(mask))),
    (loose_image_key, loose_mask_key),
)


def rules_for(settings: LayoutSettings) -> tuple[tuple[Key, Key], ...]:
    if not (settings.image_pattern or settings.mask_pattern):
        return _RULES
    return ((_first_group(settings.image_pattern), _first_group(settings.mask_pattern)),)


def _first_group(pattern: str | None) -> Key:
    def key(file: str) -> str | None:
        if pattern is None:
            return _spelled_stem(file)
        found = re.search(pattern, posixpath.basename(file), re.IGNORECASE)
        return spelled(found[1]) if found and found[1] is not None else None

    return key


def _by_key(files: Iterable[str], key: Key) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for file in files:
        if (name := key(file)) is not None:
            groups[name].append(file)
    return groups


def make_pair(tree: Tree, image: str, mask: Annotation | None) -> Pair:
    """Makes a pair whose split is what its folders say."""
    return Pair(image, tree.path(image), mask, split_of(posixpath.dirname(image)))


def pair_files(
    tree: Tree,
    images: list[str],
    masks: list[str],
    settings: LayoutSettings,
    into: Discovery | None = None,
    annotation: Callable[[str], Annotation] = MaskFile,
) -> Discovery:
    """Pairs files by name. Each ends up in a pair, among the unmasked, or in a problem, unless a pattern leaves it
    out."""
    found = Discovery([]) if into is None else into
    rules = rules_for(settings)
    image_key, mask_key = rules[-1]
    free_images = {image for image in images if image_key(image) is not None}
    free_masks = {mask for mask in masks if mask_key(mask) is not None}
    unfit = ({*images} - free_images) | ({*masks} - free_masks)
    found.left_out |= dict.fromkeys(map(tree.path, unfit), "its name does not fit the pattern")
    partners: dict[str, str] = {}
    for of_image, of_mask in rules:
        candidates = _by_key(free_masks, of_mask)
        for key, group in _by_key(free_images if candidates else (), of_image).items():
            if len(group) == 1 == len(candidates.get(key, ())):
                partners[group[0]] = candidates[key][0]
        free_images -= partners.keys()
        free_masks -= set(partners.values())

    # A file left over that fits a name too makes that pair a guess.
    if free_images or free_masks:
        all_images, all_masks = _by_key(images, image_key), _by_key(masks, mask_key)
        unsettled = {mask_key(mask) for mask in free_masks}
        unsettled |= {image_key(image) for image in free_images if image_key(image) in all_masks}
        for key in sorted(key for key in unsettled if key is not None):
            problems = _problems(tree, all_images.get(key, []), all_masks[key])
            found.problems += problems
            found.left_out |= dict.fromkeys(
                map(tree.path, [*all_images.get(key, []), *all_masks[key]]), problems[0].kind
            )
            for image in all_images.get(key, []):
                partners.pop(image, None)
                free_images.discard(image)
    found.pairs += [make_pair(tree, image, annotation(tree.path(partners[image]))) for image in sorted(partners)]
    found.unmasked += [make_pair(tree, image, None) for image in sorted(free_images)]
    return found


def _problems(tree: Tree, images: list[str], masks: list[str]) -> list[Problem]:
    if not images:
        fix = (
            "Add the image. If it is there under another name, say how the names match with "
            "data.image_pattern and data.mask_pattern."
        )
        paths = map(tree.path, masks)
        findings = {path: f"{path} has no image, and is left out.{tree.unread_twin(path)}" for path in paths}
        return [Problem(ORPHAN, path, finding, fix, "warning") for path, finding in findings.items()]
    finding = f"{' and '.join(map(tree.path, images))} can't be paired with {' and '.join(masks)}: "
    finding += "each image needs exactly one mask of its name."
    fix = f"Remove the extra file, choose the right files with data.image_pattern or data.mask_pattern, {SKIP_FIX}"
    endings = [posixpath.basename(mask).removeprefix(stem(images[0])) for mask in masks]
    if len(images) == 1 and all(posixpath.basename(mask).startswith(stem(images[0])) for mask in masks):
        settings = (shlex.quote(f"data.mask_pattern=^(.+){re.escape(ending)}$") for ending in endings)
        fix = "\n".join(
            f"For the masks that end in {ending}, use --set {setting}"
            for ending, setting in zip(endings, settings, strict=True)
        )
    return [Problem("several files with one name", tree.path(images[0]), finding, fix)]


def endings_after_images(files: list[str]) -> dict[tuple[str, str], list[str]]:
    """Finds the files that are named as another is, with some words more. Gives them by their own ending and by the
    other's mark, as `_CRACK.png` and `_RAW` for a_CRACK.png beside a_RAW.jpg."""
    marks = {
        name: stem(file).removeprefix(name)
        for file in files
        if stem(file).startswith(name := without_image_mark(stem(file)))
    }
    found = defaultdict(list)
    for file in files:
        name = without_image_mark(stem(file))
        cuts = (gap.start() for gap in reversed(list(re.finditer(r"[-_. ]", name))))
        if cut := next((cut for cut in cuts if name[:cut] in marks), None):
            found[posixpath.basename(file)[cut:], marks[name[:cut]]].append(file)
    return found
