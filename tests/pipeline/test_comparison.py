"""`compare` on folders of masks, which need no model. The end-to-end tests give it versions and runs."""

import shutil
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

import maskline
from tests.samples import command, command_json, in_values, photo, save, sets, with_palette, write_pairs

VALUES = (0, 90, 200)


def write_masks(folder, truth, change=lambda mask: mask, values=VALUES):
    for name, mask in truth.items():
        save(folder / f"{name}.png", in_values(change(mask), values))
    return folder


def eroded(mask):
    return mask * (np.roll(mask, 2, 1) == mask)


@pytest.fixture
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = write_pairs(tmp_path / "data", VALUES, count=12)
    write_masks(tmp_path / "exact", truth)
    write_masks(tmp_path / "rough", truth, eroded)
    return truth


def test_the_better_passes_and_the_worse_does_not_and_nothing_is_written(tmp_path, truth):
    before = set(tmp_path.rglob("*"))
    better = command_json("compare", "exact", "rough", "--data", "data")
    assert (better["decision"], better["reasons"], better["pairs"], better["metrics"]["miou"]) == ("passed", [], 12, 1)
    kept = sum(np.sum(eroded(mask) == 1) for mask in truth.values()) / sum(np.sum(mask == 1) for mask in truth.values())
    assert better["baseline_metrics"]["iou"]["class_90"] == pytest.approx(kept)
    assert better["difference"]["value"] == pytest.approx(1 - better["baseline_metrics"]["miou"])
    assert asdict(maskline.compare(tmp_path / "exact", "rough", data="data")) == better

    worse = command("compare", "rough", "exact", "--data", "data")
    assert worse.returncode == 3 and "It is worse than exact: its mIoU is" in worse.stdout
    assert set(tmp_path.rglob("*")) == before


def test_it_takes_the_settings_of_the_gate(truth):
    assert command_json("compare", "rough", "exact", "--data", "data", *sets("gate.max_drop=0.3"))["reasons"] == []
    floor = command_json("compare", "rough", "rough", "--data", "data", *sets("gate.min_miou=0.99"), status=3)
    assert floor["decision"] == "below_floor"


def test_it_scores_the_test_split_of_data_that_has_one(tmp_path):
    write_pairs(tmp_path / "data/train", VALUES, prefix="a")
    masks = write_masks(tmp_path / "masks", write_pairs(tmp_path / "data/test", VALUES, count=5, prefix="b"))
    result = maskline.compare(masks, masks, data=tmp_path / "data")
    assert (result.decision, result.split, result.pairs) == ("passed", "test", 5)


def test_masks_are_found_in_subfolders_and_never_guessed(tmp_path):
    for line in "ab":
        truth = write_pairs(tmp_path / "data", VALUES[:2], 4, f"images/{line}", f"masks/{line}")
        write_masks(tmp_path / "nested" / line, truth)
    assert maskline.compare(*[tmp_path / "nested"] * 2, data=tmp_path / "data").metrics["miou"] == 1
    with pytest.raises(maskline.InputError, match="could be the mask of"):
        maskline.compare(tmp_path / "nested/a", tmp_path / "nested", data=tmp_path / "data")


@pytest.mark.parametrize("form", ["zero and one", "one bit", "palette"])
def test_two_classes_may_be_saved_as_other_programs_save_them(tmp_path, form):
    for name, mask in write_pairs(tmp_path / "data").items():
        forms = {
            "zero and one": mask,
            "one bit": Image.fromarray(mask > 0),
            "palette": with_palette(mask, [(0, 0, 0), (128, 0, 0)]),
        }
        save(tmp_path / f"theirs/{name.upper()}.PNG", forms[form])
    assert maskline.compare(tmp_path / "theirs", tmp_path / "data/masks", data=tmp_path / "data").metrics["miou"] == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "has no mask for 1 of 12 images, such as .*part3.png"),
        (np.zeros((8, 9), np.uint8), "part3.png is 9x8, but .* is 40x32"),
        (np.full((32, 40), 2, np.uint8), "part3.png has the value 2, which is no class"),
        (photo("not a mask"), "part3.png has the value .*, which is no class"),
        (b"cut short", "part3.png"),
    ],
)
def test_a_faulty_mask_is_named(tmp_path, truth, content, words):
    (tmp_path / "rough/part3.png").unlink()
    if content is not None:
        save(tmp_path / "rough/part3.png", content)
    with pytest.raises(maskline.InputError, match=words):
        maskline.compare("exact", "rough", data="data")


def test_what_is_missing_is_named(tmp_path, truth):
    shutil.rmtree(tmp_path / "rough")
    assert (
        "rough is not a file or a folder"
        in command_json("compare", "exact", "rough", "--data", "data", status=2)["error"]
    )
    assert "--data" in command_json("compare", "exact", "exact", status=2)["error"]
