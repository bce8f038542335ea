"""Follows docs/objects.md, and then asks every way of predicting for the same objects."""

import base64
import csv
import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image

import maskline
from docs.maskline_client import Segmenter
from maskline.modules.data.decoding.scales import scale_of
from maskline.modules.data.labels.objects import packed
from maskline.modules.data.survey.objects import census_of
from maskline.modules.tasks.matching import Matching
from scripts.object_data import draw_cells
from tests.guides import follow
from tests.samples import QUICK_SETTINGS, ROOT, command_json, save, sets, survey_of
from tests.servers import serving, upload


def assert_alike(found, expected):
    """Runtimes round in their own ways, which may move a pixel, and so swap the ids of two objects of one size."""
    mask = (expected > 0).astype(np.uint8)
    overlaps = Matching.of(packed(mask, expected.astype(np.int32)), mask, found.astype(np.int32)).overlaps
    assert found.max() == expected.max() and overlaps[1:].min() > 0.95


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.slow
def test_the_guide_goes_as_it_says(tmp_path):
    fixed = " ".join(
        sets(*QUICK_SETTINGS, "train.steps=200", "train.batch_size=4", "model.patch_size=64", "model.tile_size=96")
    )
    folder, results = follow((ROOT / "docs/objects.md").read_text().replace("--time-budget 1m", fixed), tmp_path)
    assert "  It finds " in results["run"][0].stdout and "Tuned on" in results["run"][0].stdout
    (run,) = command_json("runs", cwd=folder)
    assert run["metrics"]["objects"]["f1"] > 0.9 and run["metrics"]["objects"]["count_error"] < 0.1
    page = next(folder.glob("maskline-work/runs/*/report.html")).read_text()
    assert "F1 of objects" in page and "The largest miscounts" in page

    image, workdir = folder / "new-cells/well_100.tif", folder / "maskline-work"
    objects, pixels = tifffile.imread(folder / "results/objects/well_100.tif"), tifffile.imread(image)
    rows = [row for row in rows_of(folder / "results/regions.csv") if "well_100" in row["file"]]
    assert int(rows_of(folder / "results/counts.csv")[0]["count"]) == len(rows) == objects.max()
    assert len(rows) == pytest.approx(draw_cells(100)[1].max(), abs=2)
    for row in rows:
        inside = objects == int(row["id"])
        assert (float(row["real_area"]), float(row["max_intensity"])) == (inside.sum() / 4, pixels[inside].max())
        assert float(row["mean_intensity"]) == pytest.approx(pixels[inside].mean())
    assert len(json.loads((folder / "results/well_100.geojson").read_text())["features"]) == len(rows)
    again = command_json("predict", "new-cells", "--out", "results", "--regions", "--rois", cwd=folder)["masks"]
    assert all(entry["skipped"] for entry in again) and again[0]["count"] == len(rows)
    assert rows_of(folder / "results/regions.csv")[: len(rows)] == rows

    command_json("predict", image, "--out", "results", "--set", "data.pixel_size=2mm", cwd=folder)
    assert scale_of(folder / "results/objects/well_100.tif", None) == (2, 2, "mm")
    command_json("predict", "new-cells", "--out", "results", cwd=folder)
    assert scale_of(folder / "results/objects/well_100.tif", None) == (0.5, 0.5, "um")

    for runtime in ("onnxruntime", "tensorflow"):
        assert_alike(maskline.load_model(workdir, runtime=runtime)(image).objects, objects)
    for kind in ("onnx", "litert", "onnx-int8"):
        assert command_json("export", "--format", kind, "--out", kind, cwd=folder)["status"] == "exported"
    assert_alike(Segmenter(folder / "onnx").objects(image), objects)
    assert_alike(maskline.load_model(folder / "litert")(image).objects, objects)
    with serving("--workdir", workdir) as client:
        reply = upload(client, image.read_bytes(), headers={"Accept": "application/json"}).json()
        request = {"signature_name": "pixels", "inputs": pixels.tolist()}
        answer = client.post("/v1/models/parts:predict", json=request).json()["outputs"]
    assert_alike(np.asarray(Image.open(io.BytesIO(base64.b64decode(reply["objects"])))), objects)
    assert_alike(np.array(answer["objects"]), objects)
    assert [region["id"] for region in reply["regions"]] == list(range(1, reply["count"] + 1))

    for kind in ("masks", "coco", "cvat", "labelme"):
        command_json("suggest", "new-cells", "--count", 6, "--out", kind, "--format", kind, cwd=folder)
        census = census_of(survey_of(folder / kind, "data.objects=true"))
        assert census.count == sum(entry["count"] for entry in again), kind

    for seed in range(100, 106):
        save(folder / f"new-cells/well_{seed}_masks.tif", draw_cells(seed)[1])
    compared = command_json("compare", "results", 1, "--data", "new-cells", cwd=folder)
    assert compared["metrics"]["objects"]["f1"] == pytest.approx(
        compared["baseline_metrics"]["objects"]["f1"], abs=0.01
    )
    tuned = command_json("tune", cwd=folder)
    assert tuned["current"]["recall"] > 0.9 and tuned["chosen"]["count_error"] < 0.1
    assert command_json("tune", "--min-recall", 0.5, cwd=folder)["chosen"]["iou"] > 0.8


@pytest.mark.slow
def test_folds_on_a_frozen_encoder_count_objects_and_find_two_under_one_label(tmp_path):
    for seed in range(16):
        image, numbers = draw_cells(seed)
        if seed == 0:  # the two cells that share the longest stretch of rows get one number
            sides = np.stack([numbers[:, 1:].ravel(), numbers[:, :-1].ravel()], 1)
            pairs, rows = np.unique(sides[(sides[:, 0] != sides[:, 1]) & sides.all(1)], axis=0, return_counts=True)
            first, second = pairs[rows.argmax()]
            numbers[numbers == first] = second
        save(tmp_path / f"data/images/{seed}.png", image)
        save(tmp_path / f"data/masks/{seed}.png", numbers)
    frozen = ["model.encoder=resnet18", "model.encoder_weights=random", "model.encoder_stages=2", "train.views=2"]
    options = ["--data", "data", "--folds", 2, *sets(*frozen, "train.steps=200", "train.batch_size=2")]
    assert command_json("cross-validate", *options, cwd=tmp_path)["metrics"]["objects"]["f1"] > 0.85
    first, *others = command_json("audit", *options, cwd=tmp_path)["pairs"]
    assert (first["name"], first["finding"]) == ("images/0.png", "two objects under one label")
    assert not any(pair["suspect"] for pair in others)
