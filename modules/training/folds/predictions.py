"""Divides the pairs into folds, and keeps each fold's predictions, so that a later command goes on from there."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from maskline.modules.data.description import LEAST_GOOD_PARTS
from maskline.modules.data.survey.samples import Survey
from maskline.modules.data.survey.splits import families_of, position
from maskline.modules.errors import InputError
from maskline.modules.files import atomic_write, write_atomically
from maskline.modules.tasks.counts import Predicted

FOLDS_FOLDER = "folds"  # in a workdir


def assign_folds(survey: Survey, count: int) -> list[list[int]]:
    """Divides the samples' positions into folds. A group stays in one fold, and each class is spread over all of
    them."""
    samples = survey.samples
    families = families_of([sample.pair for sample in samples], [sample.facts.image_digest for sample in samples])
    if len(families) < count:
        raise InputError(
            f"The data has too few pairs for {count} folds: {len(families)}, if a group or a repeated image counts as "
            "one.\nLabel more images, or lower --folds."
        )
    classes = [frozenset().union(*(survey.classes_in(samples[at]) for at in family)) for family in families]
    frequency = Counter(index for shown in classes for index in shown)
    rarest = [min(((frequency[index], index) for index in shown), default=(0, -1)) for shown in classes]
    folds: list[list[int]] = [[] for _ in range(count)]
    dealt: dict[tuple[int, int], np.ndarray] = {key: np.zeros(count) for key in rarest}
    order = sorted(range(len(families)), key=lambda at: (rarest[at], position(samples[families[at][0]].pair)))
    for at in order:
        fold = min(range(count), key=lambda number: (dealt[rarest[at]][number], len(folds[number])))
        dealt[rarest[at]][fold] += len(families[at])
        folds[fold] += families[at]
    return [sorted(fold) for fold in folds]


def can_judge_parts(survey: Survey, folds: list[list[int]]) -> bool:
    """Says whether each fold leaves enough good parts to set a least score on."""
    good = [sum(survey.is_clean(survey.samples[at]) for at in fold) for fold in folds]
    return survey.require_sound().is_inspection and sum(good) - max(good) >= LEAST_GOOD_PARTS


@dataclass(frozen=True)
class FoldRecord:
    steps: int
    seconds: float  # all that was spent since the fold before


class Predictions:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def finished(self, fold: int) -> FoldRecord | None:
        try:
            return FoldRecord(**json.loads((self.folder / f"fold-{fold}.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def finish(self, fold: int, record: FoldRecord) -> None:
        write_atomically(self.folder / f"fold-{fold}.json", json.dumps(asdict(record)))

    def write(self, pair: int, mask: np.ndarray, objects: np.ndarray | None, probabilities: np.ndarray) -> None:
        # As square roots, since bytes would round small probabilities away.
        roots = np.rint(255 * np.sqrt(probabilities)).astype(np.uint8)
        with atomic_write(self.folder / f"{pair}.npz") as partial, partial.open("wb") as file:
            np.savez_compressed(file, mask=mask, roots=roots, **({} if objects is None else {"objects": objects}))  # type: ignore[arg-type]

    def of(self, pair: int) -> Predicted:
        with np.load(self.folder / f"{pair}.npz") as file:
            return Predicted(file["mask"], objects=file.get("objects"))

    def probabilities(self, pair: int) -> np.ndarray:  # -> [classes, rows, columns] at the working size
        with np.load(self.folder / f"{pair}.npz") as file:
            return np.square(file["roots"] / np.float32(255))
