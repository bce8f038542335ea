"""Drawn flaws, and what a U-Net is taught by them."""

import numpy as np
import pytest
import tensorflow as tf

from maskline.modules.config.train import PlannedTrain
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.tasks.losses import make_flaw_loss
from maskline.modules.training.input.flaws import perhaps_flawed
from tests.samples import described, random_for

SIZE, BLACK = (96, 128), -2.0


def drawn(image, mask, count=60):
    draw = tf.function(lambda seed: perhaps_flawed(image, mask, tf.fill(image.shape[-1:], BLACK), seed))
    return [[part.numpy() for part in draw(tf.constant([0, number], tf.int64))] for number in range(count)]


def surface(channels=1):
    return random_for(channels).normal(0, 0.3, (*SIZE, channels)).astype(np.float32), np.ones(SIZE, np.int32)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_a_flaw_is_labelled_where_it_lies_and_belongs_to_no_class(channels):
    image, mask = surface(channels)
    mask[:, :20], kinds = IGNORE, []
    for flawed, labels in drawn(image, mask):
        change, kind = np.abs(flawed - image).max(-1), labels >> 8
        kinds.append(kind.max())
        assert not change[:, :20].any() and not kind[:, :20].any()
        if kind.any():
            assert (labels[kind > 0] & 255 == IGNORE).all()
            assert change[kind > 0].mean() > max(0.1, 5 * change[labels == 1].mean())
        else:
            assert not change.any() and (labels == mask).all()
    assert min(np.bincount(kinds, minlength=3)) >= 8  # none, lines and spots


def test_a_dark_flaw_on_black_is_not_labelled():
    image, mask = surface()
    image[:, 64:] = BLACK
    dark = [labels >> 8 for flawed, labels in drawn(image, mask) if (flawed <= image).all()]
    assert any(kind[:, :64].any() for kind in dark) and not any(kind[:, 67:].any() for kind in dark)


def test_each_kind_learns_from_its_own_flaws_and_from_no_ignored_pixel():
    loss, labels = make_flaw_loss(PlannedTrain(), described()), np.zeros((1, 32, 32), np.int32)
    labels[0, 0, :3] = IGNORE + (1 << 8), IGNORE + (2 << 8), IGNORE
    outputs = tf.Variable(tf.zeros([1, 32, 32, 4]))
    with tf.GradientTape() as tape:
        cost = loss(outputs, labels)
    pulls = -np.sign(tape.gradient(cost, outputs))[0, 0, :4, 2:]
    assert pulls.tolist() == [[1, -1], [-1, 1], [0, 0], [-1, -1]]  # a line, a spot, an ignored pixel and a good one
