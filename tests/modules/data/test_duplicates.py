from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from maskline import load_config
from maskline.modules.data.survey.check import check
from maskline.modules.data.survey.inventory import sketch_lines
from maskline.modules.releases.data_history import data_history, remember_sketches
from maskline.modules.training.folds.predictions import assign_folds
from tests.samples import messages, offered, photo, random_for, save, shapes, survey_of

SIDE = 256


def retina(key, vignette=0.5, edge=0.001, surround=0):
    """A bright disc with its optic disc always in one place. Only the vessels differ."""
    random, vessels = random_for(key), Image.new("L", (SIDE, SIDE))
    for _ in range(8):
        angles = random.uniform(0, 2 * np.pi) + random.normal(0, 0.25, 20).cumsum()
        path = np.array([0.7, 0.5]) + 0.03 * np.stack([np.cos(angles), np.sin(angles)], axis=1).cumsum(axis=0)
        ImageDraw.Draw(vessels).line((SIDE * path).ravel().tolist(), 1, 2)
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE
    radius = np.hypot(x - 0.5, y - 0.5) / 0.46
    light = 180 * (1 - vignette * radius**2) + 60 * (np.hypot(x - 0.7, y - 0.5) < 0.07)
    inside = np.clip((1 - radius) / edge, 0, 1)
    return light * (1 - 0.4 * np.asarray(vessels)) * inside + surround * (1 - inside)


def exposed_again(picture, key):
    return 0.7 * picture + random_for(key).normal(0, 2, picture.shape)


def scene(key):
    return np.asarray(Image.fromarray(photo(key, (24, 24), 1)).resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def write(folder, pictures, mask_of=lambda name: shapes(name, size=(SIDE, SIDE))):
    for name, picture in pictures.items():
        save(folder / f"images/{name}.png", picture.clip(0, 255).astype(np.uint8))
        save(folder / f"masks/{name}.png", mask_of(name) * 255)


def splits_of(survey):
    survey.require_sound()
    return {Path(sample.pair.image).stem: sample.split for sample in survey.samples}


@pytest.mark.parametrize("camera", [{}, {"vignette": 0}, {"edge": 0.2}, {"surround": 255}])
def test_of_different_eyes_only_the_training_photo_of_a_tested_eye_is_left_out(tmp_path, camera):
    eyes = {str(number): retina(number, **camera) for number in range(16)}
    write(tmp_path / "train", dict(list(eyes.items())[:12]))
    write(tmp_path / "test", {"again": exposed_again(eyes["5"], 0), **dict(list(eyes.items())[12:])})
    survey = survey_of(tmp_path)
    assert splits_of(survey).keys() == {"again", *eyes} - {"5"}
    assert "Left out: 1 pair with a copy or a near-duplicate" in "".join(survey.inferences)


def test_near_duplicates_share_a_split_a_fold_and_a_place_in_intervals(tmp_path):
    write(tmp_path, {f"{part}-{shot}": exposed_again(scene(part), shot) for part in range(40) for shot in range(4)})
    survey = survey_of(tmp_path)
    splits = {(name.partition("-")[0], split) for name, split in splits_of(survey).items()}
    assert len(splits) == 40 == len({sample.pair.unit(1) for sample in survey.samples})
    assert Counter(split for _, split in splits)["test"] < 15  # one draw for each part, and not the best of four
    parts = [{survey.samples[at].pair.name.partition("-")[0] for at in fold} for fold in assign_folds(survey, 5)]
    assert sum(map(len, parts)) == 40


def test_parts_in_a_fixture_are_no_duplicates_unless_their_masks_agree_too(tmp_path):
    def mask_of(name):
        mask, (row, column) = np.zeros((SIDE, SIDE), np.uint8), divmod(int(name), 6)
        mask[40 * row + 4 : 40 * row + 12, 40 * column + 4 : 40 * column + 12] = int(name) % 2
        return mask

    shots = {str(number): exposed_again(scene(0), number) for number in range(36)}
    write(tmp_path / "parts", shots, mask_of)
    survey = survey_of(tmp_path / "parts")
    assert len(splits_of(survey)) == len({sample.pair.unit(1) for sample in survey.samples}) == 36
    write(tmp_path / "one", shots, lambda name: mask_of(1))
    assert "near-duplicates count as one image" in messages(survey := survey_of(tmp_path / "one"))
    assert len(splits_of(survey_of(tmp_path / "one", *offered(survey)))) == 36


def test_a_workdir_knows_a_picture_that_was_renamed_and_saved_again(tmp_path):
    write(tmp_path / "old", {f"a{part}": scene(part) for part in range(30)})
    before = survey_of(tmp_path / "old")
    remember_sketches(sketch_lines(before), tmp_path)
    splits = {sample.facts.image_digest: sample.split for sample in before.samples}
    tested = frozenset(picture for picture, split in splits.items() if split == "test")
    history = replace(data_history(tmp_path), tested=tested, splits=splits, learned=frozenset(splits) - tested)
    write(tmp_path / "new", {f"b{part}": exposed_again(scene(part), part) for part in range(40)})
    after = check(load_config(overrides=f"data.sources={tmp_path}/new").data, history=history)
    assert all(splits_of(after)[f"b{name[1:]}"] == split for name, split in splits_of(before).items())
    unseen = after.unseen(frozenset(picture.hex() for picture in splits))
    assert sorted(Path(sample.pair.image).stem for sample in unseen) == [f"b{part}" for part in range(30, 40)]
