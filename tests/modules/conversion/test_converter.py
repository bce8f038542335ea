import json
import zipfile

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

from maskline import load_config, load_model
from maskline.modules.config.gate import GateConfig
from maskline.modules.conversion.converter import checked_export, make_export, require_score, to_litert
from maskline.modules.conversion.quantisation import quantise
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import ClassInfo
from maskline.modules.evaluation.labelled_data import Labelled, LabelledData
from maskline.modules.exports.export_file import ExportError
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.inference.model import StoredModel
from maskline.modules.inference.runtimes import Prediction
from tests.exports import TILES, card_for, exported, random_network, threshold_network
from tests.samples import described, photo, random_for, shapes

pytestmark = pytest.mark.integration

CLASSES = [ClassInfo(name="background", value=0), ClassInfo(name="crack", value=1)]
DATA = described(splits={"train": 6, "validation": 6, "test": 1})


def labelled(channels=3, dtype="uint8", middle=128):
    def read(split, places):
        for number in sorted(places):
            mask, random = shapes((split, number), size=(110, 130)), random_for((split, number))
            image = random.normal(middle - 40, 8, (*mask.shape, channels)) + 80 * mask[..., None]
            yield Labelled(Raster(image.astype(dtype)), mask, f"{number}.tif", str(number), ())

    return LabelledData(DATA, read)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("model"), classes=CLASSES, geometry=TILES, thresholds={"crack": 0.6})


@pytest.mark.parametrize("kind", ["onnx", "onnx-int8", "litert"])
def test_a_file_holds_its_card_where_its_own_format_has_room_for_it(model, tmp_path, kind):
    made, path = make_export(StoredModel.read(model.path), kind, labelled(), load_config()), tmp_path / "model"
    path.write_bytes(made.export.content)
    if kind == "litert":
        card = json.loads(zipfile.ZipFile(path).read("maskline.json"))
        interpreter = tf.lite.Interpreter(str(path))  # the docs name its input, and promise one output of any name
        assert [entry["name"] for entry in interpreter.get_input_details()] == ["image"]
        assert len(interpreter.get_output_details()) == 1
    else:
        onnx.checker.check_model(made.export.content)
        card = json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["maskline"])
    assert card.pop("export").items() >= {"format": kind, "checked_images": 6}.items()
    assert card == json.loads((model.path / "assets.extra/maskline.json").read_bytes())
    pair = next(labelled().read("test", {0}))
    np.testing.assert_array_equal(load_model(path)(pair.image.pixels).mask, pair.mask)


