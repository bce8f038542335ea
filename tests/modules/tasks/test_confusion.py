import numpy as np

from maskline.modules.data.description import ClassInfo
from maskline.modules.tasks.counts import class_votes, count_confusion, predict_blind, score, translation

NAMES = ["a", "b", "c"]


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
    commonest = sum(class_votes(mask, 2) for mask in masks).argmax(-1)
    assert predict_blind(commonest, 4, 2).tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]
