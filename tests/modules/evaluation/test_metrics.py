"""Every metric against a slow, plain calculation that shares no code with it."""

import math
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from maskline.modules.data.survey.samples import telling_keys
from maskline.modules.evaluation.gate.measures import Ratios, paired_estimate
from maskline.modules.evaluation.metrics import metrics_of
from maskline.modules.tasks.counts import Predicted, Truth, add_counts, levels_of
from maskline.modules.tasks.regions import LabelledRegions
from tests.samples import described

DATA = described(pixels=(8, 1, 1, 0))  # the last class is in no mask
NAMES = DATA.class_names


def scene(seed):
    """The truth, and probabilities that are partly right. Some images are clean, and some have ignored pixels."""
    random = np.random.default_rng(seed)
    size = (int(random.integers(110, 170)), int(random.integers(120, 200)))
    truth = np.zeros(size, np.uint8)
    for _ in range(seed % 3 and 6):
        top, left, side = (*random.integers(0, 80, 2), random.choice([3, 10, 20, 40, 110]))
        truth[top : top + side, left : left + side] = random.integers(1, 3)
    noise = ndimage.gaussian_filter(random.normal(size=(*size, 4)), (4, 4, 0)) * random.choice([2, 25])
    logits = 4 * np.eye(4)[np.roll(truth, 2 + seed % 4 * 4, 0)] + noise
    truth[:9, 30 : 30 + 40 * (seed % 2)] = 255
    return truth, np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


SCENES = [scene(seed) for seed in range(12)]
COUNTS = [Truth(t, DATA).count(Predicted(p.argmax(-1).astype(np.uint8), levels_of(p, 0))) for t, p in SCENES]
METRICS = metrics_of(reduce(add_counts, COUNTS), DATA)


def test_scores_by_pixel():
    truth = np.concatenate([t[t != 255] for t, _ in SCENES])
    predicted = np.concatenate([p.argmax(-1)[t != 255] for t, p in SCENES])
    for index, name in enumerate(NAMES[:3]):
        true, said = truth == index, predicted == index
        assert METRICS["iou"][name] == pytest.approx((true & said).sum() / (true | said).sum())
        assert METRICS["dice"][name] == pytest.approx(2 * (true & said).sum() / (true.sum() + said.sum()))
        assert METRICS["precision"][name] == pytest.approx(true[said].mean())
        assert METRICS["recall"][name] == pytest.approx(said[true].mean())
        assert METRICS["confusion_matrix"][index] == [(true & (predicted == other)).sum() for other in range(5)]
    assert [METRICS[key][NAMES[3]] for key in ("iou", "recall", "boundary_iou", "pixels")] == [None, None, None, 0]
    assert METRICS["miou"] == pytest.approx(np.mean([METRICS["iou"][name] for name in NAMES[:3]]))


def test_boundary_iou():
    def band(inside):
        rounds = round(0.02 * math.hypot(*inside.shape))
        return inside & ~ndimage.binary_erosion(inside, np.ones((3, 3)), rounds, border_value=0)

    for index, name in enumerate(NAMES[:3]):
        bands = [(band(t == index), band((p.argmax(-1) == index) & (t != 255))) for t, p in SCENES]
        expected = sum((a & b).sum() for a, b in bands) / sum((a | b).sum() for a, b in bands)
        assert METRICS["boundary_iou"][name] == pytest.approx(expected)
        assert 0 < expected < METRICS["iou"][name]


