"""Follows docs/volumes.md."""

import csv

import pytest
import tifffile
from scipy import ndimage

from scripts.volume_data import draw_nuclei, save_stack
from tests.guides import blocks, follow
from tests.samples import QUICK_SETTINGS, ROOT, command_json, sets


@pytest.mark.slow
def test_the_guide_goes_as_it_says(tmp_path, monkeypatch):
    text, fixed = (ROOT / "docs/volumes.md").read_text(), " ".join(sets(*QUICK_SETTINGS, "train.steps=150"))
    folder, results = follow(text.replace("--time-budget 1m", fixed), tmp_path)
    assert "Its mean Dice over" in results["run"][0].stdout and "Mean Dice" in results["evaluate"][0].stdout
    report = next(folder.glob("maskline-work/runs/*/report.html")).read_text()
    assert all(words in report for words in ("The volumes", "Mean Dice of the volumes", " test slices of "))

    mask, truth = tifffile.imread(folder / "results/embryo_100.tif"), draw_nuclei(100)[1]
    assert (dice := 2 * (mask & truth).sum() / (mask.sum() + truth.sum())) > 0.9
    rows = [row for row in csv.DictReader((folder / "results/regions.csv").open()) if "_100" in row["file"]]
    assert sum(float(row["real_volume"]) for row in rows) == mask.sum() / 4
    assert sum(int(row["volume"]) > 100 for row in rows) == ndimage.label(truth)[1]
    monkeypatch.chdir(folder)
    exec(blocks(text, "python")[0], names := {})
    assert (names["prediction"].mask == mask).all()

    for seed in (100, 101):
        save_stack(folder / f"new-stacks/embryo_{seed}_mask.tif", draw_nuclei(seed)[1])
    options = ("--data", "new-stacks", "--split", "all", "--set", "data.empty_slices=background")
    compared = command_json("compare", "results", 1, *options, cwd=folder)
    assert compared["metrics"]["volume_dice"] == pytest.approx(compared["baseline_metrics"]["volume_dice"], abs=0.002)
    assert compared["metrics"]["volumes"][0]["mean_dice"] == pytest.approx(dice, abs=1e-4)
    assert command_json("export", "--out", "model.onnx", cwd=folder)["status"] == "exported"
