"""Says whether a model can be trained and judged on a set, and what the set lacks for that."""

import json
from collections.abc import Iterator

import numpy as np

from maskline.modules.config.data import SPLITS
from maskline.modules.data.decoding import codes
from maskline.modules.data.description import LEAST_GOOD_PARTS, Description
from maskline.modules.data.labels.named_classes import as_mapping
from maskline.modules.data.problems import Problem, offer, set_problem
from maskline.modules.wording import counted

_STRAY_PIXELS = 1e-5  # of all
_CONSEQUENCES = {
    "train": "a model can learn nothing from them",
    "validation": "training can't tell which of its checkpoints is best",
    "test": "the test can't show whether a model works",
}


def training_problems(description: Description, place: str) -> list[Problem]:
    counts = description.splits
    if empty := [split for split in SPLITS if not counts[split]]:
        finding = (
            f"{place} has {counted(sum(counts.values()), 'usable pair')}, so no image is left for "
            f"{' and '.join(empty)}. Copies and near-duplicates count as one image, and so does a group. "
            "An image that a released model has learned from can't be a test image."
        )
        fix = (
            "Add labelled images: training, validation and the test each need their own.\n"
            "If pictures that look the same show different parts, use --set data.near_duplicates=separate"
        )
        return [set_problem("too few pairs", place, finding, fix)]
    if unlabelled := [split for split in SPLITS if not any(description.class_pixels[split])]:
        return [_all_ignored(description, split, place) for split in unlabelled]
    if description.task == "anomalies":
        return list(_too_few_good_parts(description, place))
    if np.count_nonzero(description.pixels) < 2:
        finding = f"The masks in {place} hold only one class, so there is nothing to learn."
        fix = "Check that these files are the masks. If the masks are in another folder, name it with data.masks."
        fix += "\nIf these are all good parts, give the folder of images with --good."
        return [set_problem("only one class", place, finding, fix)]
    if description.has_objects and description.is_scribbled("train"):
        finding = f"The masks in {place} are scribbles, which show no object's outline."
        fix = "Draw whole objects, or learn only the classes with --set data.objects=false"
        return [set_problem("scribbled objects", place, finding, fix)]
    missing = (_missing_classes(description, split, place) for split in SPLITS)
    return [*_stray_values(description, place), *filter(None, missing)]


def _too_few_good_parts(description: Description, place: str) -> Iterator[Problem]:
    if (count := description.good_parts) < LEAST_GOOD_PARTS:
        finding = f"{place} leaves {counted(count, 'good part')} to learn from, once some are kept for the test."
        fix = f"Add more. A model needs at least {LEAST_GOOD_PARTS} to learn from, and 50 or more are better."
        yield set_problem("too few pairs", place, finding, fix)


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
            ignored = [codes.show_value(value) for value in (*description.ignored_values, item.value)]
            named = {info.name: codes.show_value(info.value) for info in description.classes}
            finding = f"The mask value {ignored[-1]} is on only {counted(count, 'pixel')} in {place}."
            answers = (
                offer("If it is a slip", f"data.ignore_value={json.dumps(ignored)}"),
                offer("If it is a class", f"data.classes={as_mapping(dict(named))}"),
            )
            yield set_problem("stray value", place, finding, "\n".join(answers))


def _missing_classes(description: Description, split: str, place: str) -> Problem | None:
    classes = list(zip(description.class_names, description.class_pixels[split], description.pixels, strict=True))
    shown = [name for name, in_split, _ in classes if in_split]
    absent = ", ".join(name for name, in_split, anywhere in classes if anywhere and not in_split)
    fix = f"Label more images that have {absent}, or move some of them to the {split} split."
    if len(shown) == 1:
        finding = f"The {split} masks in {place} hold only {shown[0]}, and no {absent}, so {_CONSEQUENCES[split]}."
        # Clean images still show false alarms, and `maskline train` needs no verdict.
        clean = shown[0] == description.class_names[description.background]
        if split == "train" or (split == "test" and not clean):
            return set_problem("only one class in a split", place, finding, fix)
        if split == "validation" and description.is_inspection:  # good parts set the operating point
            return None
        if split == "test":
            unless = ", unless it has prototypes of the good parts" if description.is_inspection else ""
            finding += f" `maskline run` will train a model, but will not make it live{unless}."
        return Problem("class absent from a split", place, finding, fix, "warning")
    if absent and split != "validation":
        result = "the model can't learn it" if split == "train" else "the scores won't show whether the model finds it"
        return Problem(
            "class absent from a split", place, f"No {split} image has {absent}, so {result}.", fix, "warning"
        )
    return None