def test_region_recall_by_class_and_size():
    regions = []
    for truth, probabilities in SCENES:
        for index in (1, 2):
            labels, count = ndimage.label(truth == index, np.ones((3, 3)))
            for inside in (labels == label for label in range(1, count + 1)):
                area = inside.sum()
                size = "tiny" if area < 256 else "small" if area < 1024 else "medium" if area < 9216 else "large"
                regions.append((NAMES[index], size, np.mean(probabilities.argmax(-1)[inside] == index) >= 0.1))
    assert len({size for _, size, _ in regions}) == 4
    assert 0 < METRICS["regions"]["recall"] == np.mean([found for *_, found in regions]) < 1
    for size, counts in METRICS["regions_by_size"].items():
        assert counts["recall"] == np.mean([found for _, other, found in regions if other == size])
        for name in NAMES[1:]:
            found = [found for *kind, found in regions if kind == [name, size]]
            counted = METRICS["regions_by_class"][name]["by_size"][size]
            assert (counted["found"], counted["total"]) == (sum(found), len(found))


def test_false_alarms_and_the_scores_at_each_threshold():
    clean = np.array([not np.isin(t, (1, 2)).any() for t, _ in SCENES])
    alarms = np.array([p.argmax(-1)[t != 255].any() for t, p in SCENES])
    assert (METRICS["images"], METRICS["clean_images"]) == (12, 4)
    assert 0 < METRICS["false_alarm_rate"] == alarms[clean].mean() < 1
    assert [row["threshold"] for row in METRICS["thresholds"]] == [0.05, 0.125, 0.25, 0.5, 0.75, 0.85, 0.95, 0.99]
    for row in METRICS["thresholds"]:
        pairs = [(t[t != 255] > 0, p[..., 1:].sum(-1)[t != 255] > row["threshold"]) for t, p in SCENES]
        flagged = np.array([said.any() for _, said in pairs])
        dice = [2 * (a & b).sum() / (a.sum() + b.sum()) if (a | b).any() else 1 for a, b in pairs]
        assert (row["tpr"], row["tnr"]) == pytest.approx((flagged[~clean].mean(), 1 - flagged[clean].mean()))
        assert row["mean_image_dice"] == pytest.approx(np.mean(dice))


def test_the_order_and_the_batches_change_nothing():
    halves = [reduce(add_counts, COUNTS[start::2][::-1]) for start in (1, 0)]
    assert metrics_of(add_counts(*halves), DATA) == METRICS


def test_an_image_that_is_all_ignored_counts_nowhere():
    ones = np.ones((5, 5), np.uint8)
    ignored = Truth(ones * 255, DATA).count(Predicted(ones, ones))
    assert metrics_of(reduce(add_counts, [*COUNTS, ignored]), DATA) == METRICS | {"images": 13}


@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 2), fill=st.nothing())
)
def test_regions_from_runs_are_those_that_scipy_labels(mask):
    expected = [
        (index, area)
        for index in range(3)
        for area in np.bincount(ndimage.label(mask == index, np.ones((3, 3)))[0].ravel())[1:]
    ]
    regions = LabelledRegions(mask)
    assert sorted(zip(regions.classes, regions.areas, strict=True)) == sorted(expected)


def means(values):
    return Ratios(values[:, None], np.ones((len(values), 1)), np.ones((len(values), 1)))


def test_the_interval_of_a_mean_is_students():
    from scipy import stats

    random = np.random.default_rng(0)
    theirs = random.uniform(0.2, 0.8, 30)
    ours = theirs + random.normal(0.02, 0.05, 30)
    expected = stats.ttest_rel(ours, theirs).confidence_interval(0.95)
    assert paired_estimate(means(ours), means(theirs), np.arange(30)).interval(0.95) == pytest.approx(
        expected, abs=1e-3
    )
    # Ten copies of each image in its group are no more evidence.
    copies = [means(np.repeat(side, 10)) for side in (ours, theirs)]
    assert paired_estimate(*copies, np.repeat(np.arange(30), 10)).interval(0.95) == pytest.approx(expected, abs=1e-3)
    assert paired_estimate(*copies, np.zeros(300, int)).interval(0.95) is None


def test_only_keys_that_divide_the_images_are_sliced_by():
    images = [["source=a", f"id={n}", f"shift={n % 2}", *["note=odd"] * (n == 3)] for n in range(120)]
    assert telling_keys(images) == ("note", "shift")