@pytest.mark.parametrize(
    "options",
    [
        {"encoder": "resnet18", "depth": None, "encoder_stages": 2, "output_stride": 2},
        {"normalisation": "group", "activation": "prelu"},
        {"upsampling": "bilinear", "activation": "elu"},
        pytest.param({"architecture": "xception"}, marks=pytest.mark.slow),
        pytest.param({"architecture": "nvidia-tiny", "activation": "selu"}, marks=pytest.mark.slow),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_real_networks_convert_for_tiles_of_any_size(tmp_path, options):
    saved = exported(tmp_path, network=random_network(**options), classes=CLASSES, geometry=TILES)
    stored, images = StoredModel.read(saved.path), [photo(0, (110, 130)), photo(1, (37, 20))]
    assert checked_export(to_litert(saved), "litert", saved, map(Raster, images)).card.export.checked_images == 2
    windows = [image[None].astype(np.float32) for image in images]
    int8 = onnxruntime.InferenceSession(quantise(stored.export, windows)).run(None, {"image": windows[0]})[0]
    assert np.corrcoef(int8.ravel(), saved.logits(windows[0]).numpy().ravel())[0, 1] > 0.95


def test_a_version_that_has_lost_its_onnx_file_is_converted_again(tmp_path):
    options = {"architecture": "unet", "depth": 2, "width": 4, "activation": "elu", "upsampling": "bilinear"}
    saved = exported(tmp_path / "model", network=random_network(**options), onnx=False)
    card = saved.path / "assets.extra/maskline.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"network": options}))
    made = make_export(StoredModel.read(saved.path), "onnx", labelled(), load_config())
    assert made.export.card.export.checked_images == 6


@pytest.mark.parametrize("kind", ["onnx", "litert"])
@pytest.mark.parametrize(
    ("damage", "finding"), [(-1, "masks differ in"), (float("nan"), "NaN|masks differ"), (None, "can't be loaded")]
)
def test_a_damaged_export_is_refused(model, tmp_path, kind, damage, finding):
    value = 1 if damage is None else damage
    if kind == "onnx":
        network = to_onnx(threshold_network(kernel_value=value), model.card)
    else:
        network = to_litert(exported(tmp_path / "other", kernel_value=value, geometry=TILES, onnx=False))
    network = network if damage else bytes(40) + network[40:]
    with pytest.raises(ExportError, match=finding):
        checked_export(network, kind, model, [Raster(photo(0))])


def test_an_export_that_misses_a_rare_defect_is_refused_though_few_pixels_differ(model):
    image = np.zeros((200, 200, 3), np.uint8)
    image[5:10, 5:10] = 255
    blind = to_onnx(threshold_network(kernel_value=0), model.card)
    with pytest.raises(ExportError, match=r"probabilities differ in 100\.00% of the foreground"):
        checked_export(blind, "onnx", model, [Raster(image)])


class Answering:
    """Gives what a function makes of the truth, which is the image's first channel."""

    card = card_for(classes=CLASSES)

    def __init__(self, change=lambda mask: mask):
        self.change = change

    def segment(self, raster):
        return Prediction(self.change(raster.pixels[..., 0].copy()), np.zeros((*raster.pixels.shape[:2], 1)), ())


def blanked(part):
    def change(mask):
        mask[part] = 0
        return mask

    return change


@pytest.mark.parametrize(
    ("lost", "finding"),
    [(np.s_[50], None), (np.s_[50:53], "mIoU falls from 1.0000 to 0.97"), (np.s_[:10], "recall of tiny regions falls")],
)
def test_int8_may_lose_a_little_score_but_not_the_small_regions(lost, finding):
    mask = np.zeros((200, 200), np.uint8)
    mask[50:150], mask[2:4, 2:4] = 1, 1
    pairs = [Labelled(Raster(mask[..., None]), mask, f"{number}.png", str(number), ()) for number in range(8)]
    arguments = Answering(), Answering(blanked(lost)), pairs, DATA, GateConfig()
    if finding:
        with pytest.raises(ExportError, match=finding):
            require_score(*arguments)
    else:
        assert 0.99 < require_score(*arguments).miou < 0.995


def test_an_int8_model_that_loses_the_signal_is_refused(tmp_path):
    """One bright pixel stretches the range, so that 8 bits can't hold the faint difference between the classes."""
    image = keras.Input((None, None, 1))
    features = keras.layers.Conv2D(1, 1, use_bias=False)(keras.layers.Conv2D(1, 1, use_bias=False)(image))
    network = keras.Model(image, keras.layers.Conv2D(2, 1, use_bias=False, name="head")(features))
    network.set_weights([np.reshape(kernel, (1, 1, 1, -1)) for kernel in ([1.0], [1.0], [0.0, 1.0])])
    saved = exported(tmp_path / "model", 1, "uint16", 1000, network=network, classes=CLASSES, geometry=TILES)
    usual = labelled(1, "uint16", 1000)

    def read(split, places):
        for pair in usual.read(split, places):
            pair.image.pixels[0, 0] = 65535
            yield pair

    stored = StoredModel.read(saved.path)
    assert make_export(stored, "onnx-int8", usual, load_config()).figures["miou"] > 0.99
    with pytest.raises(ExportError, match="mIoU falls"):
        make_export(stored, "onnx-int8", LabelledData(DATA, read), load_config())
