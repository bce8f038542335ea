from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from maskline.modules.data.labels.objects import packed
from maskline.modules.evaluation.metrics import metrics_of
from maskline.modules.evaluation.operating_points import Aim, Curve, ObjectCurve, Point, frontier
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


def test_objects_are_tuned_for_their_count_and_not_for_their_pixels():
    true = np.zeros((40, 40), np.int32)
    true[:10, :10], true[:10, 10:20], true[20:30, :10] = 1, 2, 3
    merged, specked = np.where(true == 2, 1, true), true.copy()
    specked[35:37, 35:37] = 4
    curve = ObjectCurve([0.3, 0.5], [0, 8, 128])
    for _ in range(2):
        drawn = [((numbers > 0).astype(np.uint8), numbers) for numbers in (merged, specked)]
        curve.add(packed((true > 0).astype(np.uint8), true), drawn)
    points = curve.points()
    assert [(point.found, point.false_regions, round(6 * point.count_error)) for point in points] == [
        *[(2, 2, 2), (2, 2, 2), (0, 2, 4)],
        *[(6, 2, 2), (6, 0, 0), (0, 0, 6)],
    ]
    assert curve.best(points[0]) == points[4]
    as_good = replace(points[4], threshold=None, min_region=None)
    assert curve.best(as_good) is as_good
