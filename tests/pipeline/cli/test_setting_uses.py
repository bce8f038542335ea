import json

import numpy as np
import pytest
from PIL import Image

from maskline import InputError
from maskline.modules.config.loading import setting_names
from maskline.pipeline.cli.main import maskline
from maskline.pipeline.cli.options import USES, require_accepted
from tests.exports import exported
from tests.samples import save, sets


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("uses")
    exported(home / "model", min_region={"light": 2})
    image = np.zeros((32, 40, 3), np.uint8)
    image[2:8, 2:8], image[12:22, 12:22], image[28:30, 28:30] = 255, 145, 255  # 145 has a probability of 0.84
    save(home / "data/images/a.png", image)
    save(home / "data/masks/a.png", np.where(image[..., 0], 255, 0).astype(np.uint8))
    return home


@pytest.fixture
def call(home, capfd, monkeypatch):
    monkeypatch.chdir(home)

    def call(*arguments):
        assert maskline([*map(str, arguments), "--model", "model", "--json"], standalone_mode=False) == 0
        out, err = capfd.readouterr()
        return json.loads(out), err

    return call


def test_every_command_has_a_row_of_real_settings():
    assert set(maskline.commands) <= set(USES)
    for uses in USES.values():
        for entry in (*uses.honoured, *uses.but_not, *uses.built_in, *uses.refused):
            assert any(f"{name}.".startswith(f"{entry}.") for name in setting_names()), entry


@pytest.mark.parametrize("runtime", ["onnxruntime", "tensorflow"])
def test_predict_and_evaluate_honour_thresholds_and_the_smallest_region(call, tmp_path, runtime):
    for settings, pixels, skipped in [
        ([], 140, False),
        (["model.thresholds=0.5", "model.min_region={light: 2}"], 140, True),
        (["model.thresholds=0.9"], 40, False),
        (["model.thresholds={light: 0.9}"], 40, True),
        (["model.thresholds=0.9", "model.min_region=5"], 36, False),
        ([], 140, False),
    ]:
        options = ["--runtime", runtime, *sets(*settings)]
        result, said = call("predict", "data/images", "--out", tmp_path, "--regions", *options)
        assert np.count_nonzero(Image.open(tmp_path / "a.png")) == pixels and "no effect" not in said
        assert result["masks"][0]["skipped"] == skipped
        if settings and not skipped:
            scores = call("evaluate", "--data", "data", *options)[0]["metrics"]
            assert scores["iou"]["light"] == pytest.approx(pixels / 140)


@pytest.mark.parametrize(
    ("arguments", "setting", "finding"),
    [
        (["predict", "data/images", "--out", "out"], "model.thresholds={ligth: 0.9}", "Did you mean light"),
        (["predict", "data/images", "--out", "out"], "model.tile_size=256", "resized to 32x40"),
        (["evaluate", "--data", "data"], "model.input_size=64", "can't apply model.input_size"),
        (["benchmark"], "model.min_region={dark: 9}", "is the background"),
        (["export", "--out", "a.onnx"], "model.thresholds=0.9", "predict --model FILE"),
    ],
)
def test_what_a_command_can_not_do_is_refused(call, tmp_path, arguments, setting, finding):
    config = save(tmp_path / "config.yaml", setting.replace("=", ": "))
    for options in (sets(setting), ["--config", config]):
        with pytest.raises(InputError, match=finding):
            call(*arguments, *options)


def test_compare_refuses_thresholds():
    require_accepted("compare", ["gate.max_drop", "train.steps"])
    with pytest.raises(InputError, match=r"can't apply model\.min_region"):
        require_accepted("compare", ["model.min_region"])


def test_settings_for_training_are_accepted_and_named(call, tmp_path):
    predict = ["predict", "data/images", "--out", tmp_path / "out"]
    _, said = call(*predict, *sets("train.steps=5", "model.input_size=32x40", "Gate={max-drop: 1}"))
    assert said == "These settings have no effect on `maskline predict`: train.steps, gate.max_drop.\n"
    plan = save(tmp_path / "plan.yaml", "model: {input_size: [32, 40], depth: 2}\ntrain: {steps: 5}")
    assert call(*predict, "--config", plan)[1] == ""
    save(plan, plan.read_text().replace("40", "64"))  # of a later run, which was rejected
    assert "no effect on `maskline predict`: model.input_size." in call(*predict, "--config", plan)[1]
