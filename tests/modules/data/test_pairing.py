from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.sources.tree import Tree


def paired(images, masks, **settings):
    found = pair_files(Tree(Path("/"), []), images, masks, LayoutSettings(**settings))
    return {pair.name: pair.mask.path[1:] for pair in found.pairs}, found


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("A.JPG", "a.png"),
        ("a.jpg", "a.jpg.png"),
        ("a.jpg", "a.jpg_mask.png"),
        ("a.jpg", "a-GT.bmp"),
        ("a.jpg", "mask_a.png"),
        ("12_sat.jpg", "12_mask.png"),
        ("img_12.tif", "label_12.tif"),
        ("21_training.tif", "21_manual1.gif"),
        ("ISIC_7.jpg", "ISIC_7_segmentation.png"),
        ("caf\u00e9.jpg", "cafe\u0301.png"),
    ],
)
def test_usual_namings(image, mask):
    assert paired([image, "other.jpg"], [mask, "other.png"])[0] == {image: mask, "other.jpg": "other.png"}


def test_an_exact_name_beats_a_loose_one():
    names = ["eye.png", "eye_L.png", "Eye.png"]
    assert paired(names, names)[0] == {name: name for name in names}


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["a.jpg"], ["a_1stHO.png", "a_2ndHO.png"]),
        (["a.jpg"], ["a.png", "a_mask.png"]),
        (["a.jpg", "a.bmp"], ["a.png"]),
    ],
)
def test_rivals_for_one_name_are_never_guessed(images, masks):
    pairs, found = paired(images, masks)
    assert (pairs, [problem.severity for problem in found.problems]) == ({}, ["error"])


def test_patterns_pair_on_their_first_group():
    pairs, found = paired(
        ["cam_7_x.jpg", "notes.jpg"],
        ["7-ann.png", "7-bob.png"],
        image_pattern=r"_(\d+)_",
        mask_pattern=r"(\d+)-bob",
    )
    assert (pairs, found.problems, found.unmasked) == ({"cam_7_x.jpg": "7-bob.png"}, [], [])


STEMS = st.lists(st.text("abé1 [*.", min_size=1, max_size=5).map(lambda text: f"x{text}x"), max_size=12, unique=True)


@given(STEMS, st.sampled_from(["", "_mask", "-label", ".jpg", ".JPG_gt"]), st.booleans(), st.randoms())
def test_each_image_gets_its_own_mask_or_is_reported(stems, mark, upper, random):
    masks = {f"{stem}.jpg": f"{stem.upper() if upper else stem}{mark}.png" for stem in stems if random.random() < 0.8}
    pairs, found = paired([f"{stem}.jpg" for stem in stems], random.sample(list(masks.values()), len(masks)))
    assert pairs == masks
    assert {pair.name for pair in found.unmasked} == {f"{stem}.jpg" for stem in stems} - masks.keys()
