"""From maps to objects, and from objects to scores and verdicts."""

import numpy as np
import pytest
import tensorflow as tf
from pycocotools import mask as coco
from scipy import ndimage

from docs.maskline_client import decode_objects
from maskline import load_config
from maskline.modules.config.gate import GateConfig
from maskline.modules.data.labels.objects import packed
from maskline.modules.evaluation.gate.decision import decide
from maskline.modules.evaluation.gate.measures import Rival
from maskline.modules.evaluation.gate.verdict import why_incomparable
from maskline.modules.evaluation.metrics import describe_joined_regions
from maskline.modules.evaluation.scoring import Scorer
from maskline.modules.exports.card import ObjectThresholds
from maskline.modules.labelling.suspects import deepest_waist
from maskline.modules.planning.plan import Machine, Situation
from maskline.modules.planning.planner import make_plan
from maskline.modules.tasks import objects, task_of
from maskline.modules.tasks.counts import Predicted, score
from maskline.modules.tasks.matching import Matching, object_scores
from scripts.object_data import draw_cells
from tests.evaluations import card_for as card_of
from tests.exports import card_for
from tests.objects import perfect_outputs
from tests.samples import described, random_for

CARD = card_for(task="objects", objects=ObjectThresholds())
DATA = described(pixels=(1, 1), task="objects", object_diameters=(12, 20, 26))


def decoded(outputs, rows=10**6, card=CARD):
    builder = task_of(card).decoder(card, with_regions=True)
    for top in range(0, outputs.shape[1], rows):
        builder.add(outputs[:, top : top + rows].copy())
    return builder


def labels_of(numbers, mask=None):
    return packed((numbers > 0).astype(np.uint8) if mask is None else mask, numbers.astype(np.int32))


def scores_of(true, predicted, mask=None):
    counts = Matching.of(labels_of(true, mask), (predicted > 0).astype(np.uint8), predicted).counts(2)
    return object_scores(counts["objects"], counts["count_error"][-1])


def test_perfect_maps_give_the_objects_back_whatever_their_size():
    rows, columns = np.indices((400, 700))
    large = (np.hypot(rows - 200, np.abs(columns - 350) - 150) < 170) * (1 + (columns >= 350))
    for numbers in (draw_cells(0, (200, 240))[1], large):
        scores = scores_of(numbers, decoded(perfect_outputs(numbers)).objects())
        assert scores["f1"] > 0.97 and scores["panoptic_quality"] > 0.93 and scores["merged"] == 0


def test_bands_change_no_object_and_few_rows_wait(monkeypatch):
    outputs = perfect_outputs(draw_cells(1, (400, 100))[1])
    whole = decoded(outputs).objects()
    monkeypatch.setattr(objects, "_PIXELS_AT_ONCE", 2000)
    builder = decoded(outputs, rows=7)
    assert sum(len(mask) for mask, _ in builder._waiting) < 70
    np.testing.assert_array_equal(builder.objects(), whole)
    np.testing.assert_array_equal(builder.mask(), outputs[1] > 0)


def test_a_speck_whose_flow_leads_elsewhere_is_no_object():
    outputs = perfect_outputs(numbers := draw_cells(4)[1])
    row, column = np.unravel_index(
        ndimage.distance_transform_edt(np.pad(numbers == 0, 1))[1:-1, 1:-1].argmax(), numbers.shape
    )
    outputs[1, row - 3 : row + 3, column - 3 : column + 3], outputs[3, row - 3 : row + 3, column - 3 : column + 3] = (
        20,
        1,
    )
    builder = decoded(outputs)
    assert builder.mask()[row, column] == 1 and builder.objects()[row, column] == 0


def test_the_client_decodes_the_same_objects():
    outputs = perfect_outputs(draw_cells(2)[1])
    outputs += random_for(2).normal(0, 0.03, outputs.shape).astype(np.float32)
    card = CARD.model_copy(update={"objects": ObjectThresholds(min_area=60)})
    builder = decoded(outputs, card=card)
    assert np.bincount(builder.objects().ravel()).min() >= 60
    np.testing.assert_array_equal(decode_objects(builder.mask(), outputs[2:], card.model_dump()), builder.objects())


def test_each_object_is_measured_on_its_own_pixels():
    rows, columns = np.indices((40, 60)) + 0.5
    numbers = (np.hypot(rows - 20, columns - 35) < 15) + 2 * (np.hypot(rows - 20, columns - 12) < 6)
    image = np.dstack([1000 * numbers, np.indices(numbers.shape)[1]]).astype(np.uint16)
    large, small = decoded(perfect_outputs(numbers), rows=16).regions(lambda top, bottom: image[top:bottom])
    assert (large.id, large.area, large.centre_x, large.centre_y) == (1, (numbers == 1).sum(), 35, 20)
    assert (small.id, small.mean_intensity, small.max_intensity) == (2, [2000, 11.5], [2000, 17])


def test_found_merged_split_and_ignored_objects_are_counted():
    true = np.repeat([[1, 1, 2, 2, 3, 3, 3, 4, 4, 0, 0, 5, 5]], 4, 0)
    drawn = np.repeat([[1, 1, 1, 1, 2, 3, 4, 5, 5, 5, 6, 0, 0]], 4, 0)
    mask = (true > 0).astype(np.uint8)
    mask[:, 10] = 255
    expected = {"true": 5, "predicted": 5, "found": 1, "merged": 2, "split": 1, "count_error": 0, "f1": 0.2}
    assert scores_of(true, drawn, mask) == expected | {"panoptic_quality": pytest.approx(2 / 15, abs=1e-6)}
    assert scores_of(true, 0 * true)["count_error"] == 1 and scores_of(0 * true, 0 * true)["f1"] is None
    assert scores_of(true, true, mask * (1 + (mask == 1)).astype(np.uint8))["found"] == 0  # of another class


