"""`cross-validate` and `audit`, with real training."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from maskline import InputError, audit, cross_validate, load_config
from tests.samples import command_json, save, sets, write_learnable

QUICK = [
    "model.depth=2",
    "model.width=8",
    "train.steps=80",
    "train.learning_rate=0.01",
    r"data.group_pattern=part\d*(\d)",
]


def test_every_pair_is_scored_once_the_folds_resume_and_audit_finds_the_spoiled_labels(tmp_path):
    data, work = write_learnable(tmp_path / "<b>parts [1]"), tmp_path / "work [1]"
    spoils = {
        "images/part3.jpg": ("missed object", lambda mask: mask * (mask == 90)),
        "images/part14.jpg": (
            "swapped classes",
            lambda mask: np.where(mask, 290 - mask.astype(int), 0).astype(np.uint8),
        ),
    }
    for name, (_, spoil) in spoils.items():
        path = data / "masks" / f"{Path(name).stem}.png"
        save(path, spoil(np.asarray(Image.open(path))))
    before = {path: path.read_bytes() for path in data.rglob("*.*")}
    options = ["--data", data, "--workdir", work, "--folds", 3, *sets(*QUICK)]

    scored = command_json("cross-validate", *options)
    assert sorted(own["image"] for own in scored["images"]) == sorted(map(str, data.glob("images/*")))
    assert len({(own["group"], own["fold"]) for own in scored["images"]}) == 10
    assert [own["steps"] for own in scored["folds"]] == [80] * 3
    for name, (low, high) in scored["metrics"]["intervals"]["iou"].items():
        assert 0.5 < low < scored["metrics"]["iou"][name] < high <= 1

    (folder,) = (path.parent for path in work.glob("folds/*/fold-2.json"))
    kept = (folder / "fold-0.json").stat().st_mtime_ns
    (folder / "fold-2.json").unlink()  # as if it had been stopped
    found = command_json("audit", *options)
    assert (folder / "fold-0.json").stat().st_mtime_ns == kept
    assert {own["name"]: own["finding"] for own in found["pairs"][:2]} == {key: own[0] for key, own in spoils.items()}
    assert "<b>parts" not in (page := Path(found["report"]).read_text()) and "part14.jpg" in page
    assert before == {path: path.read_bytes() for path in data.rglob("*.*")}

    config = load_config(overrides=QUICK)
    again = cross_validate(data, 3, config=config, workdir=work)
    assert again.metrics["miou"] == pytest.approx(scored["metrics"]["miou"], abs=1e-3)  # so no fold began from another
    assert "95% interval" in again._repr_html_()
    assert "images/part14.jpg" in load_config(found["leave_out"]).data.leave_out
    save(found["leave_out"], "data: {leave_out: []}")
    assert audit(data, 3, config=config, workdir=work).leave_out.endswith("leave-out-2.yaml")
    with pytest.raises(InputError, match="too few pairs for 11 folds"):
        cross_validate(data, 11, config=config, workdir=work)


def test_a_frozen_encoder_runs_once_for_all_folds_of_tiled_images(tmp_path):
    data, work = write_learnable(tmp_path / "parts", count=9), tmp_path / "work"
    for path in data.glob("*/*"):
        save(path, Image.open(path).resize((130, 110), Image.Resampling.NEAREST))
    frozen = ["model.encoder=mobilenetv4-small", "model.encoder_weights=random", "train.views=2", "model.tile_size=96"]
    scored = command_json(
        "cross-validate", "--data", data, "--workdir", work, "--folds", 3, *sets(*frozen, "train.steps=60")
    )
    assert scored["metrics"]["miou"] > 0.7 and len(list(work.glob("folds/features/*"))) == 1
