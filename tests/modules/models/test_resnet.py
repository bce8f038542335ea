import keras
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from maskline import InputError
from maskline.modules.config.model import ModelConfig
from maskline.modules.exports.saved_model import export_model
from maskline.modules.models.folding import fold_frozen
from maskline.modules.models.network import build_network
from maskline.modules.training.setup.job_planner import load_encoder
from tests.encoders import timm_weights, write_weights
from tests.jobs import final_weights, job_in, log_of, train_here
from tests.samples import save

IMAGE = np.random.default_rng(0).normal(size=(1, 32, 64, 3)).astype(np.float32)
SHAPES = {"resnet18": ((2, 2), False), "resnet34": ((3, 4), False), "resnet50": ((3, 4), True)}  # of two stages


def loaded(path, encoder="resnet18", channels=3, **settings):
    usual = {"encoder_stages": 2, "output_stride": 2, "width": 4, "encoder_weights": str(path)}
    config = ModelConfig(encoder=encoder, **usual | settings)
    network = build_network(config, channels, 2)
    load_encoder(network, path.read_bytes(), config)
    return network


def deepest_features(network, image):
    last = [layer for layer in network.layers if layer.name.startswith("encoder_layer")][-1]
    return keras.Model(network.input, last.output)(image).numpy()[0]


def as_pytorch_computes(weights, blocks, bottleneck):
    def windows(x, size, stride, fill=0.0):
        padded = np.pad(x, [(size // 2,) * 2] * 2 + [(0, 0)], constant_values=fill)
        return sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride]

    def conv(x, name, norm, stride=1):
        x = np.tensordot(
            windows(x, weights[f"{name}.weight"].shape[-1], stride), weights[f"{name}.weight"], [[2, 3, 4], [1, 2, 3]]
        )
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return (x - weights[f"{norm}.running_mean"]) * scale + weights[f"{norm}.bias"]

    x = windows(conv(IMAGE[0], "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((3, 4))
    for stage, count in enumerate(blocks, start=1):
        for block in range(count):
            name, shortcut, stride = f"layer{stage}.{block}", x, 2 if stage > 1 and not block else 1
            if f"{name}.downsample.0.weight" in weights:
                shortcut = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            for number, own_stride in enumerate((1, stride, 1) if bottleneck else (stride, 1), start=1):
                x = conv(x.clip(0), f"{name}.conv{number}", f"{name}.bn{number}", own_stride)
            x = (x + shortcut).clip(0)
    return x


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "model.safetensors", timm_weights((2, 2)))


@pytest.mark.parametrize("encoder", SHAPES)
def test_features_are_those_of_pytorchs_arithmetic(tmp_path, encoder):
    weights = timm_weights(*SHAPES[encoder])
    network = loaded(write_weights(tmp_path / "model.safetensors", weights), encoder)
    expected = as_pytorch_computes(weights, *SHAPES[encoder])
    np.testing.assert_allclose(deepest_features(network, IMAGE), expected, atol=1e-4)


@pytest.mark.parametrize("channels", [1, 2, 4, 13])
def test_a_grey_picture_gives_the_same_features_in_any_number_of_channels(file, channels):
    ours, colour = (deepest_features(loaded(file, channels=n), IMAGE[..., :1].repeat(n, -1)) for n in (channels, 3))
    np.testing.assert_allclose(ours, colour, atol=1e-4)


def test_weights_of_another_network_or_kind_are_refused(file, tmp_path):
    with pytest.raises(InputError, match="doesn't hold the weights of resnet34"):
        loaded(file, "resnet34")
    with pytest.raises(InputError, match=r"doesn't hold the weights of resnet18: they differ at layer1_2_bn1-beta"):
        loaded(write_weights(tmp_path / "deeper.safetensors", timm_weights((3, 4))))
    with pytest.raises(InputError, match=r"model\.pt is not a safetensors file"):
        loaded(save(tmp_path / "model.pt", b"PK\3\4 and so on"))


def test_folding_frozen_layers_changes_nothing(file):
    network = loaded(file, frozen_stages=1)
    quick = fold_frozen(network)
    assert {id(weight) for weight in quick.weights if weight.trainable} == set(map(id, network.trainable_weights))
    assert len(quick.weights) < len(network.weights)
    np.testing.assert_allclose(quick(IMAGE, training=True), network(IMAGE, training=True), atol=1e-4)


@pytest.mark.integration
def test_it_learns_keeps_frozen_stages_and_hands_its_shape_to_the_next_run(file, tmp_path):
    base = ["train.steps=30", "model.input_size=16x24", "train.learning_rate=0.01"]
    shape = [f"model.encoder_weights={file}", "model.encoder_stages=2", "model.frozen_stages=1", "model.width=12"]
    job = job_in(tmp_path, *shape, base=base)
    learner = train_here(job)
    assert log_of(job.folder, "validation")[-1]["miou"] > 0.7
    for name, frozen in (("layer1.1.conv2", True), ("layer2.1.conv2", False)):
        ours = final_weights(job)[f"encoder_{name.replace('.', '_')}-kernel"].transpose(3, 2, 0, 1)
        assert np.array_equal(ours, timm_weights((2, 2))[f"{name}.weight"]) == frozen

    export_model(learner.network, job.card, str(tmp_path / "serving/1"))
    model = job_in(tmp_path, "train.initial_weights=live", base=base).plan.model
    assert (model.encoder, model.encoder_stages, model.width, model.encoder_weights) == ("resnet18", 2, 12, None)
