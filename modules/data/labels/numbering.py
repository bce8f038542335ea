"""Recognises masks that number their objects, as Cellpose's and napari's do, and asks where that is not clear."""

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding.pair_facts import PIXELS, VALUE, Facts
from maskline.modules.data.limits import MAX_CLASSES
from maskline.modules.data.pairing.pairs import ClassTable
from maskline.modules.data.problems import Decisions, Question, offer

_LEAST_OBJECTS = 5  # in the fullest mask; a few classes may well be one region each
_MANY = 8  # values in a mask
_TIED = 0.5  # of the spread of the areas, that the values explain

_ANSWERS = {
    "To count the objects, and keep those that touch apart": "data.objects=true",
    "If all objects are one class, and need not be kept apart": "data.binary=true",
    "If each number is a class": "data.binary=false",
}


def are_numbered(facts: list[Facts], table: ClassTable | None, config: DataConfig, decisions: Decisions) -> bool:
    """Says whether each mask value is an object of the one class."""
    if config.binary is not None:
        return bool(config.binary and config.objects)
    if config.classes or (table and not table.maybe_objects):
        is_one_class = len(config.classes) == 2 and not config.classes[0].value and not table
        return bool(is_one_class and config.objects is not False and _evidence(facts)[1])
    finding, is_sure = _evidence(facts)
    if any(item.is_slice for item in facts):  # organs too are one region each, of any size from slice to slice
        is_sure = is_sure and len({code for item in facts for code in item.codes(True)}) > MAX_CLASSES
    if table:
        finding, is_sure = (
            f"The masks' files are numbered, such as {table.origin}. The numbers may be objects or classes.",
            False,
        )
    if not finding:
        return False
    if is_sure and config.objects is None:
        decisions.inferences.append(
            "The masks number their objects, so the model learns to keep each apart. "
            + offer("If each number is a class", "data.binary=false")
        )
    if is_sure or config.objects:
        return True
    decisions.questions.append(Question(finding, _ANSWERS))
    return (
        max(len(item.tally) for item in facts) > MAX_CLASSES
    )  # so that the question is asked, and not the limit stated


def _evidence(facts: list[Facts]) -> tuple[str, bool]:
    """Says why the values seem to number objects, if they do, and whether that is sure."""
    drawn = [item for item in facts if len(item.tally) > 1]
    several = [item for item in drawn if len(item.tally) > 2]
    if not (blobs := [item for item in several if item.blobs]):
        return "", False
    numbered, fullest = [item.objects for item in drawn if item.objects], max(len(item.tally) - 1 for item in blobs)
    most, are_blobs = max(numbered, default=0), len(blobs) > 0.8 * len(several)
    # Classes that happen to be one blob each come in the same number every time, or skip values.
    varied = len(set(numbered)) > 1 and numbered.count(most) < 0.8 * len(numbered)
    files = np.unique(np.concatenate([item.tally[1:, VALUE] for item in blobs]), return_counts=True)[1]
    is_untied = not _values_decide_areas(blobs)
    seeming = "The masks seem to number objects, not classes: each of"
    if are_blobs and (fullest > MAX_CLASSES or (len(files) >= 10 and files.mean() < 1.5)):
        return f"{seeming} {len(files):,} values marks about one region.", fullest > MAX_CLASSES or len(blobs) > 1
    if len(numbered) >= 0.9 * len(drawn) and most >= (3 if varied else 10):
        return f"{seeming} the values 1 to {most} marks one region.", is_untied and most >= _LEAST_OBJECTS
    if is_untied and 5 * sum(len(item.tally) > _MANY for item in blobs) >= len(several):
        return f"{seeming} up to {fullest} values marks one region, in {len(blobs):,} of them.", are_blobs
    return "", False


def _values_decide_areas(facts: list[Facts]) -> bool:
    """Says whether a value is about as large in every mask, as an eye is. An object's number is chance."""
    areas = [np.log(item.tally[1:, PIXELS]) for item in facts]
    deviations = np.concatenate([of_mask - of_mask.mean() for of_mask in areas])
    _, which, counts = np.unique(np.concatenate([item.tally[1:, VALUE] for item in facts]), False, True, True)
    if len(deviations) == len(counts):  # no value comes twice
        return False
    within = deviations - (np.bincount(which, deviations) / counts)[which]
    return bool(np.square(within).sum() / (len(deviations) - len(counts)) < (1 - _TIED) * deviations.var())
