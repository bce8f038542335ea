"""Runs in which the planner decides."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.samples import command, command_json, random_for, save, sets, write_learnable


def write_scratches(root, count, size):
    """Grey noise, with a scratch two pixels wide on every other image: well under 1% of the pixels."""
    for number in range(count):
        random, mask = random_for((root.name, number)), np.zeros(size, np.uint8)
        top, left = (random.integers(10, side - 70) for side in size)
        mask[top : top + 2, left : left + 60] = 255 * (number % 2)
        save(root / f"images/{number}.png", (random.normal(90, 8, size) + 0.4 * mask).astype(np.uint8))
        save(root / f"masks/{number}.png", mask)
    return root


@pytest.fixture
def offline(tmp_path):
    return {"cwd": tmp_path, "env": os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}}


def test_offline_a_named_encoder_stops_the_run_at_once(tmp_path, offline):
    data = write_learnable(tmp_path / "data")
    done = command("run", "--data", data, "--verbose", *sets("model.encoder=resnet50"), **offline)
    assert done.returncode == 2
    assert "timm/resnet50.a1_in1k can't be downloaded" in done.stderr and "Starting the pipeline" not in done.stderr


@pytest.mark.slow
def test_thin_rare_scratches_are_found_in_tiles_and_the_saved_plan_repeats_the_run(tmp_path, offline):
    data, larger = write_scratches(tmp_path / "data", 60, (260, 300)), write_scratches(tmp_path / "new", 2, (900, 1700))
    settings = sets("train.steps=200", "model.patch_size=32", "model.width=8", "train.learning_rate=0.02")
    settings += sets("model.encoder=none")
    done = command("run", "--data", data, "--json", "--verbose", *settings, **offline)
    assert done.returncode == 0, done.stderr
    assert "full resolution" in done.stderr
    result = json.loads(done.stdout)
    assert result["metrics"]["miou"] > 0.85
    assert yaml.safe_load(Path(result["plan"]).read_text())["train"]["foreground_share"] > 0

    command_json("predict", larger / "images", "--out", "out", **offline)
    predicted, truth = (np.asarray(Image.open(folder / "1.png")) > 0 for folder in (tmp_path / "out", larger / "masks"))
    assert (predicted & truth).sum() / (predicted | truth).sum() > 0.7

    again = command_json("run", "--config", result["plan"], **offline)
    assert again["metrics"] == again["baseline_metrics"] == result["metrics"]


@pytest.mark.slow
def test_benchmark_trains_and_predicts_and_leaves_nothing_behind(tmp_path):
    data = write_learnable(tmp_path / "data")
    settings = sets("model.depth=1", "train.batch_size=3")
    figures = command_json("benchmark", "--data", data, "--warmup", 3, "--iterations", 7, *settings, cwd=tmp_path)
    assert [(timing["batch_size"], timing["iterations"]) for timing in figures.values()] == [(3, 7), (1, 7)]
    assert all(timing["images_per_second"] > 0 for timing in figures.values())
    assert list(tmp_path.iterdir()) == [data]
