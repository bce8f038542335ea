"""Follows docs/inspection.md, from good parts to a second release, with the real pretrained encoders."""

import keras
import numpy as np
import pytest
from PIL import Image

import maskline
from docs.maskline_client import Segmenter
from maskline.modules.conversion.converter import rebuilt_network
from maskline.modules.data.description import FLAWS
from maskline.modules.exports.card import read_card
from maskline.modules.models.anomalies import FLAWS_NAME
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


@pytest.mark.slow
@pytest.mark.parametrize("network", ["model.encoder=resnet18", "model.architecture=none"])
def test_good_parts_alone_teach_a_unet_to_find_lines_unless_there_is_none(tmp_path, network):
    for number in range(40):
        save(tmp_path / f"good/{number}.png", draw_part((0, number), False)[0])
    run = command_json("run", "--good", "good", *sets(network, "train.steps=150", "train.batch_size=4"), cwd=tmp_path)
    folder, parts = tmp_path / run["model"], [draw_part((3, number), number < 10) for number in range(20)]
    save(tmp_path / "cracked.png", parts[0][0])
    scores = [
        maskline.load_model(folder, runtime=runtime)(tmp_path / "cracked.png").score
        for runtime in ("onnxruntime", "tensorflow")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=0.05)

    whole, card = rebuilt_network(folder), read_card(folder)
    assert (FLAWS_NAME in [layer.name for layer in whole.layers]) == ("resnet18" in network)
    if "resnet18" in network:
        images = np.stack([photo.resize(card.geometry.size) for photo, _ in parts])[..., None]
        images = (images - card.normalisation.mean[0]) / card.normalisation.deviation[0]
        outputs = keras.Model(whole.input, whole.get_layer(FLAWS_NAME).input[1])(images).numpy()
        lines = outputs[..., len(card.classes) + FLAWS.index("line")].max((1, 2))
        assert (lines[:10, None] > lines[10:]).mean() > 0.9
