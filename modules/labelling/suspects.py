"""Holds each label against a model that never saw it, and says how likely it is wrong, and in which way.

A model makes mistakes of its own. So a difference counts only as much as the model is usually right about regions
of that size.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from PIL import Image
from scipy import ndimage, signal
from skimage import morphology

from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.labels.objects import numbers_of
from maskline.modules.data.statistics import looks_inverted
from maskline.modules.tasks.matching import Matching
from maskline.modules.tasks.regions import Regions, patches_in

_SIDE = 256  # at most, at which shifts are looked for
_SPECK = 2e-4  # of the image: a disagreement of this area counts half
_LEAST_PART = 0.2  # of a label, for an object in it
_MATCHED, _MOST_REGIONS = 0.25, 20
_WAISTS = (0.01, 0.05)  # at which a label begins to be doubted, and at which it is a suspect
_LEAST_BOX = 4  # pixels a side

MISSED, SHIFTED, BOX = "missed object", "shifted mask", "box for an outline"
SWAPPED, OTHER, UNSEEN, OUTLINE = "swapped classes", "another image's mask", "object not seen", "outline differs"
JOINED = "two objects under one label"
NONE, NOT_JUDGED = "no clear mistake", "not judged"
FEW_STEPS = 100
# A fold's usual disagreement with its labels, above which it is weak: after few training steps, and after any number.
_WEAK, _HOPELESS = 0.5, 0.9
_NEIGHBOURS = 15  # on each side, among the regions in order of size


@dataclass(frozen=True)
class Evidence:
    disagreement: float  # one less the soft Dice score
    if_swapped: float  # the same, with the best swap of two classes
    if_shifted: float
    predicted: np.ndarray  # [regions, 2]: how large and sure each is, and whether the label has it
    labelled: np.ndarray  # [regions, 2]: how large each is, and whether the model sees it
    foreground: float  # its share of the labelled pixels
    is_boxes: bool  # every labelled region is a filled rectangle
    waist: float = 0.0  # of the label that most clearly holds two objects, by `deepest_waist`


def evidence_of(label: np.ndarray, probabilities: np.ndarray, background: int) -> Evidence:
    """Weighs a label, [height, width] class indices, against `probabilities`, [classes, rows, columns] at any size."""
    marked = (label != background) & (label != IGNORE)
    is_boxes, share = _is_boxes(marked), np.count_nonzero(marked) / max(1, np.count_nonzero(label != IGNORE))
    label = np.asarray(Image.fromarray(label).resize(list(probabilities.shape[:0:-1]), Image.Resampling.NEAREST))
    # A faint haze over a large image would outweigh a small object.
    soft, speck = np.where(probabilities > 0.1, probabilities, 0), _SPECK * label.size
    overlaps, labelled = _overlaps(label, soft)
    disagreement, same = _disagreement(overlaps, labelled, background, speck), np.arange(len(soft))
    swaps = [
        np.where(same == index, other, np.where(same == other, index, same))
        for index, other in enumerate(overlaps.argmax(1))
        if labelled[index] and index != other
    ]
    swapped = [_disagreement(overlaps[order], labelled[order], background, speck) for order in swaps]
    shifted = _disagreement(*_overlaps(_shifted(label, soft, background), soft), background, speck)
    ours, theirs = (label != background) & (label != IGNORE), np.delete(soft, background, 0).sum(0) * (label != IGNORE)
    predicted = _largest(Regions.of(theirs > 0.5), theirs**4, ours)
    drawn = _largest(Regions.of(ours), ours, theirs > 0.25)
    return Evidence(disagreement, min(swapped, default=disagreement), shifted, predicted, drawn, share, is_boxes)


def deepest_waist(labels: np.ndarray, mask: np.ndarray, objects: np.ndarray) -> float:
    """Says how much nearer to convex a labelled object gets when it is parted where the model parts it.

    A model also splits single objects by mistake, but their halves are no more convex than the whole.
    """
    numbers, waist = numbers_of(labels), 0.0
    split = Matching.of(labels, mask, objects).true.split
    for patch in patches_in(numbers * split[numbers], mask):
        parts = objects[patch.box] * patch.inside
        shares = np.bincount(parts[patch.inside]) / np.count_nonzero(patch.inside)
        large = [number for number in np.flatnonzero(shares >= _LEAST_PART) if number]
        if len(large) > 1 and shares[large].sum() > 0.75:
            waist = max(waist, min(_solidity(parts == number) for number in large) - _solidity(patch.inside))
    return waist


def _solidity(inside: np.ndarray) -> float:
    return np.count_nonzero(inside) / np.count_nonzero(morphology.convex_hull_image(inside))


def _overlaps(label: np.ndarray, soft: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the probabilities summed by [labelled class, predicted class], and each class's labelled pixels."""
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
    """Says whether a mask is drawn as boxes. Rectangles that overlap also have only straight, long edges."""
    edges = [np.diff(marked, axis=axis) for axis in (0, 1)]
    corners = np.count_nonzero(np.diff(edges[0], axis=1))
    regions = Regions.of(marked)
    boxes = ndimage.find_objects(regions.labels)
    is_large = any(min(side.stop - side.start for side in box) >= _LEAST_BOX for box in boxes)
    outline = sum(map(np.count_nonzero, edges))
    return is_large and corners <= 6 * len(boxes) and _LEAST_BOX * corners <= outline


