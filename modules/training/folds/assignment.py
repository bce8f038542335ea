"""Divides the pairs into folds."""

from collections import Counter

import numpy as np

from maskline.modules.data.survey.samples import Survey
from maskline.modules.data.survey.splits import families_of, position
from maskline.modules.errors import InputError


def assign_folds(survey: Survey, count: int) -> list[list[int]]:
    """Each fold's positions in the samples. A group stays in one fold, and each class is spread over all of them."""
    samples = survey.samples
    families = families_of([own.pair for own in samples], [own.facts.image_digest for own in samples])
    if len(families) < count:
        raise InputError(
            f"The data has too few pairs for {count} folds: {len(families)}, if a group or a repeated image counts as "
            "one.\nLabel more images, or lower --folds."
        )
    classes = [frozenset().union(*(survey.classes_in(samples[at]) for at in family)) for family in families]
    frequency = Counter(index for own in classes for index in own)
    rarest = [min(((frequency[index], index) for index in own), default=(0, -1)) for own in classes]
    folds: list[list[int]] = [[] for _ in range(count)]
    dealt: dict[tuple[int, int], np.ndarray] = {key: np.zeros(count) for key in rarest}
    order = sorted(range(len(families)), key=lambda at: (rarest[at], position(samples[families[at][0]].pair)))
    for at in order:
        fold = min(range(count), key=lambda own: (dealt[rarest[at]][own], len(folds[own])))
        dealt[rarest[at]][fold] += len(families[at])
        folds[fold] += families[at]
    return [sorted(fold) for fold in folds]
