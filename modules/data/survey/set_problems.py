"""Faults of a set as a whole: near-duplicates across splits, missing classes, and too little to train on."""

from collections.abc import Iterator, Sequence

import numpy as np

from maskline.modules.config.data import SPLITS
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.pair_facts import THUMBNAIL_SIDE
from maskline.modules.data.description import Description
from maskline.modules.data.problems import Problem, set_problem
from maskline.modules.data.survey.samples import Sample
from maskline.modules.wording import counted

# Cosine similarities.
_SAME_COMPOSITION = 0.9
_SAME_OWN_DETAIL = 0.4
_SAME_DETAIL = 0.9  # enough by itself: where most of a set is one scene, all of that scene's detail is shared

_BLACK, _ROUNDING = 6, 3  # in a thumbnail's 255 levels
_FEWEST_FOR_USUAL = 8  # among fewer pictures, a few duplicates would themselves be what is usual
_BLOCK = 512
_STRAY_PIXELS = 1e-5  # of all
_CONSEQUENCES = {
    "train": "a model can learn nothing from them",
    "validation": "training can't tell which of its checkpoints is best",
    "test": "the test can't show whether a model works",
}


def near_duplicates(
    some: Sequence[bytes], others: Sequence[bytes], shared: np.ndarray | None = None
) -> Iterator[tuple[int, int]]:
    """For each thumbnail in `some` that has one, the position of its closest look-alike in `others`.

    With the `shared` detail of a whole set, only detail beyond that counts. So a fixed camera makes no duplicates.
    """
    if not some or not others:
        return
    usual = usual_detail([*some, *others]) if shared is None else shared
    only_own = shared is not None and bool(shared.any())
    compositions = [_composition(_pixels(others[at : at + _BLOCK])) for at in range(0, len(others), _BLOCK)]
    for start in range(0, len(some), _BLOCK):
        block = _pixels(some[start : start + _BLOCK])
        composition = _composition(block)
        best, partners = np.full(len(block), _SAME_COMPOSITION), np.full(len(block), -1)
        for offset, theirs in zip(range(0, len(others), _BLOCK), compositions, strict=True):
            likeness = composition @ theirs.T  # [block, others]
            alike = likeness > best[:, None]
            rows, columns = np.flatnonzero(alike.any(axis=1)), np.flatnonzero(alike.any(axis=0))
            if len(rows):
                candidates = _pixels([others[offset + column] for column in columns])
                likeness = likeness[np.ix_(rows, columns)] * _share_detail(block[rows], candidates, usual, only_own)
                closer = likeness.max(axis=1) > best[rows]
                best[rows[closer]] = likeness.max(axis=1)[closer]
                partners[rows[closer]] = offset + columns[likeness.argmax(axis=1)[closer]]
        yield from ((start + int(at), int(partners[at])) for at in np.flatnonzero(partners >= 0))


def _pixels(thumbnails: Sequence[bytes]) -> np.ndarray:  # -> [pictures, side, side]
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).astype(np.float32)


def _composition(pixels: np.ndarray) -> np.ndarray:  # -> [pictures, features]
    """Gradients at half the size, so that exposure and the lighting that all pictures share count for little."""
    small = pixels[:, ::2, ::2] + pixels[:, 1::2, ::2] + pixels[:, ::2, 1::2] + pixels[:, 1::2, 1::2]
    slopes = np.concatenate([np.diff(small, axis=axis).reshape(len(small), -1) for axis in (1, 2)], axis=1)
    return _unit(np.sign(slopes) * np.sqrt(np.abs(slopes)))  # or one strong edge would decide


def _detail(pixels: np.ndarray) -> np.ndarray:  # -> [pictures, side - 2, side - 2]
    """The Laplacian, which smooth shading doesn't reach."""
    neighbours = pixels[:, 2:, 1:-1] + pixels[:, :-2, 1:-1] + pixels[:, 1:-1, 2:] + pixels[:, 1:-1, :-2]
    laplacian = 4 * pixels[:, 1:-1, 1:-1] - neighbours
    return np.sign(laplacian) * np.sqrt(np.maximum(np.abs(laplacian) - _ROUNDING, 0))


