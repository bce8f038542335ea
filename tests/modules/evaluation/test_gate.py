import numpy as np
import pytest

from maskline.modules.config.schema import GateConfig
from maskline.modules.data.description import ClassInfo
from maskline.modules.evaluation import blind
from maskline.modules.evaluation.confusion import count_confusion, score, translation
from maskline.modules.evaluation.gate import Baseline, refusals

NAMES = ["a", "b", "c"]


def scores(rows):
    return score(np.pad(np.array(rows), ((0, 0), (0, 1))), NAMES[: len(rows)])


def test_scores_by_hand_with_an_ignored_pixel_and_an_absent_class():
    truth = np.array([0, 0, 0, 1, 1, 255], np.uint8)
    result = score(count_confusion(truth, np.array([0, 0, 1, 1, 2, 1]), 3), NAMES)
    assert result["iou"] == {"a": 2 / 3, "b": 1 / 3, "c": None}
    assert result["dice"] == {"a": 4 / 5, "b": 2 / 4, "c": None}
    assert (result["miou"], result["pixel_accuracy"]) == (0.5, 3 / 5)


def test_classes_are_matched_by_name_and_made_up_names_by_value():
    data = [
        ClassInfo(name="crack", value=1),
        ClassInfo(name="spot", value=2),
        ClassInfo(name="dent", value=3),
    ]
    model = [
        ClassInfo(name="spot", value=1),
        ClassInfo(name="rust", value=2),
        ClassInfo(name="class_3", value=3, named=False),
    ]
    assert translation(model, data).tolist() == [1, 3, 2]


def test_the_blind_predictor_follows_position():
    masks = [np.repeat([[0], [top]], 5, axis=0).repeat(7, axis=1) for top in (1, 1, 255, 255, 255, 0)]
    commonest = sum(blind.votes(mask, 2) for mask in masks).argmax(-1)
    assert blind.predict_blind(commonest, 4, 2).tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize("classes", [2, 3])
def test_guessing_does_not_beat_the_blind_predictor(classes):
    always_first = scores([[300] + [0] * (classes - 1)] * classes)
    guessing = scores([[300 // classes] * classes] * classes)
    assert "ignores the image" in refusals(guessing, always_first, None, GateConfig())[0]


def test_each_rule_gives_its_reason():
    always_first, good, better = (
        scores([[90, 0], [10, 0]]),
        scores([[88, 2], [2, 8]]),
        scores([[89, 1], [1, 9]]),
    )
    assert refusals(good, always_first, None, GateConfig()) == []
    assert refusals(good, always_first, Baseline(4, good, NAMES[:2]), GateConfig()) == []
    floor, drop = refusals(good, always_first, Baseline(4, better, NAMES[:2]), GateConfig(min_miou=0.9))
    assert "0.8116 is below the floor of 0.9" in floor
    assert "0.8116, and version 4 gets 0.8981" in drop
    assert refusals(good, always_first, Baseline(4, better, NAMES[:2]), GateConfig(max_drop=0.1)) == []


def test_nan_and_a_one_class_test_split_pass_nothing():
    always_first = scores([[90, 0], [10, 0]])
    assert refusals({**scores([[90, 0], [0, 10]]), "miou": float("nan")}, always_first, None, GateConfig())
    perfect = scores([[90, 0], [0, 0]])
    assert "fewer than two classes" in refusals(perfect, perfect, None, GateConfig(blind_margin=0))[0]
