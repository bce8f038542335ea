import numpy as np
import pytest
from scipy import special

from maskline import load_model
from maskline.modules.config.model import ModelConfig
from maskline.modules.evaluation.operating_points import Aim
from maskline.modules.exports.card import Evidence, logit_offset
from maskline.modules.inference.model import with_decisions
from maskline.modules.training.setup.mask_counts import count_mask, sum_mask_counts, with_shapes
from maskline.modules.training.validation.thresholds import (
    ValidationLogits,
    aimed_at,
    describe_tuning,
    tune,
    with_min_score,
)
from tests.encoders import timm_weights, write_weights
from tests.evaluations import card_for
from tests.jobs import COUNTS, job_in, pair, train_and_export_here
from tests.samples import described

pytestmark = pytest.mark.integration

SPARSE, DENSE = described(pixels=(99, 1)), described(pixels=(1, 1))
BLOB, CRACK, SPECK = np.s_[:40, :40], np.s_[60, 10:30], np.s_[80:82, 80]


def seen(true, predicted, count=8):
    """`predicted` are pairs of a place and its probability."""
    truth, logits = np.zeros((100, 100), np.uint8), np.zeros((100, 100, 2), np.float16)
    logits[..., 1] = logit_offset(0.01)
    for place in true:
        truth[place] = 1
    for place, probability in predicted:
        logits[(*place, 1)] = logit_offset(probability)
    return [(logits, truth)] * count


def test_tuning_aims_at_the_floors_and_keeps_what_was_stated():
    images = seen([BLOB, CRACK], [(BLOB, 0.99), (CRACK, 0.07)]) + seen([], [(SPECK, 0.99)])

    def aimed(aim, **stated):
        config = ModelConfig(**stated)
        return aimed_at(aim, tune(images, SPARSE, config, 1), images, SPARSE, config, 1)

    both = aimed(Aim(0.9, 0.1))
    assert both.meets_aim and both.thresholds["crack"] < 0.07 and 2 < both.min_region["crack"] <= 20
    stuck = aimed(Aim(0.9), thresholds=0.6)
    assert stuck.thresholds == {"crack": 0.6} and "No values give a region recall" in "".join(describe_tuning(stuck))


def test_faint_cracks_are_kept_though_pooled_iou_would_give_them_up():
    halo = np.s_[:40, 40:42]  # four times the crack's pixels
    images = seen([BLOB, CRACK], [(BLOB, 0.99), (halo, 0.35), (CRACK, 0.35)])
    assert tune(images, SPARSE, ModelConfig(), 1).thresholds["crack"] < 0.35
    assert tune(images, DENSE, ModelConfig(), 1).thresholds == {}


def test_faint_false_alarms_raise_the_threshold():
    images = seen([BLOB], [(BLOB, 0.99), (np.s_[50:90, 50:90], 0.65)])
    for data in (SPARSE, DENSE):
        assert tune(images, data, ModelConfig(), 1).thresholds["crack"] > 0.65


@pytest.mark.parametrize("data", [SPARSE, DENSE], ids=["sparse", "dense"])
def test_a_threshold_that_only_one_image_speaks_for_is_not_taken(data):
    usual = seen([BLOB], [(BLOB, 0.99), (np.s_[:2, :40], 0.55)], count=7)
    odd = seen([BLOB], [(BLOB, 0.99), (np.s_[50:, :], 0.65)], count=1)
    assert tune(usual + odd, data, ModelConfig(), 1).thresholds == {}
    assert tune(usual + 2 * odd, data, ModelConfig(), 1).thresholds["crack"] > 0.65


def test_specks_are_dropped_in_the_originals_pixels_unless_true_regions_are_as_small():
    predicted = [(place, 0.99) for place in (BLOB, CRACK, SPECK)]
    assert tune(seen([BLOB, CRACK], predicted), SPARSE, ModelConfig(), 4).min_region == {"crack": 16}
    tiny = np.s_[90:92, 5]
    assert tune(seen([BLOB, CRACK, tiny], [*predicted, (tiny, 0.99)]), SPARSE, ModelConfig(), 4).min_region == {}


def test_regions_as_small_as_the_training_masks_show_are_kept_though_validation_has_only_large_ones():
    images = seen([BLOB], [(BLOB, 0.99), (np.s_[60:70, 60:70], 0.99)])
    assert tune(images, SPARSE, ModelConfig(), 1).min_region == {"crack": 128}
    masks = [truth for places in ([BLOB], [BLOB, CRACK]) for _, truth in seen(places, [], count=3)]
    data = with_shapes(SPARSE, sum_mask_counts(count_mask(mask, SPARSE) for mask in masks))
    assert data.small_area(["crack"]) == 19  # the crack has 20 pixels
    assert tune(images, data, ModelConfig(), 1).min_region == {}


