"""`suggest`, and the way of its files back into a run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from maskline import InputError, load_config, load_model, suggest
from maskline.modules.data.description import ClassInfo
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.survey.check import check
from maskline.modules.labelling.selection import UNCERTAIN, UNLIKE, AlreadyLabelled, Impression, select
from maskline.modules.releases.data_history import data_history
from tests.encoders import timm_weights, write_weights
from tests.exports import TILES, exported
from tests.samples import command_json, photo, random_for, save, survey_of, write_pairs

pytestmark = pytest.mark.integration
NAME = '<b>"crack" & é'


def scene(key, marked=True):
    """The test model marks where the last channel is bright: here blobs, with holes and hairlines among them."""
    random = random_for(key)
    image = (40 * ndimage.zoom(random.random((12, 16, 3)), (8, 8, 1), order=1) + 50).astype(np.uint8)
    if marked:
        image[ndimage.gaussian_filter(random.normal(size=(96, 128)), 6) > 0.055, 2] = 230
        image[5, 3:40, 2], image[60:80, 20:40, 2], image[65:70, 25:30, 2] = 230, 230, 50
    return image


def write_model_and_pool(home):
    classes = [ClassInfo(name="background", value=0), ClassInfo(name=NAME, value=255)]
    exported(home / "model", classes=classes, geometry=TILES)
    for at in range(40):
        save(home / f"pool/line {at % 2}/part.{at}.png", scene(at, marked=at < 15))
    return home


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_model_and_pool(tmp_path_factory.mktemp("suggest"))


@pytest.mark.parametrize(("min_score", "picks"), [(None, 0), (20.0, 4)])
def test_a_model_for_parts_looks_for_defects_even_if_it_sees_marks_on_every_part(tmp_path, min_score, picks):
    exported(tmp_path / "model", geometry=TILES, min_score=min_score)
    for at in range(20):
        save(tmp_path / f"pool/{at}.png", scene(at))
    result = suggest(tmp_path / "pool", 6, tmp_path / "out", model=tmp_path / "model", workdir=tmp_path / "work")
    assert sum("rare class" in image["reason"] for image in result.images) == picks


def survey_in(workdir, *sources, checked=()):
    settings = {"data.sources": list(map(str, sources)), "data.missing_masks": "empty", "data.checked": checked}
    return check(load_config(overrides=settings).data, history=data_history(workdir))


@pytest.mark.parametrize("form", ["masks", "label-studio", "cvat", "labelme", "coco"])
def test_each_format_comes_back_as_the_models_mask_and_stays_out_of_test(home, tmp_path, form):
    out, work = tmp_path / "out", tmp_path / "work"
    result = suggest(home / "pool", 20, out, form, model=home / "model", workdir=work)
    assert len(result.images) == 20 and NAME not in result._repr_html_()
    if form == "label-studio":  # as if someone had accepted each prediction
        tasks = json.loads((out / "tasks.json").read_text())
        save(out / "project-1.json", json.dumps([task | {"annotations": task["predictions"]} for task in tasks]))
    write_pairs(labelled := tmp_path / "labelled", count=20, prefix="old")
    if form in ("cvat", "labelme"):  # the same list as the shapes have, but for the values 0 and 255
        save(labelled / "classes.txt", f"background\n{NAME}\n")
    survey, model = survey_in(work, labelled, out), load_model(home / "model")
    assert survey.errors == [] and survey.description.class_names == ["background", NAME]
    returned = [sample for sample in survey.samples if sample.pair.source == 1]
    assert len(returned) == len(survey.model_labelled) == 20 and "test" not in {sample.split for sample in returned}
    assert "test" in {sample.split for sample in survey_of(out).samples}
    assert len(survey_in(work, labelled, out, checked=[returned[0].pair.name]).model_labelled) == 19
    for sample in returned:
        ours, theirs = model(sample.pair.image).mask > 0, RecordMaker.of(survey).read(sample)[1] > 0
        assert (ours & theirs).sum() >= 0.99 * (ours | theirs).sum()


@pytest.mark.parametrize("form", ["masks", "cvat", "labelme"])
def test_a_background_with_a_name_of_its_own_keeps_it(home, tmp_path, form):
    exported(tmp_path / "model", geometry=TILES)
    suggest(home / "pool", 8, tmp_path / "out", form, model=tmp_path / "model", workdir=tmp_path / "work")
    survey = survey_in(tmp_path / "work", tmp_path / "out")
    pixels = dict(zip(survey.description.class_names, survey.description.pixels, strict=True))
    assert pixels["dark"] + pixels["light"] > 0.99 * sum(pixels.values()) and len(survey.model_labelled) == 8


def test_a_corrected_mask_may_be_tested_on(home, tmp_path):
    suggest(home / "pool", 20, tmp_path / "out", model=home / "model", workdir=tmp_path / "work")
    sample = next(sample for sample in survey_of(tmp_path / "out").samples if sample.split == "test")
    mask = np.array(Image.open(sample.pair.mask.path))
    mask[0, 0] = 255 - mask[0, 0]
    save(sample.pair.mask.path, mask)
    survey = survey_in(tmp_path / "work", tmp_path / "out")
    assert [sample.pair.name for sample in survey.samples if sample.split == "test"] == [sample.pair.name]
    assert "19 masks came back just as suggested" in "".join(survey.inferences)
    with pytest.raises(InputError, match="is not empty"):
        suggest(home / "pool", 20, tmp_path / "out", model=home / "model", workdir=tmp_path / "work")


def test_rare_classes_come_first_and_duplicates_never(home, tmp_path):
    pool = shutil.copytree(home / "pool", tmp_path / "pool")
    for at in range(15):
        save(pool / f"copy{at}.jpg", Image.fromarray(scene(at)).resize((192, 144)), quality=95)
    save(pool / "broken.png", "?")
    for at in range(9):
        save(tmp_path / f"labelled/images/{at}.png", scene(at if at < 3 else f"old {at}", marked=at < 3))
        save(
            tmp_path / f"labelled/masks/{at}.png",
            np.pad(np.full((4, 4), 255 * (at < 3), np.uint8), ((46, 46), (62, 62))),
        )
    options = ["--model", home / "model", "--data", tmp_path / "labelled", "--workdir", tmp_path / "work"]
    result = command_json("suggest", pool, "--count", 60, "--out", tmp_path / "out", *options)
    numbers = [int(Path(entry["image"]).stem.strip("copyart.")) for entry in result["images"]]
    assert sorted(numbers) == list(range(3, 40))
    assert max(numbers[:4]) < 15 and "rare class" in result["images"][0]["reason"]
    assert "broken.png" in result["warnings"][0] and "Only 37" in result["warnings"][1]


def test_the_reasons_take_turns_and_unlabelled_kinds_are_covered():
    def impression(at):
        embedding = np.eye(8)[at % 4] + random_for(at).normal(0, 0.05, 8)
        return Impression(
            b"%d" % at,
            photo(at, (32, 32), 1).tobytes(),
            embedding / np.linalg.norm(embedding),
            8 <= at <= 11,
            np.zeros(2),
        )

    chosen = select([impression(at) for at in range(40)], AlreadyLabelled(frozenset(), [], np.eye(8)[:1]), {}, 5)
    assert [reason for _, reason in chosen[:3]] == [UNLIKE, UNCERTAIN, UNLIKE] and 9 <= chosen[1][0] <= 11
    assert {at % 4 for at, _ in chosen[:3]} == {1, 2, 3}  # the first kind is labelled


def test_with_no_model_the_first_batch_is_varied(tmp_path):
    rows, columns = np.indices((64, 64))
    for at in range(18):
        pattern = [rows // 4 % 2, columns // 16 % 2, 0 * rows][at % 3]
        save(tmp_path / f"pool/{at}.png", (photo(at, (64, 64)) // 4 + 150 * pattern[..., None]).astype(np.uint8))
    weights = write_weights(tmp_path / "resnet18.safetensors", timm_weights())
    options = ["--workdir", tmp_path / "work", "--format", "label-studio", "--set", f"model.encoder_weights={weights}"]
    result = command_json("suggest", tmp_path / "pool", "--count", 3, "--out", tmp_path / "out", *options)
    assert result["model"] is None and {int(Path(entry["image"]).stem) % 3 for entry in result["images"]} == {0, 1, 2}
    assert [task["predictions"] for task in json.loads((tmp_path / "out/tasks.json").read_text())] == [[]] * 3


def test_what_a_killed_call_left_is_replaced(home, tmp_path):
    save(tmp_path / "out/.partial/images/half.png", "half")
    assert len(suggest(home / "pool", 2, tmp_path / "out", model=home / "model", workdir=tmp_path / "work").images) == 2
    assert not [path for path in (tmp_path / "out").rglob("*") if path.name in (".partial", "half.png")]
