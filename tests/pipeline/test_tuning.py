"""`tune`, on a model that flags parts by a least score."""

from pathlib import Path

import numpy as np
import pytest

from maskline import load_config, tune
from maskline.modules.data.decoding.images import read_image
from maskline.modules.exports.card import Evidence
from maskline.modules.releases.data_history import remember_suggestion
from tests.exports import exported
from tests.samples import photo, save, survey_of

pytestmark = pytest.mark.integration
GOOD = tuple(map(float, range(1, 100)))


@pytest.fixture
def home(tmp_path):
    """Its data has a bright square in every fourth image, which the test model marks."""
    for at in range(40):
        mask = np.zeros((32, 40), np.uint8)
        mask[4:12, at % 30 : at % 30 + 8] = 255 * (at % 4 == 0)
        save(tmp_path / f"data/images/{at}.png", np.maximum(photo(at) // 3, mask[..., None]))
        save(tmp_path / f"data/masks/{at}.png", mask)
    return tmp_path


def tuned(home, *aims, config=None, **card):
    usual = {"data_digest": survey_of(home / "data").description.digest, "min_score": 96.0}
    exported(home / "model", **usual | {"evidence": Evidence(good=GOOD, defective=(50, 97.5, 120, 130))} | card)
    places = {"model": home / "model", "data": home / "data", "workdir": home / "work", "plot": home / "plot.svg"}
    return tune(*aims, config=config, **places)


def test_a_model_from_many_labels_is_tuned_on_the_scores_that_set_its_least_score(home):
    result = tuned(home, None, 0.02)
    assert result.settings == {"model.min_score": 99.0} and result.images == 103
    assert [(point["false_alarms"], point["found"]) for point in (result.current, result.chosen)] == [(4, 3), (1, 2)]
    assert "4 defective parts" in Path(result.plot).read_text()


@pytest.mark.parametrize(
    ("aims", "card"), [((0.5,), {}), ((None, 0.1), {"data_digest": "other"}), ((None, 0.1), {"min_score": None})]
)
def test_a_recall_or_other_data_or_stated_thresholds_need_the_validation_images(home, aims, card):
    result = tuned(home, *aims, **card)
    assert result.current["unit"] == "region" and set(result.settings) == {"model.thresholds", "model.min_region"}


@pytest.mark.parametrize("aims", [(0.5,), (None, 0.1)])
def test_a_model_from_few_labels_is_tuned_on_every_new_image_outside_the_test(home, aims):
    survey = survey_of(home / "data")
    new = [len(survey.classes_in(sample)) > 1 for sample in survey.samples if sample.split != "test"]
    result = tuned(home, *aims, evidence=Evidence(good=(-9.0,) * 20), min_score=99.0, trained_on_validation=True)
    now, chosen = result.current, result.chosen
    assert len(new) < 40 and (now["regions"], now["clean_images"]) == (sum(new), new.count(False) + 20)
    assert (now["recall"], chosen["recall"], chosen["false_alarms"]) == (0, 1, 0)


@pytest.mark.parametrize("settings", [[], ["gate.min_region_recall=0.5"]])
def test_a_recall_of_parts_is_not_offered_as_the_gates_recall_of_regions(home, settings):
    result = tuned(home, 0.5, config=load_config(overrides=settings), trained_on_validation=True)
    assert result.current["unit"] == "part"
    assert any("gate.min_region_recall counts regions" in text for text in result.warnings) == bool(settings)


def test_masks_that_came_back_as_suggested_promise_no_recall(home):
    (home / "work").mkdir()
    for name in (f"{at}.png" for at in range(0, 40, 4)):
        image, mask = (read_image(home / "data" / folder / name) for folder in ("images", "masks"))
        remember_suggestion(home / "work", image, mask.pixels[..., 0] // 255)
    result = tuned(home, 0.5, evidence=Evidence(good=GOOD), trained_on_validation=True)
    assert (result.current["regions"], result.settings) == (0, None) and result.images > len(GOOD)


def test_a_least_score_that_meets_the_aim_is_kept(home):
    assert tuned(home, None, 0.02, min_score=99.0).settings == {}


def test_with_no_defect_the_plot_shows_the_least_scores(home):
    result = tuned(home, None, 0.02, evidence=Evidence(good=GOOD))
    assert "Only false alarms can be promised" in result.warnings[-1]
    assert Path(result.plot).read_text().count("<title>least score") == len(result.curve) == 7
