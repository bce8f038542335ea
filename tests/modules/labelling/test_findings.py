import numpy as np
import pytest

from maskline.modules.labelling import suspects
from maskline.modules.labelling.suspects import evidence_of, judged


def discs(*places):
    rows, columns = np.indices((100, 120))
    mask = np.zeros((100, 120), np.uint8)
    for row, column, radius, index in places:
        mask[np.hypot(rows - row, columns - column) < radius] = index
    return mask


TRUE = discs((30, 30, 14, 1), (70, 85, 16, 2))
PROBABILITIES = (0.02 + 0.94 * np.eye(3)[TRUE[::2, ::2]]).transpose(2, 0, 1)
BOXES = np.zeros_like(TRUE)
BOXES[17:44, 17:44], BOXES[55:86, 70:101] = 1, 2
SPOILED = {
    suspects.MISSED: TRUE * (TRUE == 1),
    suspects.SHIFTED: np.roll(TRUE, (6, -7), (0, 1)),
    suspects.BOX: BOXES,
    suspects.SWAPPED: np.array([0, 2, 1], np.uint8)[TRUE],
    suspects.OTHER: discs((75, 25, 20, 1), (20, 90, 9, 2)),
}


@pytest.mark.parametrize("finding", SPOILED)
def test_each_mistake_is_named_and_ranks_above_a_rough_outline(finding):
    rough, partly = discs((31, 30, 15, 1), (70, 84, 15, 2)), np.where(np.arange(120) < 60, TRUE, np.uint8(255))
    labels = (SPOILED[finding], rough, partly, *[TRUE] * 8)
    (score, named), *sound = judged([evidence_of(label, PROBABILITIES, 0) for label in labels])
    assert named == finding and score > 2 * max(other for other, _ in sound)


def test_boxes_are_no_mistake_where_all_labels_are_boxes():
    assert suspects.BOX not in dict(judged([evidence_of(BOXES, PROBABILITIES, 0)] * 3)).values()


def test_a_weak_fold_accuses_nobody_and_an_inverted_mask_still_ranks_first():
    spot, everywhere = discs((30, 30, 6, 1)), np.stack([np.full((50, 60), 0.1), np.full((50, 60), 0.9)])
    evidence = [evidence_of(label, everywhere, 0) for label in (1 - spot, *[spot] * 11)]
    assert suspects.is_weak(evidence, steps=1000)
    (score, named), *others = judged(evidence, range(12))
    assert named == suspects.SWAPPED and 0 < score < 0.7 and set(others) == {(0, suspects.NOT_JUDGED)}


def test_a_fold_that_agrees_with_most_labels_is_not_weak_after_few_steps():
    labels = [*SPOILED.values(), *[TRUE] * 8]
    assert not suspects.is_weak([evidence_of(label, PROBABILITIES, 0) for label in labels], steps=20)