def usual_detail(thumbnails: Sequence[bytes]) -> np.ndarray:  # -> [side - 2, side - 2]
    """What the camera or the fixture puts in most pictures."""
    details = _detail(_pixels(thumbnails[:: 1 + len(thumbnails) // _BLOCK]))
    return np.median(details, axis=0) if len(details) >= _FEWEST_FOR_USUAL else np.zeros_like(details[0])


def _share_detail(some: np.ndarray, others: np.ndarray, usual: np.ndarray, only_own: bool) -> np.ndarray:
    """[some, others] bool"""
    (first, first_lit), (second, second_lit) = ((_detail(side), _away_from_black(side)) for side in (some, others))
    whole = _unit(first * first_lit) @ _unit(second * second_lit).T
    own = _unit((first - usual) * first_lit) @ _unit((second - usual) * second_lit).T
    return ((whole > _SAME_DETAIL) & (not only_own)) | (own > _SAME_OWN_DETAIL)


def _away_from_black(pixels: np.ndarray) -> np.ndarray:  # -> [pictures, side - 2, side - 2] bool
    """Leaves out a black surround and its rim, which differ between cameras but not between subjects."""
    lit = np.pad(pixels > _BLACK, ((0, 0), (1, 1), (1, 1)), constant_values=True)
    for axis in (1, 2):
        lit = np.lib.stride_tricks.sliding_window_view(lit, 5, axis).all(axis=-1)
    # Small things on black, such as cells, leave too little to compare.
    return lit | (lit.mean(axis=(1, 2), keepdims=True) < 0.25)


def _unit(features: np.ndarray) -> np.ndarray:
    features = features.reshape(len(features), -1)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)


def duplicate_problems(samples: list[Sample]) -> list[Problem]:
    """Only of `test` pictures: it is their scores that a release rests on."""
    tests, others = ([s for s in samples if (s.split == "test") == wanted] for wanted in (True, False))
    fix = (
        "If they show the same scene or part, the test scores will be higher than on new images.\n"
        "To keep each scene in one split, add a `group` column to a manifest.\n"
        "Or group the images by their file names, such as with --set 'data.group_pattern=(.+)_frame'"
    )
    problems = []
    for one, other in near_duplicates([s.facts.thumbnail for s in tests], [s.facts.thumbnail for s in others]):
        file, twin = tests[one].pair.image, others[other]
        finding = f"{file} (test) is a near-duplicate of {twin.pair.image} ({twin.split})."
        problems.append(Problem("near-duplicates across splits", file, finding, fix, "warning"))
    return problems


def training_problems(description: Description, place: str) -> list[Problem]:
    counts = description.splits
    if empty := [split for split in SPLITS if not counts[split]]:
        finding = (
            f"{place} has {counted(sum(counts.values()), 'usable pair')}, so no image is left for "
            f"{' and '.join(empty)}. Identical images count as one, and so do the images of one group."
        )
        fix = "Add labelled images: training, validation and the test each need their own."
        return [set_problem("too few pairs", place, finding, fix)]
    if unlabelled := [split for split in SPLITS if not any(description.class_pixels[split])]:
        return [_all_ignored(description, split, place) for split in unlabelled]
    if np.count_nonzero(description.pixels) < 2:
        finding = f"The masks in {place} hold only one class, so there is nothing to learn."
        fix = "Check that these files are the masks. If the masks are in another folder, name it with data.masks."
        return [set_problem("only one class", place, finding, fix)]
    missing = (_missing_classes(description, split, place) for split in SPLITS)
    return [*_stray_values(description, place), *filter(None, missing)]


def _all_ignored(description: Description, split: str, place: str) -> Problem:
    values = ", ".join(map(codes.show_value, description.ignored_values[:8]))
    finding = (
        f"Every pixel of the {counted(description.splits[split], f'{split} mask')} in {place} is ignored, "
        f"so {_CONSEQUENCES[split]}." + (f" The ignored values are: {values}." if values else "")
    )
    fix = (
        "If these images are not labelled yet, label them or take them out.\n"
        "If an ignored value is really a class, use --set data.ignore_value=none"
    )
    return set_problem("every pixel is ignored", place, finding, fix)


def _stray_values(description: Description, place: str) -> Iterator[Problem]:
    for item, count in zip(description.classes, description.pixels, strict=True):
        if not item.named and 0 < count < _STRAY_PIXELS * sum(description.pixels):
            finding = (
                f"The mask value {codes.show_value(item.value)} is on only {counted(count, 'pixel')}, "
                "but it will be trained as a class of its own."
            )
            fix = "If it is a mistake, merge it into a class with data.classes, or ignore it with data.ignore_value."
            yield Problem("stray value", place, finding, fix, "warning")


def _missing_classes(description: Description, split: str, place: str) -> Problem | None:
    classes = list(zip(description.class_names, description.class_pixels[split], description.pixels, strict=True))
    shown = [name for name, own, _ in classes if own]
    absent = ", ".join(name for name, own, anywhere in classes if anywhere and not own)
    fix = f"Label more images that have {absent}, or move some of them to the {split} split."
    if len(shown) == 1:
        finding = f"The {split} masks in {place} hold only {shown[0]}, and no {absent}, so {_CONSEQUENCES[split]}."
        # Clean images still show false alarms, and `maskline train` needs no verdict.
        clean = shown[0] == description.class_names[description.background]
        if split == "train" or (split == "test" and not clean):
            return set_problem("only one class in a split", place, finding, fix)
        finding += " `maskline run` will train a model, but will not make it live." if split == "test" else ""
        return Problem("class absent from a split", place, finding, fix, "warning")
    if absent and split != "validation":
        result = "the model can't learn it" if split == "train" else "the scores won't show whether the model finds it"
        return Problem(
            "class absent from a split", place, f"No {split} image has {absent}, so {result}.", fix, "warning"
        )
    return None
