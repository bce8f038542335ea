"""Unlabelled images, which a strong model labels for a quick one."""

import json
import shutil
from pathlib import Path

import pytest

from maskline.modules.releases.serving_folder import read_seen
from tests.samples import QUICK, command, sets, survey_of, write_learnable


@pytest.fixture
def folders(tmp_path):
    data, others = write_learnable(tmp_path / "data"), tmp_path / "others"
    others.mkdir()
    for image in sorted((data / "images").iterdir())[:10]:
        shutil.move(image, others)
        next((data / "masks").glob(f"{image.stem}.*")).unlink()
    return data, others


def test_an_unlabelled_copy_of_a_test_image_is_left_out(folders):
    data, others = folders
    shutil.copy(next(s.pair.image for s in survey_of(data).samples if s.split == "test"), others / "copy.jpg")
    assert survey_of(data, f"data.unlabelled={others}").require_sound().unlabelled == 10


@pytest.mark.slow
def test_the_teachers_images_count_as_seen_and_the_pixel_size_is_kept(folders, tmp_path):
    data, others = folders
    settings = sets("model.max_latency=1000ms", "data.pixel_size=0.5mm", "train.steps=30")
    done = command("run", "--data", data, "--unlabelled", others, "--json", *QUICK, *settings, cwd=tmp_path)
    assert done.returncode == 0 and "The teacher has labelled 10 of 10 images" in done.stderr, done.stderr
    result = json.loads(done.stdout)
    assert len(read_seen(Path(result["model"]))) == 40 - result["metrics"]["images"]
    command("predict", others, "--out", "out", "--regions", cwd=tmp_path)
    assert ",mm," in (tmp_path / "out/regions.csv").read_text()
