"""Says how likely each label is wrong, and in which way.

A model that has had little time makes mistakes of its own. So each difference counts only as much as that model is
usually right about regions of that size, over the whole set.
"""

from collections.abc import Callable, Container
from statistics import median_low

import numpy as np

from maskline.modules.data.shapes import looks_inverted
from maskline.modules.labelling.evidence import Evidence

MISSED, SHIFTED, BOX = "missed object", "shifted mask", "box for an outline"
SWAPPED, OTHER, UNSEEN, OUTLINE = "swapped classes", "another image's mask", "object not seen", "outline differs"
NONE, NOT_JUDGED = "no clear mistake", "not judged"
FEW_STEPS = 100
# A fold's usual disagreement with its labels, above which it is weak: after few training steps, and after any number.
_WEAK, _HOPELESS = 0.5, 0.9
_NEIGHBOURS = 15  # on each side, among the regions in order of size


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

    def judge(own: Evidence, is_inverted: bool) -> tuple[float, str]:
        whole, extra, unseen = own.disagreement, _unmatched(own.predicted), _unmatched(own.labelled)
        excess = max(0.0, whole - usual) / (1 - usual)
        if is_inverted and whole > 0.5:
            finding, strength = SWAPPED, 0.95
        elif own.is_boxes and boxes_are_odd:
            finding, strength = BOX, 0.9
        elif own.if_swapped < min(whole - 0.05, (whole + usual) / 2):
            finding, strength = SWAPPED, whole - own.if_swapped
        elif own.if_shifted < min(whole - 0.1, (whole + usual) / 2):
            finding, strength = SHIFTED, min(0.9, 2 * (whole - own.if_shifted))
        elif max(extra, unseen) > 0.2:
            surprises = surprise_at_extra(own.predicted), surprise_at_unseen(own.labelled)
            finding = OTHER if min(extra, unseen) > 0.5 else MISSED if extra > unseen else UNSEEN
            strength = 1 - (1 - surprises[0] * extra**0.25) * (1 - surprises[1] * unseen**0.25)
            excess *= strength
        elif own.foreground and excess > 0.1:
            finding, strength = (OTHER, excess) if excess > 0.35 else (OUTLINE, 0.0)
        else:
            finding, strength, excess = NONE, 0.0, 0.0
        return round(1 - (1 - max(0.01 * whole, 0.5 * excess)) * (1 - strength), 4), finding

    inverted = looks_inverted(np.array([own.foreground for own in evidence]))
    return [(by_label_alone if at in in_weak_folds else judge)(pair, inverted[at]) for at, pair in enumerate(evidence)]


def _unmatched(regions: np.ndarray) -> float:
    """Their share of all the regions' size."""
    sizes, is_matched = regions.T
    return float(sizes[is_matched == 0].sum() / sizes.sum()) if len(sizes) else 0.0


def _surprise(all_regions: list[np.ndarray]) -> Callable[[np.ndarray], float]:
    """For an image's largest unmatched region: how often others of its size are matched."""
    sizes, matched = np.concatenate(all_regions).T
    order = np.argsort(sizes, kind="stable")
    sizes, matched = sizes[order], matched[order]

    def surprise(regions: np.ndarray) -> float:
        if not len(unmatched := regions[regions[:, 1] == 0, 0]):
            return 0.0
        at = int(np.searchsorted(sizes, unmatched[0]))
        return float(matched[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS + 1].mean())

    return surprise
