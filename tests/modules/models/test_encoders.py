"""What every encoder must do. A new one is tested here by itself."""

import numpy as np
import pytest
import tensorflow as tf

from maskline import load_model
from maskline.modules.config.model import ModelConfig
from maskline.modules.conversion.converter import checked_export, to_litert
from maskline.modules.conversion.quantisation import quantise
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.errors import InputError
from maskline.modules.events import ignore
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.inference.model import StoredModel
from maskline.modules.inference.runtimes import onnxruntime_network
from maskline.modules.models import encoders
from maskline.modules.models.encoders import all_encoders
from maskline.modules.models.folding import fold_frozen
from maskline.modules.models.network import build_encoder, deepest_features, features_name, named_weights, set_weights
from maskline.modules.models.pretrained import fetch_encoder
from maskline.modules.training.setup.job_planner import load_encoder
from tests.encoders import write_weights
from tests.exports import TILES, card_for, exported, random_network
from tests.jobs import job_in, log_of, train_and_export_here
from tests.samples import photo, random_for, save

pytestmark = pytest.mark.integration

ENCODERS = all_encoders()
FAMILIES = {  # the first of each module, or else the one with a fine stage
    getattr(encoder.build, "func", encoder.build).__module__: encoder.name
    for encoder in [*reversed(ENCODERS.values()), *(one for one in ENCODERS.values() if one.fine)]
}
each_family = pytest.mark.parametrize("name", sorted(FAMILIES.values()))
IMAGE = np.random.default_rng(0).normal(size=(1, 32, 64, 3)).astype(np.float32)
# The mean size of the features at each stride, and of an eighth of those in the first corner, as timm computes them.
IN_TIMM = {
    "convnext-tiny": [(3.02783, 0.97143), (2.42714, 0.87918), (13.19536, 13.76331), (1.04309, 0.93581)],
    "dinov2-hybrid": [(2.75147, 3.07788), (2.05725, 1.93619)],
    "mobilenetv4-small": [(0.60162, 0.0), (0.85562, 1.17017), (3.13091, 3.51706), (0.0008, 0.0)],
    "resnet18": [(2.75147, 3.07788), (1.38883, 0.92559), (1.36617, 1.61033), (0.05307, 0.03454)],
}


def network_on(name, stages=2, **options):
    return random_network(encoder=name, depth=None, encoder_stages=stages, output_stride=2, pixel_path=True, **options)