@pytest.mark.parametrize("seed", range(3))
def test_the_matches_are_those_of_pycocotools(seed):
    true = draw_cells(seed)[1].astype(np.int32)
    drawn = np.roll(true, (3, 2 + seed), (0, 1))
    codes = [[coco.encode(np.asfortranarray(side == at)) for at in np.unique(side)[1:]] for side in (true, drawn)]
    iou = coco.iou(*codes, [0] * len(codes[1]))
    scores = scores_of(true, drawn)
    assert 0 < scores["found"] == (iou > 0.5).sum() < scores["true"]
    assert scores["panoptic_quality"] == pytest.approx(2 * iou[iou > 0.5].sum() / sum(iou.shape), abs=1e-5)


def scored(data, **models):
    scorer = Scorer(data)
    for seed in range(12):
        numbers = draw_cells(seed)[1].astype(np.int32)
        mask = (numbers > 0).astype(np.uint8)
        predictions = {role: Predicted(mask, objects=numbers if parts else None) for role, parts in models.items()}
        scorer.add(
            labels_of(numbers) if data.has_objects else mask, predictions, file=str(seed), group=str(seed), slices=[]
        )
    return scorer


@pytest.mark.parametrize(("candidate", "baseline", "decision"), [(False, True, "worse"), (True, False, "passed")])
def test_the_gate_stops_a_model_that_merges_objects_though_its_pixels_are_perfect(candidate, baseline, decision):
    scorer = scored(DATA, candidate=candidate, baseline=baseline)
    metrics = scorer.metrics() | {"blind": score(np.array([[9, 0, 0], [9, 0, 0]]), DATA.class_names)}
    verdict = decide(metrics, scorer.results(), DATA, [Rival("baseline", "the live model", [0, 1])], GateConfig())
    assert (verdict.decision, verdict.metrics["miou"]) == (decision, 1)
    failed = [check.rule for check in verdict.checks if check.outcome == "failed"]
    assert failed[:2] == ["gate.max_f1_drop", "gate.max_count_error_rise"] * (decision == "worse")


def test_a_first_model_that_finds_no_object_is_not_released():
    scorer, numbers = Scorer(DATA), draw_cells(0)[1].astype(np.int32)
    as_one = Predicted((numbers > 0).astype(np.uint8), objects=np.sign(numbers))
    scorer.add(labels_of(numbers), {"candidate": as_one}, file="a", group="a", slices=[])
    metrics = scorer.metrics() | {"blind": score(np.array([[9, 0, 0], [9, 0, 0]]), DATA.class_names)}
    verdict = decide(metrics, scorer.results(), DATA, [], GateConfig())
    assert verdict.decision == "below_floor" and "finds 0 of" in verdict.reasons[0]


def test_a_model_of_objects_is_not_replaced_by_one_of_classes():
    assert "data.objects=true" in why_incomparable(card_of(DATA), described(pixels=(1, 1)))
    assert why_incomparable(card_of(described(pixels=(1, 1))), DATA) is None


def test_a_model_of_classes_is_told_that_it_joins_regions():
    true, scorer = np.zeros((9, 30), np.uint8), Scorer(described(pixels=(1, 1)))
    true[2:7, 1::3] = true[2:7, 2::3] = 1
    drawn = true.copy()
    drawn[4, 1:8] = drawn[4, 20:23] = 1
    scorer.add(true, {"candidate": Predicted(drawn), "exact": Predicted(true)}, file="a", group="a", slices=[])
    text, of_exact = map(describe_joined_regions, scorer.metrics().values())
    assert text.startswith("It joins 5 true regions into 2,") and of_exact is None


def test_the_loss_wants_a_flow_that_turns_with_the_image():
    numbers = draw_cells(3)[1]
    config = make_plan(load_config(overrides=["train.steps=1"]), Situation(DATA, 9)).plan.train
    loss_of = task_of(DATA).loss(config, DATA)

    def loss(outputs, numbers):
        return float(loss_of(tf.constant(outputs.transpose(1, 2, 0)[None]), tf.constant(labels_of(numbers)[None])))

    right = loss(perfect_outputs(numbers), numbers)
    assert loss(perfect_outputs(numbers.T), numbers.T) == pytest.approx(right, rel=1e-3)
    assert loss(perfect_outputs(numbers).swapaxes(1, 2), numbers.T) > right + 0.5


@pytest.mark.parametrize(("small", "seconds", "scale"), [(3, 900, 2), (9, 900, 1), (40, 900, 0.25), (20, 30, 0.35)])
def test_the_plan_takes_its_scale_from_the_small_objects(small, seconds, scale):
    data = described((900, 900), task="objects", object_diameters=(small, 50, 300))
    situation = Situation(data, 300, Machine(flops=1e11, precision="float32", reason=""))
    assert make_plan(load_config(overrides=[f"train.time_budget={seconds}"]), situation).plan.model.scale == scale


def test_two_objects_under_one_label_are_told_from_one_that_the_model_splits():
    rows, columns = np.indices((50, 80))
    pair, single = np.hypot(rows - 25, np.abs(columns - 40) - 15) < 16, np.hypot(rows - 25, (columns - 40) / 2) < 16

    def waist(inside):
        return deepest_waist(labels_of(inside.astype(int)), inside.astype(np.uint8), inside * (1 + (columns >= 40)))

    assert waist(pair) > 0.05 > 0.01 > waist(single)
