"""Matches predicted objects with true ones, and counts those that are found, missed, merged and split."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.labels.objects import classes_of, numbers_of
from maskline.modules.tasks.counts import REGION_SIZES, Counts, Predicted, Truth
from maskline.modules.tasks.regions import LabelledRegions, summed_pairs

# objects      [classes + 1, sizes, 6]. The last row is for classes that the data doesn't have. The columns:
TRUE, FOUND, PREDICTED, OVERLAP, MERGED, SPLIT = range(6)
# count_error  [classes + 1]: by how many objects each class's count is off; and last, the count of all classes together
OVERLAP_UNIT = 10**6  # OVERLAP sums the IoU of the objects that are found
_COUNT_WEIGHT = 0.25  # of the count's error, against F1


@dataclass(frozen=True)
class Side:
    """The true objects, or the predicted ones. Each array is [1 + objects], by number."""

    classes: np.ndarray
    areas: np.ndarray  # 0 for a number that is no object
    partners: np.ndarray  # the number of the object that it matches, or 0
    merged: np.ndarray  # bool: it is one of several true objects under one predicted, or that predicted one
    split: np.ndarray  # bool: it is one of several predicted objects in one true, or that true one


@dataclass(frozen=True)
class Matching:
    """Two objects match if they are of one class, and their IoU is over 0.5. So each has at most one partner."""

    true: Side
    predicted: Side
    overlaps: np.ndarray  # each true object's IoU with its partner

    @classmethod
    def of(cls, labels: np.ndarray, mask: np.ndarray, numbers: np.ndarray) -> "Matching":
        """Matches the objects in `labels` with those that are predicted. Ignored pixels belong to no object."""
        # By runs of equal pixels, which are far fewer than the pixels.
        lines = classes_of(labels).ravel(), numbers_of(labels).ravel(), mask.ravel(), numbers.ravel()
        starts = np.flatnonzero(np.append(True, np.logical_or.reduce([line[1:] != line[:-1] for line in lines])))
        (true_classes, true, classes, drawn), lengths = (
            (line[starts] for line in lines),
            np.diff(starts, append=mask.size),
        )
        counted = lengths * (true_classes != IGNORE)
        true_areas, areas = (np.bincount(side, counted * (side > 0)) for side in (true, drawn))
        areas *= 2 * areas > np.bincount(
            drawn, lengths
        )  # what lies mostly on ignored pixels is neither right nor wrong
        true_classes, classes = _commonest(true, true_classes, lengths), _commonest(drawn, classes, lengths)

        ours, theirs, shared = summed_pairs(true, drawn, counted)
        real = (true_areas[ours] > 0) & (areas[theirs] > 0)
        ours, theirs, shared = ours[real], theirs[real], shared[real]
        iou = shared / (true_areas[ours] + areas[theirs] - shared)
        found = (iou > 0.5) & (true_classes[ours] == classes[theirs])
        covers, lies_in = 2 * shared > true_areas[ours], 2 * shared > areas[theirs]
        merged = covers & (np.bincount(theirs[covers], minlength=len(areas))[theirs] > 1)
        split = lies_in & (np.bincount(ours[lies_in], minlength=len(true_areas))[ours] > 1)

        def side(kinds: np.ndarray, sizes: np.ndarray, own: np.ndarray, other: np.ndarray) -> Side:
            partners, is_merged, is_split = (
                np.bincount(own, values, len(sizes)) for values in (other * found, merged, split)
            )
            return Side(kinds, sizes, partners.astype(int), is_merged > 0, is_split > 0)

        overlaps = np.bincount(ours, iou * found, len(true_areas))
        return cls(side(true_classes, true_areas, ours, theirs), side(classes, areas, theirs, ours), overlaps)

    def counts(self, classes: int) -> Counts:
        true, predicted, table = self.true, self.predicted, np.zeros((classes + 1, len(REGION_SIZES), 6), np.int64)

        def add(side: Side, areas: np.ndarray, column: int, amounts: Any) -> None:
            sizes = np.searchsorted(list(REGION_SIZES.values()), areas, "right") - 1
            np.add.at(table[..., column], (side.classes.clip(0, classes), sizes), (side.areas > 0) * amounts)

        overlaps = np.rint(self.overlaps * OVERLAP_UNIT).astype(np.int64)
        for column, amounts in {
            TRUE: 1,
            FOUND: true.partners > 0,
            OVERLAP: overlaps,
            MERGED: true.merged,
            SPLIT: true.split,
        }.items():
            add(true, true.areas, column, amounts)
        # A pair counts in one size, or an object near the limit of two would be an error in both.
        add(predicted, np.where(predicted.partners, true.areas[predicted.partners], predicted.areas), PREDICTED, 1)
        surplus = (table[..., PREDICTED] - table[..., TRUE]).sum(1)
        return {"objects": table, "count_error": np.abs([*surplus[:-1], surplus.sum()])}


def _commonest(numbers: np.ndarray, values: np.ndarray, pixels: np.ndarray) -> np.ndarray:  # -> [1 + objects]
    owners, kinds, sums = summed_pairs(numbers, values, pixels)
    order, commonest = np.lexsort((-kinds, sums)), np.zeros(numbers.max() + 1, np.int64)
    commonest[owners[order]] = kinds[order]  # the last one stays
    return commonest


def objects_of(predicted: Predicted, background: int) -> np.ndarray:
    """Gives a prediction's objects. Those of a model of classes are its connected regions."""
    if predicted.objects is not None:
        return predicted.objects
    regions = LabelledRegions(predicted.mask)
    numbers = (1 + np.arange(len(regions.classes), dtype=np.int32)) * (regions.classes != background)
    return regions.painted(numbers).reshape(predicted.mask.shape)


class ObjectTruth(Truth):
    def __init__(self, labels: np.ndarray, data: Description) -> None:
        super().__init__(classes_of(labels), data)
        self._labels, self._data = labels, data

    def count(self, predicted: Predicted) -> Counts:
        matching = Matching.of(self._labels, predicted.mask, objects_of(predicted, self._data.background))
        return super().count(predicted) | matching.counts(len(self._data.classes))


def counting_merit(true: Any, found: Any, predicted: Any, miscounted: Any) -> Any:
    """Gives what tuning raises: the F1, less a part of the count's error. It takes counts, or arrays of them."""
    true = np.maximum(true, 1)
    return 2 * found / (true + predicted) - _COUNT_WEIGHT * miscounted / true


def object_scores(table: np.ndarray, count_error: int | None = None) -> dict[str, Any]:
    """Computes the scores from some rows of `objects`. One with nothing to rest on is None."""
    true, found, predicted, overlap, merged, split = table.reshape(-1, 6).sum(0).tolist()
    scores = {
        "f1": 2 * found / (true + predicted) if true + predicted else None,
        "panoptic_quality": 2 * overlap / OVERLAP_UNIT / (true + predicted) if true + predicted else None,
        "true": true,
        "predicted": predicted,
        "found": found,
        "merged": merged,
        "split": split,
    }
    return scores if count_error is None else scores | {"count_error": count_error / true if true else None}
