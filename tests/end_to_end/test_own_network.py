"""Follows the example of docs/training.md: a user's own network and loss, from the command line to the exports."""

import re
from pathlib import Path

import pytest

from tests.exports import assert_every_format_passes
from tests.samples import ROOT, command_json, save, sets, write_learnable


@pytest.mark.slow
def test_it_is_trained_judged_and_served_without_its_file(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    file, data = save(tmp_path / "my_nets.py", code), write_learnable(tmp_path / "data")
    settings = ["model.architecture=my_nets:small_unet", "train.loss=my_nets:squared_error+dice", "train.steps=80"]
    run = ["run", "--data", data, *sets(*settings, "model.input_size=40x48", "train.learning_rate=0.02")]
    result = command_json(*run, cwd=tmp_path)
    assert result["status"] == "pushed" and result["metrics"]["miou"] > 0.8
    assert result["latency"]["milliseconds"] > 0 and "Latency: " in Path(result["report"]).read_text()
    assert command_json(*run, cwd=tmp_path)["status"] == "unchanged"

    file.unlink()
    assert "no file my_nets.py" in command_json(*run, cwd=tmp_path, status=2)["error"]
    assert command_json("predict", data / "images", "--out", "out", cwd=tmp_path)["runtime"] == "onnxruntime"
    assert_every_format_passes(tmp_path / "maskline-work", data)
