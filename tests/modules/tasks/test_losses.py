import math

import numpy as np
import pytest
import tensorflow as tf

from maskline import load_config
from maskline.modules.config.schema import Plan
from maskline.modules.tasks.losses import class_weights, make_loss
from tests.samples import described

# Four pixels in two images: the chance of the defect, and the truth. The last is ignored.
CHANCES, TRUTH = [0.2, 0.9, 0.6, 0.99], [0, 1, 1, 255]
LOSSES = [-math.log(0.8), -math.log(0.9), -math.log(0.6)]
DEFECT_DICE = 1 - (2 * 1.5 + 1) / (1.7 + 2 + 1)


def loss(*settings, chances=CHANCES, truth=TRUTH):
    logits = np.log([[1 - chance, chance] for chance in chances], dtype=np.float32).reshape(2, 1, -1, 2)
    config = Plan.of(load_config(overrides=[f"train.{setting}" for setting in settings])).train
    return float(make_loss(config, described())(tf.constant(logits), np.reshape(truth, (2, 1, -1))))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["loss=cross_entropy"], sum(LOSSES) / 3),
        (["loss=cross_entropy", "class_weights={crack: 3}"], (LOSSES[0] + 3 * LOSSES[1] + 3 * LOSSES[2]) / 7),
        (["loss=focal"], (0.04 * LOSSES[0] + 0.01 * LOSSES[1] + 0.16 * LOSSES[2]) / 3),
        (["loss=dice"], (DEFECT_DICE + 1 - (2 * 0.8 + 1) / (1.3 + 1 + 1)) / 2),
        (["loss=dice", "overlap_background=false"], DEFECT_DICE),
        (["loss=squared_dice", "overlap_background=false"], 1 - 4 / (0.04 + 0.81 + 0.36 + 2 + 1)),
        (["loss=tversky", "overlap_background=false"], 1 - (1.5 + 0.5) / (1.5 + 0.3 * 0.2 + 0.7 * 0.5 + 0.5)),
        (["loss=l2", "overlap_background=false"], (0.04 + 0.01 + 0.16) / 2),
        (["loss=adaptive", "overlap_background=false"], DEFECT_DICE),
        (["loss={cross_entropy: 0.5, dice: 2}", "overlap_background=false"], sum(LOSSES) / 6 + 2 * DEFECT_DICE),
    ],
)
def test_each_loss_by_hand(settings, expected):
    assert loss(*settings) == pytest.approx(expected, rel=1e-5)


def test_adaptive_is_cross_entropy_while_the_overlap_is_poor():
    poor = loss("loss=adaptive", "overlap_background=false", chances=[0.5, 0.1, 0.1, 0.5])
    assert poor == pytest.approx(-(math.log(0.5) + 2 * math.log(0.1)) / 3, rel=1e-5)


@pytest.mark.parametrize(
    ("defect", "speck", "column", "expected"),
    [
        (2, -20, 30, math.log1p(math.exp(-2)) / 2),
        (20, 3, 30, math.log1p(math.exp(3)) / 4),  # in one of the two samples
        (20, 3, 4, 0),  # beside the label
        (20, 3, 39, 0),  # ignored
    ],
)
def test_peaks_costs_a_missed_defect_and_a_false_speck_however_small_they_are(defect, speck, column, expected):
    logits, truth = np.zeros((2, 40, 40, 2), np.float32), np.zeros((2, 40, 40), np.int32)
    truth[0, 0, 0], truth[:, :, 39] = 1, 255
    logits[..., 1], logits[0, 0, 0, 1], logits[0, 0, column, 1] = -20, defect, speck
    config = Plan.of(load_config(overrides="train.loss=peaks")).train
    assert float(make_loss(config, described())(tf.constant(logits), truth)) == pytest.approx(expected, abs=1e-4)


def test_a_batch_of_only_ignored_pixels_costs_nothing():
    assert loss("loss=cross_entropy+dice+focal+tversky+l2+peaks", truth=[255] * 4) == 0


def test_a_coarse_logit_is_held_against_the_shares_of_its_pixels():
    config = Plan.of(load_config(overrides="train.loss=cross_entropy")).train
    logits, truth = np.log([[[[0.2, 0.8], [0.9, 0.1]]]], dtype=np.float32), np.array([[[1, 1, 0], [0, 255, 0]]])
    expected = -(2 * math.log(0.8) + math.log(0.2) + 2 * math.log(0.9)) / 5
    assert float(make_loss(config, described(), 2)(tf.constant(logits), truth)) == pytest.approx(expected, rel=1e-5)


def test_rare_classes_weigh_more_unless_their_weight_is_stated():
    config = Plan.of(load_config(overrides=["train.class_balance=0.5", "train.class_weights={class_3: 7}"])).train
    assert class_weights(config, described(pixels=(64, 16, 4, 16, 1))) == pytest.approx([0.5, 1, 2, 7, 4], rel=1e-3)