def _shifted(label: np.ndarray, soft: np.ndarray, background: int) -> np.ndarray:
    """Moves the label to where it fits the prediction best, within a quarter of the image."""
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
    """Gives [regions, 2]: the sum of the weights in each, and whether `others` cover a good part of it."""
    sizes = np.bincount(regions.labels.ravel(), weights.ravel())[1:] / weights.size
    table = np.stack([sizes, regions.covered_by(others) >= _MATCHED * regions.areas], 1)
    return table[np.argsort(-sizes)[:_MOST_REGIONS]]


def is_weak(fold: list[Evidence], steps: int) -> bool:
    """Says whether a fold's model disagrees with so many of its labels that it can't tell which are wrong."""
    marked = [pair for pair in fold if pair.foreground]
    usual = max(median_low(pair.disagreement for pair in pairs) for pairs in (fold, marked or fold))
    return usual > (_WEAK if steps < FEW_STEPS else _HOPELESS)


def judged(evidence: list[Evidence], in_weak_folds: Container[int] = ()) -> list[tuple[float, str]]:
    """Gives each pair's score, from 0 to 1, and its finding. A pair in a weak fold is never a suspect."""
    trusted = [pair for at, pair in enumerate(evidence) if at not in in_weak_folds] or evidence
    drawn = [pair for pair in evidence if pair.foreground]
    boxes_are_odd = 2 * sum(pair.is_boxes for pair in drawn) < len(drawn)
    usual = min(0.5, float(np.median([pair.disagreement for pair in trusted if pair.foreground] or [0])))
    surprise_at_extra = _surprise([pair.predicted for pair in trusted])
    surprise_at_unseen = _surprise([pair.labelled for pair in trusted])

    def by_label_alone(pair: Evidence, is_inverted: bool) -> tuple[float, str]:
        return (0.6, SWAPPED) if is_inverted else (0.6, BOX) if pair.is_boxes and boxes_are_odd else (0.0, NOT_JUDGED)

    def judge(pair: Evidence, is_inverted: bool) -> tuple[float, str]:
        whole, extra, unseen = pair.disagreement, _unmatched(pair.predicted), _unmatched(pair.labelled)
        excess = max(0.0, whole - usual) / (1 - usual)
        if is_inverted and whole > 0.5:
            finding, strength = SWAPPED, 0.95
        elif pair.is_boxes and boxes_are_odd:
            finding, strength = BOX, 0.9
        elif pair.if_swapped < min(whole - 0.05, (whole + usual) / 2):
            finding, strength = SWAPPED, whole - pair.if_swapped
        elif pair.if_shifted < min(whole - 0.1, (whole + usual) / 2):
            finding, strength = SHIFTED, min(0.9, 2 * (whole - pair.if_shifted))
        elif max(extra, unseen) > 0.2:
            surprises = surprise_at_extra(pair.predicted), surprise_at_unseen(pair.labelled)
            finding = OTHER if min(extra, unseen) > 0.5 else MISSED if extra > unseen else UNSEEN
            strength = 1 - (1 - surprises[0] * extra**0.25) * (1 - surprises[1] * unseen**0.25)
            excess *= strength
        elif pair.foreground and excess > 0.1:
            finding, strength = (OTHER, excess) if excess > 0.35 else (OUTLINE, 0.0)
        else:
            finding, strength, excess = NONE, 0.0, 0.0
        if (joined := min(0.9, 0.7 * (pair.waist - _WAISTS[0]) / (_WAISTS[1] - _WAISTS[0]))) > strength:
            finding, strength = JOINED, joined
        return round(1 - (1 - max(0.01 * whole, 0.5 * excess)) * (1 - strength), 4), finding

    inverted = looks_inverted(np.array([pair.foreground for pair in evidence]))
    return [(by_label_alone if at in in_weak_folds else judge)(pair, inverted[at]) for at, pair in enumerate(evidence)]


def _unmatched(regions: np.ndarray) -> float:
    """Gives the unmatched regions' share of all the regions' size."""
    sizes, is_matched = regions.T
    return float(sizes[is_matched == 0].sum() / sizes.sum()) if len(sizes) else 0.0


def _surprise(all_regions: list[np.ndarray]) -> Callable[[np.ndarray], float]:
    """Says how often regions are matched that have the size of an image's largest unmatched one."""
    sizes, matched = np.concatenate(all_regions).T
    order = np.argsort(sizes, kind="stable")
    sizes, matched = sizes[order], matched[order]

    def surprise(regions: np.ndarray) -> float:
        if not len(unmatched := regions[regions[:, 1] == 0, 0]):
            return 0.0
        at = int(np.searchsorted(sizes, unmatched[0]))
        return float(matched[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS + 1].mean())

    return surprise
