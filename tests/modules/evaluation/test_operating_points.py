import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from maskline.modules.evaluation.metrics import metrics_of
from maskline.modules.evaluation.operating_points import Aim, Curve, Point, frontier
from maskline.modules.tasks.counts import Predicted, Truth, add_counts
from tests.samples import described


def blobs(random, values):
    return random.choice(np.array(values, np.uint8), (5, 6)).repeat(2, 0).repeat(3, 1)


@given(st.integers(0, 10_000))
def test_the_curve_counts_as_the_gate_does(seed):
    random, data, sizes = np.random.default_rng(seed), described(pixels=(9, 1, 1)), (0, 7, 19)
    truths = [blobs(random, values) for values in ([0, 0, 0, 1, 2, 255], [0, 0, 1], [0], [0, 255], [255])]
    masks = [np.roll(blobs(random, [0] * 8 + [1, 2]), 1, 1) for _ in truths]
    curve = Curve(data.is_foreground, [0.5], sizes)
    for truth, mask in zip(truths, masks, strict=True):
        curve.add(truth, [mask])
    for size, point in zip(sizes, curve.points(), strict=True):
        total = {}
        for truth, mask in zip(truths, (mask.copy() for mask in masks), strict=True):
            for index in (1, 2):
                labels = ndimage.label(mask == index, np.ones((3, 3)))[0]
                mask[(labels > 0) & (np.bincount(labels.ravel())[labels] < size)] = 0
            total = add_counts(total, Truth(truth, data).count(Predicted(mask)))
        gate = metrics_of(total, data)
        assert (point.recall, point.false_alarm_rate) == (gate["regions"]["recall"], gate["false_alarm_rate"])
        assert point.iou == pytest.approx(
            np.mean([value for value in list(gate["iou"].values())[1:] if value is not None])
        )


def point(threshold, found, alarms, iou=0.5, clean=100):
    return Point(threshold, 0, found / 100, found, 100, alarms / clean if clean else None, alarms, clean, alarms, iou)


def test_an_aim_is_met_with_room_to_spare_where_that_is_possible():
    points = [point(0.1, 95, 40, 0.3), point(0.3, 86, 12), point(0.5, 80, 4, 0.6), point(0.7, 70, 5), point(0.9, 0, 0)]
    assert Aim().best_of(points).threshold == 0.5
    assert Aim(0.8).best_of(points).threshold == 0.3
    assert Aim(0.8, 0.05).best_of(points).threshold == 0.5
    assert Aim(0.9, 0.1).best_of(points) is None
    assert Aim(max_false_alarms=0).best_of(points) is None  # to find nothing is no answer
    assert Aim(max_false_alarms=0.5).best_of([point(0.5, 80, 0, clean=0)]) is None
    assert [point.threshold for point in frontier(points)] == [0.5, 0.3, 0.1]
