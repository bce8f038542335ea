"""One integer confusion matrix, pooled over a split, and the scores that come from it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from maskline.modules.data.description import ClassInfo
from maskline.modules.data.labels.class_list import match_classes
from maskline.modules.data.labels.mapping import IGNORE

PIXELS_AT_ONCE = 2**20  # counting takes tens of bytes for each


def in_parts(pixels: np.ndarray) -> Iterator[np.ndarray]:
    """Flat, and of a bounded length."""
    line = pixels.ravel()
    return (line[start : start + PIXELS_AT_ONCE] for start in range(0, len(line), PIXELS_AT_ONCE))


def count_values(values: np.ndarray, length: int) -> np.ndarray:  # -> [length]
    return sum((np.bincount(part, minlength=length) for part in in_parts(values)), np.zeros(length, np.int64))


def count_confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """[true class, predicted class]. The extra last column is for classes that the data doesn't have."""
    parts = (_count_runs(*part, classes) for part in zip(in_parts(truth), in_parts(predicted), strict=True))
    return sum(parts, np.zeros((classes, classes + 1), np.int64))


def _count_runs(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    # By runs of equal pixels, which are far fewer than the pixels.
    starts = np.flatnonzero(np.concatenate([[True], (truth[1:] != truth[:-1]) | (predicted[1:] != predicted[:-1])]))
    cells = truth[starts].astype(np.int32) * (classes + 1) + predicted[starts]
    counts = np.bincount(cells, np.diff(starts, append=truth.size), (IGNORE + 1) * (classes + 1))
    return counts.reshape(-1, classes + 1)[:classes].astype(np.int64)


def translation(of_model: Sequence[ClassInfo], of_data: Sequence[ClassInfo]) -> np.ndarray:
    """Maps a model's class indices to the columns of the data's confusion matrix."""
    return np.array([len(of_data) if match is None else match for match in match_classes(of_model, of_data)], np.uint8)


def score(confusion: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """A class that doesn't occur in the truth scores None, and is left out of the means."""
    hits = np.diag(confusion)
    true, predicted = confusion.sum(axis=1), confusion.sum(axis=0)[: len(names)]

    def by_class(numerators: np.ndarray, denominators: np.ndarray) -> dict[str, float | None]:
        return {name: float(numerators[at] / denominators[at]) if true[at] else None for at, name in enumerate(names)}

    iou, dice = by_class(hits, true + predicted - hits), by_class(2 * hits, true + predicted)
    return {
        "miou": mean_of(iou.values()),
        "iou": iou,
        "mean_dice": mean_of(dice.values()),
        "dice": dice,
        "pixel_accuracy": float(hits.sum() / true.sum()) if true.any() else None,
        "pixels": dict(zip(names, true.tolist(), strict=True)),
    }


def mean_of(scores: Iterable[float | None]) -> float | None:
    known = [value for value in scores if value is not None]
    return sum(known) / len(known) if known else None
