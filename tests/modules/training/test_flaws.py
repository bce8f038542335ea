"""Drawn flaws, and what a U-Net is taught by them."""

import numpy as np
import pytest
import tensorflow as tf

from maskline.modules.config.train import PlannedTrain
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.models.network import named_weights
from maskline.modules.tasks.losses import make_loss, with_flaws
from maskline.modules.training.checkpoints import Checkpoint, State, write_checkpoint
from maskline.modules.training.input.flaws import perhaps_flawed
from maskline.modules.training.setup.job_planner import load_initial_weights
from tests.exports import random_network
from tests.samples import described, random_for

SIZE, BLACK = (96, 128), -2.0


def drawn(image, mask, count=60):
    draw = tf.function(lambda seed: perhaps_flawed(image, mask, 1, tf.fill(image.shape[-1:], BLACK), seed))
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


def test_nothing_is_drawn_beside_a_real_defect():
    image, mask = surface()
    mask[5, 5] = 0
    assert all((flawed == image).all() and (labels == mask).all() for flawed, labels in drawn(image, mask))


def test_a_dark_flaw_on_black_is_not_labelled():
    image, mask = surface()
    image[:, 64:] = BLACK
    dark = [labels >> 8 for flawed, labels in drawn(image, mask) if (flawed <= image).all()]
    assert any(kind[:, :64].any() for kind in dark) and not any(kind[:, 67:].any() for kind in dark)


def test_each_output_learns_only_from_what_is_known_of_it():
    data, config = described(), PlannedTrain()
    loss, labels = with_flaws(make_loss(config, data), config, data, 1), np.zeros((2, 32, 32), np.int32)
    labels[0, 4, 4], labels[1, 4, 4], labels[1, 20, 20] = 1, IGNORE + (1 << 8), IGNORE
    outputs = tf.Variable(tf.zeros([2, 32, 32, 4]))
    with tf.GradientTape() as tape:
        cost = loss(outputs, labels)
    pulls = -np.sign(tape.gradient(cost, outputs))[..., 1:]  # on the defect, the line and the spot
    assert pulls[0, 4, 4].tolist() == [1, 0, 0]  # a real defect
    assert pulls[1, 4, 4].tolist() == [0, 1, -1]  # a drawn line
    assert pulls[1, 20, 20].tolist() == [0, 0, 0]
    assert pulls[1, 10, 28].tolist() == [-1, -1, -1]


@pytest.mark.parametrize(("earlier", "later"), [(3, 5), (5, 3)])
def test_the_classes_keep_their_starting_weights_when_flaws_come_or_go(tmp_path, earlier, later):
    source, network, names = random_network(classes=earlier), random_network(classes=later), ["a", "b", "c"]
    arrays = {f"weights/{name}": weight.numpy() + 1 for name, weight in named_weights(source).items()}
    write_checkpoint(str(tmp_path), Checkpoint(State(), arrays, names, {"flaws": earlier == 5}), 1)
    fresh = named_weights(network)["head-kernel"].numpy()
    assert "anew" not in load_initial_weights(network, str(tmp_path), names)
    expected = np.concatenate([arrays["weights/head-kernel"][..., :3], fresh[..., 3:]], -1)
    np.testing.assert_array_equal(named_weights(network)["head-kernel"], expected)
