"""What every network must do."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.schema import describe_settings
from maskline.modules.exports.saved_model import export_model
from maskline.modules.models.folding import fold_frozen
from maskline.modules.models.layers import BatchNorm
from maskline.modules.models.network import ARCHITECTURES, build_network, named_weights, set_weights
from maskline.modules.training.setup.job_planner import load_initial_weights
from tests.exports import card_for, with_random_weights

pytestmark = pytest.mark.integration


def choices(name):
    return describe_settings(ModelConfig())[name]["choices"]


VARIANTS = [{"architecture": name} for name in ARCHITECTURES]
for option in ("normalisation", "upsampling", "activation", "initialiser"):
    VARIANTS += [{option: choice} for choice in choices(option)[1:]]
VARIANTS += [{"dropout": 0.3}]
VARIANTS += [{"encoder": "resnet18", "depth": None, "encoder_stages": 2, "output_stride": stride} for stride in (1, 4)]


def build(classes=3, channels=3, precision="float32", **options):
    keras.utils.set_random_seed(0)
    return build_network(ModelConfig(**{"depth": 2, "width": 4, **options}), channels, classes, precision)


def images(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.fixture(scope="module", params=VARIANTS, ids=lambda options: "-".join(map(str, options.values())))
def network(request):
    return build(**request.param)


def test_any_input_size(network):
    for size in ((1, 1), (17, 35)):
        assert network(images(1, *size, 3)).shape == (1, *size, 3)


def test_every_weight_gets_a_finite_gradient(network):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.sin(network(images(2, 32, 32, 3), training=True)))
    for weight, gradient in zip(network.trainable_weights, tape.gradient(loss, network.trainable_weights), strict=True):
        assert np.isfinite(gradient).all(), weight.path
        assert np.any(gradient) or weight.name == "bias", weight.path  # a norm layer cancels the bias before it


def test_save_and_reload(network, tmp_path):
    network.save(tmp_path / "network.keras")
    reloaded = keras.saving.load_model(tmp_path / "network.keras")
    np.testing.assert_array_equal(reloaded(images(1, 9, 20, 3)), network(images(1, 9, 20, 3)))
    assert len(named_weights(reloaded)) == len(network.weights)


@pytest.mark.parametrize(
    ("architecture", "channels", "classes", "count"),
    [("xception", 3, 3, 2_058_979), ("nvidia-tiny", 1, 2, 1_850_305), ("nvidia-original", 1, 2, 29_137_793)],
)
def test_the_published_parameter_counts(architecture, channels, classes, count):
    assert build(classes, channels, architecture=architecture).count_params() == count


def test_the_config_offers_every_architecture():
    assert set(choices("architecture")) == {*ARCHITECTURES, "none"}


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "prelu"},
        {"activation": "crelu", "normalisation": "group"},
        {"width": 20, "normalisation": "none"},
    ],
)  # the last has as many channels as columns
def test_channels_first_computes_the_same_from_the_same_weights(options):
    last, first = with_random_weights(build(**options)), build(compute_layout="nchw", **options)
    set_weights(first, {name: weight.numpy() for name, weight in named_weights(last).items()})
    compiled = tf.function(lambda batch: first(batch, training=True), jit_compile=True, autograph=False)
    np.testing.assert_allclose(compiled(images(2, 9, 20, 3)), last(images(2, 9, 20, 3), training=True), atol=1e-4)


def test_batch_normalisation_agrees_with_that_of_keras():
    batch = 3 * images(4, 20, 20, 5) + 7
    ours, theirs = BatchNorm(momentum=0.5), keras.layers.BatchNormalization(momentum=0.5)
    for training in (True, False):
        np.testing.assert_allclose(ours(batch, training=training), theirs(batch, training=training), atol=2e-3)


def test_the_names_that_stored_models_and_checkpoints_use():
    names = list(named_weights(build(depth=1, activation="prelu")))
    norm = [f"down0_norm1-{name}" for name in ("gamma", "beta", "moving_mean", "moving_variance")]
    assert names[:6] == ["down0_conv1-kernel", *norm, "down0_activation1-alpha"]
    assert names[-2:] == ["head-kernel", "head-bias"]


def test_weights_of_nested_layers_keep_apart_and_come_back(tmp_path):
    def nested(seed):
        keras.utils.set_random_seed(seed)
        inner = [keras.Sequential([keras.layers.Conv2D(3, 1, name="conv")]) for _ in range(2)]
        shared, image = keras.layers.Conv2D(3, 1, name="block-2"), keras.Input((None, None, 3))
        block = keras.Sequential([*inner, shared], name="block")
        return keras.Model(image, keras.layers.Conv2D(2, 1, name="head.0")(block(shared(image))))

    saved, other = nested(0), nested(1)
    assert len(named_weights(saved)) == 8
    export_model(saved, card_for(), str(tmp_path))
    load_initial_weights(other, str(tmp_path), ["dark", "light"])
    np.testing.assert_array_equal(other(images(1, 4, 4, 3)), saved(images(1, 4, 4, 3)))


@pytest.mark.parametrize("options", [{"dilation_rate": 2}, {"groups": 3}, {"activation": "relu"}], ids=str)
def test_folding_frozen_layers_changes_no_result(options):
    image = keras.Input((None, None, 3))
    features = keras.layers.Conv2D(6, 3, padding="same", use_bias=False, trainable=False, **options)(image)
    network, batch = with_random_weights(keras.Model(image, BatchNorm(trainable=False)(features))), images(2, 9, 9, 3)
    np.testing.assert_allclose(fold_frozen(network)(batch), network(batch), atol=1e-5)
