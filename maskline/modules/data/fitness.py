"""What stands against training on a set whose pairs are all sound."""

import numpy as np

from maskline.modules.config.data import SPLITS
from maskline.modules.data import codes
from maskline.modules.data.description import Description
from maskline.modules.data.duplicates import near_duplicates
from maskline.modules.data.problems import Problem, set_problem
from maskline.modules.data.survey import Sample

_STRAY_PIXELS = 1e-5  # of all


def look_alikes(samples: list[Sample]) -> list[Problem]:
    """Only of `test` pictures: it is their scores that a release rests on."""
    tests, others = ([s for s in samples if (s.split == "test") == wanted] for wanted in (True, False))
    fix = (
        "If they show one scene or part, the test scores will flatter. Keep each scene in one split with a\n"
        "manifest's `group` column, or by its name, such as --set 'data.group_pattern=(.+)_frame'"
    )
    problems = []
    for one, other in near_duplicates(*([s.facts.thumbnail for s in side] for side in (tests, others))):
        file, twin = tests[one].pair.image, others[other]
        finding = f"{file} (test) is a near-duplicate of {twin.pair.image} ({twin.split})."
        problems.append(Problem("near-duplicates across splits", file, finding, fix, "warning"))
    return problems


def unfit_for_training(description: Description, place: str) -> list[Problem]:
    counts = description.splits
    if empty := [split for split in SPLITS if not counts[split]]:
        finding = (
            f"{place} has {sum(counts.values())} usable pairs, which leave {' and '.join(empty)} empty. "
            "Identical pictures, and the pairs of one group, count as one."
        )
        fix = "Add labelled images: training, validation and the test each need their own."
        return [set_problem("too few pairs", place, finding, fix)]
    pixels = np.array([description.class_pixels[split] for split in SPLITS])  # [split, class]
    present = pixels.sum(axis=0) > 0
    if present.sum() < 2:
        finding = f"The masks in {place} hold only one class, so there is nothing to learn."
        fix = "Check that these are the labels; data.masks names another folder."
        return [set_problem("only one class", place, finding, fix)]
    problems = []
    for item, count in zip(description.classes, description.pixels, strict=True):
        if not item.named and 0 < count < _STRAY_PIXELS * sum(description.pixels):
            finding = (
                f"The value {codes.show_value(item.value)} is on only {count:,} pixels, yet is a class of its own."
            )
            fix = "If it is a slip, merge it with data.classes, or ignore it with data.ignore_value."
            problems.append(Problem("stray value", place, finding, fix, "warning"))
    for row, split, result in ((0, "train", "can't be learned"), (2, "test", "can't be scored")):
        absent = [
            name for name, lacks in zip(description.class_names, present & (pixels[row] == 0), strict=True) if lacks
        ]
        if absent:
            finding = f"No {split} image has {', '.join(absent)}, which therefore {result}."
            problems.append(
                Problem("class absent from a split", place, finding, "Label more images that do.", "warning")
            )
    return problems
