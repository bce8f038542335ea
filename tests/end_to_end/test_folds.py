"""`cross-validate` and `audit`, with real training."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from maskline import InputError, audit, cross_validate, load_config
from scripts.inspection_data import draw_part
from tests.samples import QUICK_SETTINGS, command_json, save, sets, write_learnable
from tests.snapshots import Snapshot

SETTINGS = [*QUICK_SETTINGS, r"data.group_pattern=part\d*(\d)"]
SPOILS = {
    "images/part3.jpg": ("missed object", lambda mask: mask * (mask == 90)),
    "images/part14.jpg": ("swapped classes", lambda mask: np.where(mask, 290 - mask.astype(int), 0).astype(np.uint8)),
}


@pytest.fixture(scope="module")
def after_cross_validation(tmp_path_factory):
    home = tmp_path_factory.mktemp("folds")
    data, work = write_learnable(home / "<b>parts [1]"), home / "work [1]"
    for name, (_, spoil) in SPOILS.items():
        path = data / "masks" / f"{Path(name).stem}.png"
        save(path, spoil(np.asarray(Image.open(path))))
    options = ["--data", data, "--workdir", work, "--folds", 3, *sets(*SETTINGS)]
    in_python = {"config": load_config(overrides=SETTINGS), "workdir": work}
    scored = command_json("cross-validate", *options)
    return Snapshot(home, SimpleNamespace(data=data, work=work, options=options, in_python=in_python, scored=scored))


@pytest.fixture
def task(after_cross_validation):
    return after_cross_validation.restore()


def test_every_pair_is_scored_once_and_a_group_stays_in_one_fold(task):
    scored = task.scored
    assert sorted(entry["image"] for entry in scored["images"]) == sorted(map(str, task.data.glob("images/*")))
    assert len({(entry["group"], entry["fold"]) for entry in scored["images"]}) == 10
    assert [fold["steps"] for fold in scored["folds"]] == [80] * 3
    for name, (low, high) in scored["metrics"]["intervals"]["iou"].items():
        assert 0.5 < low < scored["metrics"]["iou"][name] < high <= 1


def test_a_stopped_command_trains_only_the_missing_fold_and_from_the_same_start(task):
    (folder,) = (path.parent for path in task.work.glob("folds/*/fold-2.json"))
    kept = (folder / "fold-0.json").stat().st_mtime_ns
    (folder / "fold-2.json").unlink()
    again = command_json("cross-validate", *task.options)
    assert (folder / "fold-0.json").stat().st_mtime_ns == kept
    assert again["metrics"]["miou"] == pytest.approx(task.scored["metrics"]["miou"], abs=1e-3)


def test_audit_finds_the_spoiled_labels_and_changes_none(task):
    before = {path: path.read_bytes() for path in task.data.rglob("*.*")}
    found = command_json("audit", *task.options)
    assert {pair["name"]: pair["finding"] for pair in found["pairs"][:2]} == {
        name: finding for name, (finding, _) in SPOILS.items()
    }
    page = Path(found["report"]).read_text()
    assert "<b>parts" not in page and "part14.jpg" in page
    assert before == {path: path.read_bytes() for path in task.data.rglob("*.*")}


def test_audit_never_overwrites_an_edited_list(task):
    leave_out = audit(task.data, 3, **task.in_python).leave_out
    assert "images/part14.jpg" in load_config(leave_out).data.leave_out
    save(leave_out, "data: {leave_out: []}")
    assert audit(task.data, 3, **task.in_python).leave_out.endswith("leave-out-2.yaml")


def test_python_shows_the_intervals_and_refuses_more_folds_than_groups(task):
    assert "95% interval" in cross_validate(task.data, 3, **task.in_python)._repr_html_()
    with pytest.raises(InputError, match="too few pairs for 11 folds"):
        cross_validate(task.data, 11, **task.in_python)


def test_a_frozen_encoder_runs_once_for_all_folds_of_tiled_images(tmp_path):
    data, work = write_learnable(tmp_path / "parts", count=9), tmp_path / "work"
    for path in data.glob("*/*"):
        save(path, Image.open(path).resize((130, 110), Image.Resampling.NEAREST))
    frozen = ["model.encoder=mobilenetv4-small", "model.encoder_weights=random", "train.views=2", "model.tile_size=96"]
    scored = command_json(
        "cross-validate", "--data", data, "--workdir", work, "--folds", 3, *sets(*frozen, "train.steps=60")
    )
    assert scored["metrics"]["miou"] > 0.7 and len(list(work.glob("folds/features/*"))) == 1


def judged_parts(home, *settings):
    """Cross-validates 12 cracked parts and 60 good ones. Gives the defects caught, and the good parts flagged."""
    for number in range(60):
        save(home / f"good/{number}.png", draw_part((0, number), False)[0])
    for number in range(12):
        for folder, picture in zip(("images", "masks"), draw_part((1, number), True), strict=True):
            save(home / f"labelled/{folder}/{number}.png", picture)
    options = ("--folds", 2, *sets("train.steps=120", "train.batch_size=4", *settings))
    metrics = command_json("cross-validate", "--data", "labelled", "--good", "good", *options, cwd=home)["metrics"]
    assert (metrics["defective_images"], metrics["clean_images"]) == (12, 60)
    return metrics["caught"], metrics["false_alarms"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [("model.prototypes=1024",), ("model.encoder=resnet18", "train.views=2")])
def test_folds_catch_cracks_and_pass_good_parts(tmp_path, settings):
    caught, flagged = judged_parts(tmp_path, *settings)
    assert caught >= 8 and flagged <= 10


@pytest.mark.slow
def test_the_other_folds_set_a_least_score_that_follows_the_aim(tmp_path):
    assert 12 <= judged_parts(tmp_path, "model.prototypes=1024", "gate.max_false_alarm_rate=0.45")[1] <= 33
