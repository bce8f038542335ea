import keras
import numpy as np
import pytest
import tensorflow as tf

from maskline.modules.config.train import PlannedTrain
from maskline.modules.training.checkpoints import State
from maskline.modules.training.optimisers import Optimiser, rate_factor

KERAS = keras.optimizers
GRADIENTS = np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)
START = np.full((3, 2), 0.5, np.float32)


def after_five_steps(**settings):
    inputs = keras.Input((3,))
    network = keras.Model(inputs, keras.layers.Dense(2, use_bias=False, name="dense")(inputs))
    network.set_weights([START])
    optimiser = Optimiser(network, PlannedTrain(**{"momentum": 0.9, "square_decay": 0.99, **settings}))
    for step, gradient in enumerate(GRADIENTS, start=1):
        optimiser.apply([tf.constant(gradient)], tf.constant(0.1), tf.constant(float(step)))
    return {name: variable.numpy() for name, variable in optimiser.variables.items()}


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"optimiser": "sgd", "nesterov": True}, lambda: KERAS.SGD(0.1, 0.9, nesterov=True)),
        ({"optimiser": "sgd", "clip_norm": 1}, lambda: KERAS.SGD(0.1, 0.9, global_clipnorm=1)),
        ({"optimiser": "sgd", "clip_value": 0.3}, lambda: KERAS.SGD(0.1, 0.9, clipvalue=0.3)),
        ({"optimiser": "rmsprop"}, lambda: KERAS.RMSprop(0.1, 0.99, 0.9)),
        ({"optimiser": "centered_rmsprop"}, lambda: KERAS.RMSprop(0.1, 0.99, 0.9, centered=True)),
        ({"optimiser": "adam"}, lambda: KERAS.Adam(0.1, 0.9, 0.99)),
        ({"optimiser": "adamw", "weight_decay": 0.3}, lambda: KERAS.AdamW(0.1, 0.3, 0.9, 0.99)),
    ],
)
def test_each_rule_agrees_with_that_of_keras(settings, reference):
    weight, optimiser = keras.Variable(START), reference()
    for gradient in GRADIENTS:
        optimiser.apply([tf.constant(gradient)], [weight])
    np.testing.assert_allclose(
        after_five_steps(**settings)["weights/dense-kernel"], weight.numpy(), rtol=1e-3, atol=1e-4
    )


def test_muon_moves_inner_kernels_alike_in_every_direction_and_leaves_the_other_weights_to_adamw():
    def changes(name):
        features = inputs = keras.Input((None, None, 3))
        for layer in ("encoder_conv", "inner", "head"):
            features = keras.layers.Conv2D(3, 2, name=layer, kernel_initializer="zeros")(features)
        optimiser = Optimiser(keras.Model(inputs, features), PlannedTrain(optimiser=name, momentum=0.9))
        for step, direction in enumerate((left * [100, 10, 1] @ right, 0 * left), start=1):
            gradients = [direction.reshape(2, 2, 3, 3), direction[0]] * 3
            optimiser.apply([tf.constant(one, tf.float32) for one in gradients], tf.constant(0.1), float(step))
        return {key: weight.numpy() for key, weight in optimiser.trainable.items()}

    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=(12, 3)), full_matrices=False)
    muon, adamw = changes("muon"), changes("adamw")
    steps = -left.T @ muon.pop("inner-kernel").reshape(12, 3) @ right.T  # the second is by momentum alone
    np.testing.assert_allclose(steps, 2 * 0.1 * 0.4 * 12**0.5 * np.eye(3), rtol=0.35, atol=1e-4)
    assert len(muon) == 5 and all(np.array_equal(weight, adamw[key]) for key, weight in muon.items())


def test_an_l2_penalty_and_the_moving_average():
    weight = average = START
    for step, gradient in enumerate(GRADIENTS):
        weight = weight - 0.1 * (gradient + 0.3 * weight)
        decay = min(0.2, step / (step + 10))
        average = decay * average + (1 - decay) * weight
    ours = after_five_steps(optimiser="sgd", momentum=0, weight_decay=0.3, average_decay=0.2)
    np.testing.assert_allclose(
        [ours["weights/dense-kernel"], ours["average/dense-kernel"]], [weight, average], atol=1e-6
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant"}, 1),
        ({"schedule": "step", "decay_steps": 200, "decay_factor": 0.8}, 0.64),
        ({"schedule": "step"}, 0.2),
        ({"schedule": "exponential", "decay_steps": 200, "decay_factor": 0.8}, 0.8**2.5),
        ({"schedule": "polynomial", "decay_power": 2, "final_factor": 0.2}, 0.2 + 0.8 * 0.25),
        ({"schedule": "cosine"}, 0.5),
        ({"schedule": "plateau"}, 0.04),
        ({"schedule": "plateau", "final_factor": 0.1}, 0.1),
    ],
)
def test_each_schedule_halfway_and_under_warm_up(settings, expected):
    assert rate_factor(PlannedTrain(**settings), 500, 0.5, 2) == pytest.approx(expected)
    assert rate_factor(PlannedTrain(**settings, warmup=0.8), 500, 0.5, 2) == pytest.approx(expected * 0.625)
    assert rate_factor(PlannedTrain(**settings, warmup_steps=1002), 500, 0.5, 2) == pytest.approx(expected / 2)


def test_the_named_metric_picks_the_weights_and_counts_plateaus():
    config, state = PlannedTrain(steps=100, best_metric="loss", plateau_patience=2, patience=3), State()
    assert [state.record_validation({"loss": loss}, config) for loss in (5, 3, 4, 4)] == [True, True, False, False]
    assert (state.plateaus, state.metrics, state.share_done(config)) == (1, {"loss": 3}, 0)
    state.record_validation({"loss": 9}, config)
    assert state.share_done(config) == 1
