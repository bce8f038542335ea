"""A workdir that an earlier release made, with that release's own code from git, is used with today's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from maskline import load_model
from tests.releases import RELEASES, THE_OLD_COMMAND, source_of
from tests.samples import QUICK, command, command_json, sets, write_learnable

pytestmark = pytest.mark.slow

EXPORTS = {"onnx": "model.onnx", "litert": "model.tflite"}


@pytest.fixture(scope="module", params=RELEASES)
def stored(request, tmp_path_factory):
    """Two releases and a rollback. The second added ten pairs, and no input size is a multiple of the stride."""
    home = tmp_path_factory.mktemp("stored")
    environment = os.environ | {"PYTHONPATH": str(source_of(request.param, tmp_path_factory.mktemp("source")))}

    def old(*arguments):
        words = [sys.executable, "-c", THE_OLD_COMMAND, *map(str, arguments), "--json"]
        done = subprocess.run(words, cwd=home, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    write_learnable(home / "data", count=40)
    first = old("run", "--data", "data", *QUICK, *sets("model.input_size=22x26"))
    write_learnable(home / "data", count=50)
    second = old("run", "--data", "data", *QUICK, *sets("model.input_size=42x50", "gate.max_drop=1"))
    old("rollback", "--reason", "too wide")
    for kind, file in EXPORTS.items():
        old("export", "--format", kind, "--out", file)
    old("predict", "data/images", "--out", "masks")
    return SimpleNamespace(home=home, first=first, second=second, lineage=old("lineage"), runs=old("runs"))


@pytest.fixture
def ask(stored, tmp_path, monkeypatch):
    """Each test has a copy of its own."""
    monkeypatch.chdir(shutil.copytree(stored.home, tmp_path / "copy"))
    return command_json


def holds(new, old):
    """Whether each of the old JSON's fields is still there, with its value."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def assert_same_masks(folder):
    expected = sorted(Path("masks").glob("*.png"))
    assert len(expected) == 50
    pixels = [np.asarray(Image.open(file)) != np.asarray(Image.open(Path(folder, file.name))) for file in expected]
    assert sum(image.sum() for image in pixels) <= 2  # a tie may round either way in another runtime


def test_the_history_reads_as_it_did(stored):
    assert holds(command_json("runs", cwd=stored.home), stored.runs)
    assert holds(command_json("lineage", cwd=stored.home), stored.lineage)
    assert command_json("report", 2, cwd=stored.home)["report"] == stored.second["report"]


def test_its_models_and_exports_give_the_masks_that_they_gave(ask):
    for kind, file in EXPORTS.items():
        ask("export", "--format", kind, "--out", f"new-{file}")
    choices = [
        [],
        ["--runtime", "tensorflow"],
        *(["--model", f"{age}{file}"] for file in EXPORTS.values() for age in ("", "new-")),
    ]
    for at, choice in enumerate(choices):
        ask("predict", "data/images", "--out", f"out{at}", *choice)
        assert_same_masks(f"out{at}")
    assert load_model("maskline-work")("data/images/part1.jpg").mask.any()


def test_its_models_are_scored_and_compared_on_the_same_test_images(stored, ask):
    scored = ask("evaluate", "--data", "data", "--model", 2)
    assert (scored["split"], scored["seen"]) == ("test", 0)
    assert scored["metrics"]["miou"] == pytest.approx(stored.second["metrics"]["miou"], abs=1e-3)
    compared = json.loads(command("compare", 2, 1, "--data", "data", "--json").stdout)
    assert compared["difference"]["value"] == pytest.approx(stored.second["difference"]["value"], abs=1e-3)


def test_its_rollback_holds_and_its_plan_and_checkpoint_train(stored, ask):
    ask("clean", "--yes", "--keep-runs", 0, "--keep-versions", 1)
    assert not Path("maskline-work/serving/2").exists()
    write_learnable(Path("data"), count=53)
    checkpoint = max((stored.home / "maskline-work/training").glob("*/checkpoints/step-*.npz"), key=os.path.getmtime)
    run = ["run", "--config", stored.second["plan"], "--data", "data", *sets(f"train.initial_weights={checkpoint}")]

    result = ask(*run, *sets("train.steps=5", "train.learning_rate=0.0001"), status=3)
    assert (result["decision"], result["baseline"]) == ("withdrawn", 3)
    assert result["withdrawn_files"] == [f"images/part{number}.jpg" for number in range(40, 50)]
    assert result["metrics"]["miou"] > stored.second["metrics"]["miou"] - 0.05  # five steps would not reach that

    assert ask("promote", result["run_id"], "--reason", "it was the lamp")["version"] == 4
    assert ask(*run, *sets("train.steps=6", "train.learning_rate=0.0001"))["version"] == 5
    assert ask("rollback", 3)["restores"] == 3
    ask("predict", "data/images", "--out", "again")
    assert_same_masks("again")


def test_its_withdrawn_model_can_be_promoted_and_a_damaged_one_is_noticed(stored, ask):
    assert ask("promote", stored.second["run_id"], "--reason", "it was the lamp")["withdrawn"] == []
    shutil.rmtree("maskline-work/serving/4")
    os.truncate("maskline-work/serving/3/saved_model.pb", 100)
    assert "version 3, is damaged" in ask("run", "--data", "data", *QUICK, status=2)["error"]
