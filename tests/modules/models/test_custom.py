"""Users' own networks and losses."""

import json
import sys

import numpy as np
import pytest
import tensorflow as tf

from maskline import InputError, load_config
from maskline.modules.config.train import PlannedTrain
from maskline.modules.config.user_code import import_functions
from maskline.modules.conversion.converter import rebuilt_network
from maskline.modules.exports.export_file import ExportError
from maskline.modules.models.network import require_sound_network
from maskline.modules.planning.fingerprint import fingerprint
from maskline.modules.tasks.losses import make_loss
from tests.exports import card_for
from tests.samples import described, save, shapes

MINE = """
import keras
import tensorflow as tf


def model(channels, classes, size=(None, None), **options):
    image = keras.Input((*size, channels))
    return keras.Model(image, keras.layers.Conv2D(classes, 1, **options)(image))


def fixed(channels, classes):
    return model(channels, classes, size=(64, 96))


def halved(channels, classes):
    return model(channels, classes, strides=2)


def probable(channels, classes):
    return model(channels, classes, activation="softmax")


def forgetful(channels, classes):
    model(channels, classes)


def broken(channels, classes):
    return 1 / 0


def entropy(truth, logits):
    return tf.nn.softmax_cross_entropy_with_logits(truth, logits)


def summed(truth, logits):
    return tf.reduce_sum(entropy(truth, logits))
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    save(tmp_path / "Mine.py", MINE)
    yield tmp_path
    sys.modules.pop("Mine", None)


@pytest.fixture
def imported(home):
    import_functions(load_config(overrides="model.architecture=Mine:model"))


def test_names_of_code_keep_their_letter_case():
    config = load_config(overrides=["model.architecture= my_Nets.a:UNet", "train.loss=Cross-Entropy + my_Nets:Edge"])
    assert (config.model.architecture, set(config.train.loss)) == ("my_Nets.a:UNet", {"cross_entropy", "my_Nets:Edge"})
    assert load_config(overrides="train.loss={a.b:C: 2, dice: 1}").train.loss == {"a.b:C": 2, "dice": 1}
    for setting in ("model.architecture=nets/a.py:unet", "model.architecture=unnet", "train.loss=a:b:c"):
        with pytest.raises(InputError, match=r"your own function as package\.module:function"):
            load_config(overrides=setting)


def test_an_edit_to_the_file_or_to_one_that_it_imports_changes_the_fingerprint(home):
    files = {
        "nets/__init__.py": "",
        "nets/a.py": "from . import b\nimport json",
        "nets/b.py": "import c",
        "c.py": "1/0",
    }
    for name, text in files.items():
        save(home / name, text)
    config = load_config(overrides="train.loss=nets.a:loss")
    stamps = [fingerprint("data", config)]
    save(home / "nets/unused.py", "")
    assert fingerprint("data", config) == stamps[0]
    for name, text in files.items():
        save(home / name, f"{text}\n'{name}'")
        stamps.append(fingerprint("data", config))
    assert len(set(stamps)) == 5


def test_a_missing_or_invalid_file_is_named_before_anything_runs(home):
    with pytest.raises(InputError, match=r"there is no file nets/a\.py in the current folder"):
        fingerprint("data", load_config(overrides="model.architecture=nets.a:unet"))
    save(home / "elsewhere/nets/a.py", "def unet(:")
    with pytest.raises(InputError, match=r"a\.py is not valid Python"):
        fingerprint("data", load_config(overrides=["model.architecture=nets.a:unet", "runtime.code_folders=elsewhere"]))


@pytest.mark.parametrize(
    ("function", "finding"),
    [
        ("modle", "has no function modle.\nDid you mean model"),
        ("fixed", "takes images of only one size"),
        ("halved", r"gives the shape \(2, 32, 48, 2\), where \(2, 64, 96, 2\) is needed"),
        ("probable", "gives probabilities, not logits"),
        ("forgetful", "returned NoneType"),
        ("broken", r"ZeroDivisionError in .*Mine\.py, line \d+"),
    ],
)
def test_a_network_that_breaks_the_contract_is_refused(imported, function, finding):
    require_sound_network("Mine:model", 3, 2)
    with pytest.raises(InputError, match=finding):
        require_sound_network(f"Mine:{function}", 3, 2)


def test_a_users_loss_gets_class_weights_and_leaves_ignored_pixels_out(imported):
    masks = np.stack([shapes(key, 3, (12, 14)) for key in "ab"]).astype(np.int32)
    masks[:, :3] = 255
    logits, data = tf.random.stateless_normal((2, 12, 14, 3), (1, 2)), described(pixels=(20, 4, 1))

    def value(name):
        return float(make_loss(PlannedTrain(loss=name, class_balance=0.5), data)(logits, masks))

    assert value("Mine:entropy") == pytest.approx(value("cross_entropy"))
    with pytest.raises(InputError, match="a cost for each pixel is needed"):
        value("Mine:summed")


def test_a_card_cannot_name_code(imported, home):
    card = card_for().model_dump(mode="json") | {"network": {"architecture": "Mine:model"}}
    save(home / "model/assets.extra/maskline.json", json.dumps(card))
    with pytest.raises(ExportError, match="not one of Maskline's own"):
        rebuilt_network(home / "model")
    assert "Mine" not in sys.modules
