"""Holds one label against what a model that never saw it predicts, and says what may be wrong with it."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage, signal

from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.evaluation.regions import Regions

MISSED, SHIFTED, BOX = "missed object", "shifted mask", "box for an outline"
SWAPPED, OTHER, UNSEEN, OUTLINE = "swapped classes", "another image's mask", "object not seen", "outline differs"
_SIDE = 256  # at most, at which shifts are looked for
_SPECK = 2e-4  # of the image: a disagreement of this area counts half
_LEAST_BOX = 4  # pixels a side


@dataclass(frozen=True)
class Evidence:
    """Each figure is from 0 to 1."""

    disagreement: float  # one less the soft Dice score
    explained: dict[str, float]  # how much of that each kind of mistake would account for
    is_boxes: bool  # every labelled region is a filled rectangle
    is_empty: bool


def evidence_of(label: np.ndarray, probabilities: np.ndarray, background: int) -> Evidence:
    """`label` is [height, width] class indices, and `probabilities` is [classes, rows, columns] at any size."""
    marked = (label != background) & (label != IGNORE)
    is_boxes, is_empty = _is_boxes(marked), not marked.any()
    label = np.asarray(Image.fromarray(label).resize(list(probabilities.shape[:0:-1]), Image.Resampling.NEAREST))
    counted, speck = label != IGNORE, _SPECK * label.size
    # A faint haze over a large image would outweigh a small object.
    soft = np.where(probabilities > 0.1, probabilities, 0) * counted
    overlaps = np.stack([np.bincount(label.ravel(), plane.ravel(), IGNORE + 1)[: len(soft)] for plane in soft], 1)
    labelled, seen = np.bincount(label.ravel(), minlength=IGNORE + 1)[: len(soft)], overlaps.sum(0)

    def disagreement_as(order: np.ndarray) -> float:
        """If the pixels labelled `order[c]` were of the class c."""
        areas = labelled[order] + seen
        wrong = (areas - 2 * overlaps[order, np.arange(len(order))]) / (areas + speck)
        # Each class of some size counts alike, so that a small object in a scene is not lost.
        weights = np.minimum(areas / (100 * speck), 1) * (np.arange(len(order)) != background)
        return float(wrong @ weights / weights.sum()) if weights.any() else 0.0

    same = np.arange(len(soft))
    disagreement, likeliest = disagreement_as(same), overlaps.argmax(1)
    swaps = [
        np.where(same == a, b, np.where(same == b, a, same)) for a, b in enumerate(likeliest) if labelled[a] and a != b
    ]
    ours, theirs = (label != background) & counted, np.delete(soft, background, 0).sum(0)
    explained = {
        SWAPPED: disagreement - min(map(disagreement_as, swaps), default=disagreement),
        SHIFTED: _gain_of_a_shift(ours, theirs, speck),
        MISSED: _missed(ours, theirs, speck),
        UNSEEN: _unseen(ours, theirs, speck),
    }
    return Evidence(disagreement, explained, is_boxes, is_empty)


def _is_boxes(marked: np.ndarray) -> bool:
    """Rectangles that overlap have only straight, long edges too."""
    edges = [np.diff(marked, axis=axis) for axis in (0, 1)]
    corners = np.count_nonzero(np.diff(edges[0], axis=1))
    regions = Regions.of(marked)
    boxes = ndimage.find_objects(regions.labels)
    is_large = any(min(side.stop - side.start for side in box) >= _LEAST_BOX for box in boxes)
    outline = sum(map(np.count_nonzero, edges))
    return is_large and corners <= 6 * len(boxes) and _LEAST_BOX * corners <= outline


def _gain_of_a_shift(ours: np.ndarray, theirs: np.ndarray, speck: float) -> float:
    if not (ours.any() and theirs.any()):
        return 0.0
    step = -(-max(ours.shape) // _SIDE)
    first, second = (ndimage.uniform_filter(own.astype(np.float32), step)[::step, ::step] for own in (ours, theirs))
    best = signal.fftconvolve(second, first[::-1, ::-1], "same").max()
    return float(2 * (best - (first * second).sum()) / (first.sum() + second.sum() + speck / step**2))


def _missed(ours: np.ndarray, theirs: np.ndarray, speck: float) -> float:
    """How sure the model is of regions that the label hardly touches, by their share of all that is there."""
    regions = Regions.of(theirs > 0.5)
    mass = np.bincount(regions.labels.ravel(), theirs.ravel())[1:]
    lacking = mass[regions.covered_by(ours) < 0.25 * regions.areas].sum()
    return float(lacking / (regions.areas.sum() + speck))


def _unseen(ours: np.ndarray, theirs: np.ndarray, speck: float) -> float:
    regions = Regions.of(ours)
    mass = np.bincount(regions.labels.ravel(), theirs.ravel())[1:]
    return float(regions.areas[mass < 0.25 * regions.areas].sum() / (regions.areas.sum() + speck))


def judged(evidence: list[Evidence]) -> list[tuple[float, str]]:
    """Each pair's score and finding. Boxes are a mistake only in a set that is mostly outlines."""
    drawn = [own for own in evidence if not own.is_empty]
    boxes_are_odd = 2 * sum(own.is_boxes for own in drawn) < len(drawn)

    def judge(own: Evidence) -> tuple[float, str]:
        whole, parts = own.disagreement, own.explained
        if own.is_boxes and boxes_are_odd and parts[SWAPPED] < 0.7:
            finding, strength = BOX, 0.8
        elif parts[SWAPPED] > max(0.05, whole / 2):
            finding, strength = SWAPPED, parts[SWAPPED]
        elif parts[SHIFTED] > max(0.03, whole / 3) and whole - parts[SHIFTED] < 0.4:
            finding, strength = SHIFTED, parts[SHIFTED]
        elif parts[MISSED] > max(0.1, whole / 2) and parts[UNSEEN] < 0.5:
            finding, strength = MISSED, parts[MISSED]
        elif parts[UNSEEN] > 0.5 and parts[MISSED] < 0.25:
            finding, strength = UNSEEN, 0.0
        else:
            finding, strength = (OTHER, whole / 2) if whole > 0.45 else (OUTLINE, 0.0)
        return round(float(np.clip(1 - (1 - 0.8 * whole) * (1 - strength), 0, 1)), 4), finding

    return list(map(judge, evidence))