def test_what_is_stated_stands_and_a_few_images_tune_nothing():
    true, predicted = [BLOB, CRACK], [(BLOB, 0.99), (CRACK, 0.35), (SPECK, 0.99)]
    stated = tune(seen(true, predicted), SPARSE, ModelConfig(thresholds=0.77, min_region={"crack": 99}), 1)
    assert (stated.thresholds, stated.min_region) == ({"crack": 0.77}, {"crack": 99})
    few = tune(seen(true, predicted, count=2), SPARSE, ModelConfig(), 1)
    assert (few.thresholds, few.min_region) == ({}, {})


def test_the_result_or_the_reason_is_always_told():
    def told(count, **stated):
        images = seen([BLOB, CRACK], [(BLOB, 0.99), (CRACK, 0.35), (SPECK, 0.99)], count)
        return "\n".join(describe_tuning(tune(images, SPARSE, ModelConfig(**stated), 4)))

    assert "Tuned on 30 validation images: the threshold and the smallest region of crack." in told(30)
    assert "crack under 16 pixels" in told(30)
    assert "at least 5 images. Maskline looked at 2 of the 30 validation images, and crack is in 2." in told(2)
    assert len(told(2).splitlines()) == 1
    stated = told(2, thresholds=0.77, min_region=0)
    assert "Nothing was tuned, because your settings" in stated and "crack 0.77" in stated


def test_a_stated_least_score_is_held_against_the_new_models_good_parts():
    evidence, stated = Evidence(good=(1, 2, 3, 4, 5)), ModelConfig(min_score=2.5)
    tuning = with_min_score(tune([], SPARSE, stated, 4), evidence, Aim(), SPARSE, stated)
    assert "That flags 3 of 5 good parts" in describe_tuning(tuning, evidence)[0]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (None, {"crack": 0.047, "class_2": 0.047}),
        ({"crack": 0.9}, {"crack": 0.9, "class_2": 0.047}),
        ({"crack": 0.5}, {"class_2": 0.047}),
        (0.9, {"crack": 0.9, "class_2": 0.9}),
    ],
)
def test_a_least_score_below_zero_lowers_each_open_threshold_alike_in_a_run_and_in_predict(stated, expected):
    data, model = described(pixels=(98, 1, 1)), ModelConfig(min_score=-2, thresholds=stated)
    assert with_min_score(tune([], data, model, 4), None, Aim(), data, model).thresholds == expected
    assert with_decisions(card_for(data), stated, min_score=-2).thresholds == expected


@pytest.mark.parametrize(("aim", "is_told"), [(Aim(min_recall=0.8), True), (Aim(max_false_alarms=0.1), False)])
def test_the_run_says_if_the_least_score_cannot_aim_at_a_floor(aim, is_told):
    evidence = Evidence(good=(1, 2, 3, 4, 5))
    tuning = with_min_score(tune([], SPARSE, ModelConfig(), 4), evidence, aim, SPARSE, ModelConfig())
    assert ("does not aim at gate.min_region_recall" in describe_tuning(tuning, evidence)[-1]) == is_told


@pytest.mark.parametrize("views", [0, 1], ids=["whole network", "stored features"])
def test_validation_has_the_logits_that_the_served_model_gives_in_overlapping_tiles(tmp_path, views):
    weights = write_weights(tmp_path / "weights.safetensors", timm_weights((2, 2)))
    settings = [f"model.encoder_weights={weights}", "model.encoder_stages=2", "model.frozen_stages=2"]
    settings += [f"train.views={views}", "model.scale=1", "model.patch_size=16", "model.tile_size=96"]
    job = job_in(tmp_path, *settings, base=["train.steps=3", "model.width=4", "model.thresholds=0.5"], size=(170, 200))
    validator = train_and_export_here(job)
    model, seen = load_model(job.export_folder, "tensorflow"), validator.seen_with(validator.weights())
    assert len(seen) == COUNTS["validation"]
    image, mask = pair(100, (170, 200))
    logits, truth = seen[0]
    np.testing.assert_array_equal(truth, mask)
    served = model(image).probabilities
    assert np.ptp(served[..., 1]) > 0.2
    np.testing.assert_allclose(special.softmax(logits.astype(np.float32), -1), served, atol=0.02 if views else 0.002)


def in_tiles(images, limit):
    kept = ValidationLogits(len(images), limit)
    for logits, truth in images:
        for top in range(0, 100, 5):
            kept.add(logits[top : top + 5], truth[top : top + 5], top)
    return kept.take()


def test_regions_that_cross_bands_are_whole_again():
    images = seen([BLOB, CRACK], [(BLOB, 0.99), (CRACK, 0.35), (SPECK, 0.99)])
    np.testing.assert_equal(in_tiles(images, limit=10**6), images)


def test_huge_images_share_the_limit_and_keep_their_rare_class():
    images = seen([CRACK], [(CRACK, 0.35)], count=40)
    kept = in_tiles(images, limit=3 * images[0][0].size)
    assert sum(logits.size for logits, _ in kept) < 3.3 * images[0][0].size
    assert sum((truth == 1).any() for _, truth in kept) >= 15
    assert tune(kept, SPARSE, ModelConfig(), 1).thresholds["crack"] < 0.35
