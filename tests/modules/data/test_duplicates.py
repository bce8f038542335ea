import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.samples import photo, random_for, save, shapes, survey_of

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


def warnings_for(root, train, test):
    for split, pictures in (("train", train), ("test", test)):
        for number, picture in enumerate(pictures):
            save(root / f"{split}/images/{number}.png", picture.clip(0, 255).astype(np.uint8))
            save(root / f"{split}/masks/{number}.png", shapes(number, size=(SIDE, SIDE)) * 255)
    survey = survey_of(root)
    survey.require_sound()
    return [problem.finding.replace(f"{root}/", "") for problem in survey.problems]


@pytest.mark.parametrize("camera", [{}, {"vignette": 0}, {"edge": 0.2}, {"surround": 255}])
def test_of_different_eyes_only_a_second_photo_of_one_is_a_near_duplicate(tmp_path, camera):
    eyes = [retina(number, **camera) for number in range(16)]
    found = warnings_for(tmp_path, eyes[:12], [exposed_again(eyes[5], 0), *eyes[12:]])
    assert len(found) == 1 and found[0].startswith("test/images/0.png (test) is a near-duplicate of train/images/5.png")


@pytest.mark.parametrize("count", [4, 12])
def test_a_set_that_shows_only_one_scene_is_all_near_duplicates(tmp_path, count):
    scene = np.asarray(Image.fromarray(photo(0, (24, 24), 1)).resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    frames = [exposed_again(scene, number) for number in range(count)]
    assert len(warnings_for(tmp_path, frames[2:], frames[:2])) == 2
