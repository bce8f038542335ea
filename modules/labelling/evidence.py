"""Holds one label against what a model that never saw it predicts."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage, signal

from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.evaluation.regions import Regions

_SIDE = 256  # at most, at which shifts are looked for
_SPECK = 2e-4  # of the image: a disagreement of this area counts half
_MATCHED, _MOST_REGIONS = 0.25, 20
_LEAST_BOX = 4  # pixels a side


@dataclass(frozen=True)
class Evidence:
    disagreement: float  # one less the soft Dice score
    if_swapped: float  # the same, with the best swap of two classes
    if_shifted: float
    predicted: np.ndarray  # [regions, 2]: how large and sure each is, and whether the label has it
    labelled: np.ndarray  # [regions, 2]: how large each is, and whether the model sees it
    foreground: float  # its share of the labelled pixels
    is_boxes: bool  # every labelled region is a filled rectangle


def evidence_of(label: np.ndarray, probabilities: np.ndarray, background: int) -> Evidence:
    """`label` is [height, width] class indices, and `probabilities` is [classes, rows, columns] at any size."""
    marked = (label != background) & (label != IGNORE)
    is_boxes, share = _is_boxes(marked), np.count_nonzero(marked) / max(1, np.count_nonzero(label != IGNORE))
    label = np.asarray(Image.fromarray(label).resize(list(probabilities.shape[:0:-1]), Image.Resampling.NEAREST))
    # A faint haze over a large image would outweigh a small object.
    soft, speck = np.where(probabilities > 0.1, probabilities, 0), _SPECK * label.size
    overlaps, labelled = _overlaps(label, soft)
    disagreement, same = _disagreement(overlaps, labelled, background, speck), np.arange(len(soft))
    swaps = [
        np.where(same == own, other, np.where(same == other, own, same))
        for own, other in enumerate(overlaps.argmax(1))
        if labelled[own] and own != other
    ]
    swapped = [_disagreement(overlaps[order], labelled[order], background, speck) for order in swaps]
    shifted = _disagreement(*_overlaps(_shifted(label, soft, background), soft), background, speck)
    ours, theirs = (label != background) & (label != IGNORE), np.delete(soft, background, 0).sum(0) * (label != IGNORE)
    predicted = _largest(Regions.of(theirs > 0.5), theirs**4, ours)
    drawn = _largest(Regions.of(ours), ours, theirs > 0.25)
    return Evidence(disagreement, min(swapped, default=disagreement), shifted, predicted, drawn, share, is_boxes)


def _overlaps(label: np.ndarray, soft: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities summed by [labelled class, predicted class], and each class's labelled pixels."""
    line, classes = label.ravel(), len(soft)
    sums = [np.bincount(line, plane.ravel(), classes)[:classes] for plane in soft]
    return np.stack(sums, 1), np.bincount(line, minlength=classes)[:classes]


def _disagreement(overlaps: np.ndarray, labelled: np.ndarray, background: int, speck: float) -> float:
    areas = labelled + overlaps.sum(0)
    wrong = (areas - 2 * np.diag(overlaps)) / (areas + speck)
    # Each class of some size counts alike, so that a small object in a scene is not lost.
    weights = np.minimum(areas / (100 * speck), 1) * (np.arange(len(areas)) != background)
    return float(wrong @ weights / weights.sum()) if weights.any() else 0.0


def _is_boxes(marked: np.ndarray) -> bool:
    """Rectangles that overlap have only straight, long edges too."""
    edges = [np.diff(marked, axis=axis) for axis in (0, 1)]
    corners = np.count_nonzero(np.diff(edges[0], axis=1))
    regions = Regions.of(marked)
    boxes = ndimage.find_objects(regions.labels)
    is_large = any(min(side.stop - side.start for side in box) >= _LEAST_BOX for box in boxes)
    outline = sum(map(np.count_nonzero, edges))
    return is_large and corners <= 6 * len(boxes) and _LEAST_BOX * corners <= outline


def _shifted(label: np.ndarray, soft: np.ndarray, background: int) -> np.ndarray:
    """To where it fits the prediction best, within a quarter of the image."""
    step = -(-max(label.shape) // _SIDE)
    small, fit = label[::step, ::step], np.zeros(label[::step, ::step].shape)
    for index in np.setdiff1d(small, [background, IGNORE]):
        ours, theirs = (small == index).astype(np.float32), soft[index, ::step, ::step]
        fit += signal.fftconvolve(theirs, ours[::-1, ::-1], "same") / (ours.sum() + theirs.sum())
    rows, columns = (np.arange(side) - side // 2 for side in fit.shape)
    fit *= (4 * np.abs(rows[:, None]) <= len(rows)) & (4 * np.abs(columns) <= len(columns))
    if fit.max() < 1e-3:
        return label
    row, column = np.unravel_index(fit.argmax(), fit.shape)
    return ndimage.shift(label, (step * rows[row], step * columns[column]), order=0, cval=background)


def _largest(regions: Regions, weights: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[regions, 2]: the sum of the weights in each, and whether `others` cover a good part of it."""
    sizes = np.bincount(regions.labels.ravel(), weights.ravel())[1:] / weights.size
    table = np.stack([sizes, regions.covered_by(others) >= _MATCHED * regions.areas], 1)
    return table[np.argsort(-sizes)[:_MOST_REGIONS]]
