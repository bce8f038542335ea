"""Scores the validation images' objects, and tunes the thresholds that turn maps into objects."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage, special

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.data.labels.objects import classes_of
from maskline.modules.exports.card import ObjectThresholds, logit_offset
from maskline.modules.tasks.counts import Counts
from maskline.modules.tasks.decoding import likeliest
from maskline.modules.tasks.matching import FOUND, PREDICTED, TRUE, Matching, counting_merit
from maskline.modules.tasks.objects import agreement_of, flow_ends, split_objects
from maskline.modules.training.validation.thresholds import LEAST_IMAGES, Prediction, Seen, by_class

# Of the classes' probability. It is low, since a false object is dropped anyway, and a faint one must be whole.
_PROBABILITIES, _USUAL_PROBABILITY = (0.2, 0.35, 0.5), 0.35
_CORES, _AGREEMENTS = (0.3, 0.4, 0.5, 0.7), (0.15, 0.2, 0.25, 0.3, 0.35, 0.45)
_SPECK = 0.15  # of a small training object's area
_GAIN_FOR_A_STEP = 0.004  # that a threshold needs for each step away from the usual one
_MOST_PIXELS = 4e6  # that are decoded for each choice


def usual_thresholds(data: Description) -> ObjectThresholds:
    small = data.object_diameters[0] if data.object_diameters else 0
    return ObjectThresholds(min_area=round(_SPECK * np.pi * small**2 / 4))


def of_classes(seen: Seen, data: Description) -> Seen:
    """Leaves out the maps and the objects."""
    return [(logits[..., : len(data.classes)], classes_of(labels)) for logits, labels in seen]


def _counts(
    image: Prediction, data: Description, choices: Sequence[ObjectThresholds], offsets: list[float], area_ratio: float
) -> Iterator[Counts]:
    """Gives one image's counts under each choice. They have one `min_area`."""
    outputs, labels = image
    logits, maps = np.split(np.nan_to_num(outputs.transpose(2, 0, 1).astype(np.float32, order="C")), [len(offsets)])
    mask, depth = likeliest(logits, offsets), special.expit(maps[0])
    paths = flow_ends(mask != data.background, maps[1:])
    for core, alike in itertools.groupby(choices, lambda choice: choice.core):
        numbers = split_objects(paths, depth, core)
        areas = np.bincount(numbers.ravel()) * area_ratio
        agreements = np.full(len(areas), -np.inf)
        for number, box in enumerate(ndimage.find_objects(numbers), start=1):
            if box and areas[number] >= choices[0].min_area:
                agreements[number] = agreement_of(number, box, numbers, maps[1:])
        for choice in alike:
            yield Matching.of(labels, mask, numbers * (agreements >= choice.agreement)[numbers]).counts(len(offsets))


def _offsets(probability: float, data: Description, stated: dict[str, float]) -> list[float]:
    thresholds = dict.fromkeys(data.foreground_names, probability) | stated
    return [logit_offset(thresholds.get(name, 0.5)) for name in data.class_names]


def count_objects(seen: Seen, data: Description, area_ratio: float) -> np.ndarray:  # -> [6], as in matching.py
    choices, offsets = [usual_thresholds(data)], _offsets(_USUAL_PROBABILITY, data, {})
    by_image = (next(_counts(image, data, choices, offsets, area_ratio)) for image in seen)
    return sum((counts["objects"].sum((0, 1)) for counts in by_image), np.zeros(6))


def tune_objects(
    seen: Seen, data: Description, model: ModelConfig, area_ratio: float
) -> tuple[ObjectThresholds, dict[str, float], str]:
    """Picks the objects' thresholds, and the classes', that give the best F1 and count. Also gives a line for the user.

    `area_ratio` is original pixels for each in `seen`.
    """
    usual, stated = usual_thresholds(data), by_class(model.thresholds, data.foreground_names)
    best, probability = usual, _USUAL_PROBABILITY
    line = "  Objects are parted by the usual thresholds. Tuning those needs more images that were not trained on."
    if len(seen) >= LEAST_IMAGES:
        fitting = int(np.searchsorted(np.cumsum([labels.size for _, labels in seen]), _MOST_PIXELS))
        seen = seen[: max(LEAST_IMAGES, fitting)]
        grid = itertools.product(_CORES, _AGREEMENTS)
        choices = [usual.model_copy(update={"core": core, "agreement": agreement}) for core, agreement in grid]
        merits = [_merits(seen, data, choices, _offsets(value, data, stated), area_ratio) for value in _PROBABILITIES]
        axes = (_PROBABILITIES, probability), (_CORES, usual.core), (_AGREEMENTS, usual.agreement)
        steps = sum(np.ix_(*(np.abs(np.arange(len(values)) - values.index(start)) for values, start in axes)))
        row, column = divmod(int(np.argmax(np.ravel(merits) - _GAIN_FOR_A_STEP * np.ravel(steps))), len(choices))
        best, probability = choices[column], _PROBABILITIES[row]
        line = f"  Tuned on {len(seen):,} validation images: the thresholds that part objects and drop false ones."
    return best, dict.fromkeys(data.foreground_names, probability) | stated, line


def _merits(
    seen: Seen, data: Description, choices: Sequence[ObjectThresholds], offsets: list[float], area_ratio: float
) -> np.ndarray:  # -> [choices]
    tables, errors = np.zeros((len(choices), 6)), np.zeros(len(choices))
    for image in seen:
        of_image = list(_counts(image, data, choices, offsets, area_ratio))
        tables += [counts["objects"].sum((0, 1)) for counts in of_image]
        errors += [counts["count_error"][-1] for counts in of_image]
    return counting_merit(tables[:, TRUE], tables[:, FOUND], tables[:, PREDICTED], errors)
