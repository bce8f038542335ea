import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers

from maskline.modules.exports.export_file import ExportError
from maskline.modules.exports.onnx_graph import to_onnx
from tests.exports import TILES, card_for, random_network, with_random_weights
from tests.modules.models.test_networks import VARIANTS
from tests.samples import photo

MORE = [{"encoder": "resnet50", "depth": None, "encoder_stages": 2, "output_stride": 2, "activation": "prelu"}]


@pytest.mark.parametrize(
    "options",
    [variant for variant in VARIANTS + MORE if "initialiser" not in variant],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_network_gives_the_same_logits_at_any_size(options):
    assert_same_logits(random_network(**options | {"dropout": 0.0}))


def assert_same_logits(network):
    graph = to_onnx(network, card_for(geometry=TILES))
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph)
    for size in ((32, 32), (17, 35)):
        images = np.stack([photo(number, size) for number in range(2)]).astype(np.float32)
        expected = network((images - 128.5) / 10).numpy()
        assert expected[..., 1].std() > 1e-3
        actual = session.run(["logits"], {"image": images})[0]
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def network_with(*steps):
    keras.utils.set_random_seed(0)
    image = keras.Input((None, None, 3))
    features = layers.Conv2D(4, 1)(image)
    for step in steps:
        features = step(features)
    return with_random_weights(keras.Model(image, layers.Conv2D(2, 1)(features)))


TRANSLATED = {
    "groups": lambda: [layers.Conv2D(6, 3, padding="same", groups=2)],
    "dilation": lambda: [layers.Conv2D(4, (3, 2), padding="same", dilation_rate=(2, 3))],
    "folded": lambda: [layers.Conv2D(4, 3, dilation_rate=2, use_bias=False), layers.BatchNormalization(axis=3)],
    "activation": lambda: [layers.Conv2D(4, 3, activation="relu", use_bias=False), layers.BatchNormalization()],
    "stride on odd sides": lambda: [layers.Conv2D(4, 3, 2, "same"), layers.MaxPooling2D(2, padding="same")],
    "separable": lambda: [layers.SeparableConv2D(4, 3, 1, "same", None, 2, depth_multiplier=2, activation="elu")],
    "depthwise": lambda: [layers.DepthwiseConv2D(5, 2, "same", depth_multiplier=3)],
    "transposed": lambda: [layers.Conv2DTranspose(4, 3, 2, "same", activation="selu"), layers.Conv2DTranspose(4, 3, 2)],
    "sum of three": lambda: [lambda x: layers.Add()([x, layers.Conv2D(4, 1)(x), layers.Conv2D(4, 1)(x)])],
}


@pytest.mark.parametrize("case", TRANSLATED)
def test_layer_options_are_translated(case):
    assert_same_logits(network_with(*TRANSLATED[case]()))


class DoubledConv(layers.Conv2D):
    def call(self, features):
        return 2 * super().call(features)


REFUSED = {
    "dilation_rate=": lambda: [layers.Conv2DTranspose(4, 3, dilation_rate=2)],
    "output_padding=": lambda: [layers.Conv2DTranspose(4, 3, 2, output_padding=1)],
    "smaller kernel": lambda: [layers.Conv2DTranspose(4, 1, 2)],
    "smaller or dilated window": lambda: [layers.Conv2D(4, 2, 4, "same")],
    "activation tanh": lambda: [layers.Conv2D(4, 1, activation="tanh")],
    "center=False": lambda: [layers.Conv2D(4, 1, use_bias=False), layers.BatchNormalization(center=False)],
    "scale=False": lambda: [layers.GroupNormalization(2, scale=False)],
    "axis=1": lambda: [lambda x: layers.Concatenate(1)([x, x])],
    "data_format=channels_first": lambda: [layers.MaxPooling2D(1, 1, data_format="channels_first")],
    "interpolation=bicubic": lambda: [layers.UpSampling2D(interpolation="bicubic")],
    "dtype=mixed_float16": lambda: [layers.Conv2D(4, 1, dtype="mixed_float16")],
    "type DoubledConv": lambda: [DoubledConv(4, 1)],
    "type Sequential": lambda: [keras.Sequential([layers.Conv2D(4, 1)])],
    "uses a layer twice": lambda: 2 * [layers.Conv2D(4, 1)],
    "computes outside its layers": lambda: [lambda x: 2 * x],
}


@pytest.mark.parametrize("finding", REFUSED)
def test_what_is_not_translated_is_refused_by_name(finding):
    with pytest.raises(ExportError, match=finding):
        to_onnx(network_with(*REFUSED[finding]()), card_for(geometry=TILES))