@pytest.mark.parametrize("name", ENCODERS)
def test_the_features_have_the_strides_and_channels_that_it_declares(name):
    features = build_encoder(ModelConfig(encoder=name, encoder_weights="zeros/do"), 5)(np.ones((2, 37, 70, 5)))
    declared = ENCODERS[name].channels_by_stride(4) | (
        {2: features["features_2"].shape[-1]} if ENCODERS[name].has_stem else {}
    )
    assert {key: tuple(tensor.shape) for key, tensor in features.items()} == {
        features_name(stride): (2, -(-37 // stride), -(-70 // stride), width) for stride, width in declared.items()
    }


def test_unfamiliar_images_are_told_by_the_transformer_and_not_by_the_fine_stage():
    assert deepest_features(network_on("dinov2-hybrid")).shape[-1] == 2 * 384


@each_family
def test_only_the_stages_that_are_not_frozen_learn_and_folding_the_others_changes_nothing(name):
    network = network_on(name, frozen_stages=1)
    first = set(named_weights(build_encoder(ModelConfig(encoder=name, encoder_stages=1), 3)))
    learning = {
        key for key, weight in named_weights(network).items() if weight.trainable and key.startswith("encoder_")
    }
    assert learning and not learning & first
    with tf.GradientTape() as tape:
        logits = fold_frozen(network)(IMAGE, training=True)
        loss = tf.reduce_mean(tf.sin(logits))
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(loss, network.trainable_weights))
    np.testing.assert_allclose(logits, network(IMAGE, training=True), atol=2e-3)


@each_family
def test_the_onnx_graph_gives_the_same_logits_at_any_size(name):
    network = network_on(name, stages=4, channels=5)
    graph = onnxruntime_network(to_onnx(network, card_for(5, geometry=TILES)), 1)
    for size in ((32, 32), (17, 75)):
        images = np.stack([photo(number, size, 5) for number in range(2)]).astype(np.float32)
        expected = network((images - 128.5) / 10).numpy()
        assert expected[..., 1].std() > 1e-3
        np.testing.assert_allclose(graph(images), expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.slow
@each_family
def test_sixteen_bit_grey_tiles_go_through_every_export(name, tmp_path):
    saved = exported(tmp_path, 1, "uint16", 3000, network=network_on(name, 1, channels=1), geometry=TILES)
    images = [3000 + photo(0, size, 1)[..., None].astype(np.uint16) // 8 for size in ((110, 130), (37, 20))]
    assert checked_export(to_litert(saved), "litert", saved, map(Raster, images)).card.export.checked_images == 2
    windows = [image[None].astype(np.float32) for image in images]
    int8 = onnxruntime_network(quantise(StoredModel.read(saved.path).export, windows), 1)(windows[0])
    assert np.corrcoef(int8.ravel(), saved.logits(windows[0]).numpy().ravel())[0, 1] > 0.95


@pytest.mark.slow
@each_family
def test_channels_first_computes_the_same(name):
    last, first = network_on(name, 1), network_on(name, 1, compute_layout="nchw")
    set_weights(first, {key: weight.numpy() for key, weight in named_weights(last).items()})
    compiled = tf.function(first, jit_compile=True, autograph=False)
    np.testing.assert_allclose(compiled(IMAGE), last(IMAGE), atol=1e-3 * np.abs(last(IMAGE)).max())


@pytest.mark.slow
@each_family
def test_timms_own_weights_give_timms_own_features_for_colour_and_for_grey(name):
    config = ModelConfig(encoder=name, encoder_weights=ENCODERS[name].weights, pixel_path=True)
    try:
        weights = fetch_encoder(config, ignore)
    except InputError as error:
        assert "can't be downloaded" in str(error)
        pytest.skip("the Hugging Face Hub can't be reached")
    colour, grey = (build_encoder(config, channels) for channels in (3, 1))
    for network in (colour, grey):
        load_encoder(network, weights, config)
    found = {key: np.abs(tensor.numpy()) for key, tensor in colour(IMAGE).items()}
    found = [(array.mean(), array[:, 0, 0, : array.shape[-1] // 8].mean()) for array in found.values()]
    np.testing.assert_allclose(sorted(found), sorted(IN_TIMM[name]), rtol=2e-4, atol=1e-5)
    for ours, theirs in zip(grey(IMAGE[..., :1]).values(), colour(IMAGE[..., :1].repeat(3, -1)).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


TOY = """
from maskline.modules.models.encoders import Encoder, Features


def build(x, parts):
    stages = []
    for own, name in parts.stages(["a", "b", "c", "d"]):
        x = own.relu(own.conv(x, 8, 3, name, stride=2), f"{name}_relu")
        stages.append(x)
    return Features(stages)


ENCODERS = [Encoder("toy", "someone/toy", build, "a", operations=200, channels=(8,) * 4, strides=(2, 4, 8, 16))]
"""


@pytest.mark.parametrize("frozen", [0, 4])
def test_one_file_adds_an_encoder_that_trains_and_is_served(tmp_path, monkeypatch, frozen):
    monkeypatch.setattr(encoders, "__path__", [*encoders.__path__, str(save(tmp_path / "new/toy.py", TOY).parent)])
    kernels = {f"{name}.weight": random_for(name).normal(0, 0.2, (8, 3 if name == "a" else 8, 3, 3)) for name in "abcd"}
    file = write_weights(
        tmp_path / "toy.safetensors", {key: kernel.astype(np.float32) for key, kernel in kernels.items()}
    )
    settings = ["model.encoder=toy", f"model.encoder_weights={file}", f"model.frozen_stages={frozen}"]
    job = job_in(tmp_path, *settings, base=["train.steps=40", "model.input_size=16x24", "model.width=8"])
    train_and_export_here(job)

    assert bool(job.plan.train.views) == bool(frozen)
    assert log_of(job.folder, "validation")[-1]["miou"] > 0.7
    model, image = load_model(job.export_folder), np.full((16, 24, 3), 80, np.uint8)
    image[4:12, 6:16] = 170
    assert model.runtime == "onnxruntime" and np.mean(model(image).mask == (image[..., 0] > 99)) > 0.9
