"""Follows docs/inspection.md, from good parts to a second release, with the real pretrained encoders."""

import numpy as np
import pytest
from PIL import Image

import maskline
from docs.maskline_client import Segmenter
from scripts.inspection_data import draw_part
from tests.guides import follow
from tests.samples import ROOT, command, command_json, save, sets
from tests.servers import serving, upload


def judged(folder, version, *options):
    """Gives `predict`'s entries for 60 new good parts and 20 cracked ones."""
    masks = command_json("predict", "new", "--out", f"new-{version}", "--model", version, *options, cwd=folder)["masks"]
    return [[entry for entry in masks if kind in entry["image"]] for kind in ("sound", "cracked")]


def flagged(entries):
    return sum(entry["verdict"] == "flagged" for entry in entries)


@pytest.mark.slow
def test_the_guide_goes_as_it_says(tmp_path):
    # A fixed length in place of the clock, so that a busy machine gives the same models.
    fixed = " ".join(sets("train.steps=120", "train.batch_size=4", "model.prototypes=1024", "model.max_latency=10s"))
    folder, results = follow((ROOT / "docs/inspection.md").read_text().replace("--time-budget 1m", fixed), tmp_path)
    first, second = (done.stdout for done in results["run"])
    assert "is not known until" in first and "It catches" not in first and "It catches" in second
    assert max(len(text.splitlines()) for text in (first, second)) <= 30 and "train.batch_size" not in second
    assert [run["version"] for run in command_json("runs", cwd=folder)] == [1, 2]
    assert "--set model.min_score=" in results["tune"][0].stdout and "95% interval" in results["tune"][0].stdout
    picks = [int(file.stem[-2:]) for file in (folder / "to-label/images").iterdir()]
    assert sum(number % 4 == 0 for number in picks) >= 11  # of the 15 cracks among 60 photos

    for number in range(80):
        save(
            folder / f"new/{'cracked' if number < 20 else 'sound'}{number}.png", draw_part((2, number), number < 20)[0]
        )
    for version in (1, 2):
        sound, cracked = judged(folder, version)
        assert flagged(sound) <= 9 and flagged(cracked) >= 16
        assert all((entry["count"] > 0) == (entry["verdict"] == "flagged") for entry in sound + cracked)
    # The texture does raise false alarms: it is the least score that passes those parts.
    assert flagged(judged(folder, 2, "--set", "model.min_score=0")[0]) >= 12

    entry, workdir = max(cracked, key=lambda entry: entry["score"]), folder / "maskline-work"
    image, expected = folder / entry["image"], np.asarray(Image.open(folder / entry["mask"])) > 0
    with serving("--workdir", workdir) as client:
        reply = upload(client, image.read_bytes(), headers={"Accept": "application/json"}).json()
    prediction = maskline.load_model(workdir, runtime="tensorflow")(image)
    assert (reply["verdict"], reply["count"]) == (prediction.verdict, prediction.count) == ("flagged", entry["count"])
    assert [reply["score"], prediction.score] == pytest.approx([entry["score"]] * 2, abs=0.05)
    assert command("export", "--out", "model.onnx", cwd=folder).returncode == 0
    assert (Segmenter(folder / "model.onnx")(image) != expected).mean() < 0.002

    assert command_json("rollback", cwd=folder)["restores"] == 1
