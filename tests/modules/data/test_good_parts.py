import numpy as np
import pytest

from maskline import load_config
from maskline.modules.data.survey.check import check
from tests.samples import classes_of, messages, photo, save, survey_of, write_pairs


def write_good(folder, count=30):
    for number in range(count):
        save(folder / f"fine{number}.png", photo(("good", number)))
    return folder


def survey_with(good, *sources, **settings):
    return check(
        load_config(overrides={"data.good": str(good), "data.sources": list(map(str, sources)), **settings}).data
    )


def test_good_parts_alone_are_enough_and_some_join_the_test(tmp_path):
    data = survey_with(write_good(tmp_path / "anything")).require_sound()
    assert (data.task, data.class_names) == ("anomalies", ["background", "defect"])
    assert data.clean_images == data.splits and data.splits["test"] >= 3


def test_good_parts_take_the_classes_of_the_labels_and_none_of_their_settings(tmp_path):
    write_pairs(tmp_path / "labelled", (0, 1, 2), masks="drawn")
    save(tmp_path / "labelled/classes.txt", "steel\ncrack\ndent\n")
    survey = survey_with(write_good(tmp_path / "good"), tmp_path / "labelled", **{"data.masks": "drawn"})
    assert classes_of(survey) == [("steel", 0), ("crack", 1), ("dent", 2)]
    assert (survey.require_sound().task, sum(survey.description.clean_images.values())) == ("classes", 30)


@pytest.mark.parametrize("name", ["OK", "good", "Good_Parts"])
def test_a_good_folder_beside_labelled_defects_needs_no_masks(tmp_path, name):
    write_pairs(tmp_path, images="parts/NG")
    write_good(tmp_path / "parts" / name)
    assert sum(survey_of(tmp_path).require_sound().clean_images.values()) == 30


def write_stains(root, images="images", good=()):
    """Defects that fill most of their photos. The `good` photos get empty masks."""
    for number in range(30):
        save(root / images / f"stain{number}.png", photo(("stain", number)))
        save(root / "masks" / f"stain{number}.png", np.pad(np.full((26, 34), 255, np.uint8), 3))
    for image in good:
        save(root / "masks" / image.name, np.zeros((32, 40), np.uint8))
    return root


def test_named_good_parts_make_an_inspection_of_large_defects_and_empty_masks_do_not(tmp_path):
    given = survey_with(write_good(tmp_path / "fine"), write_stains(tmp_path / "labelled")).require_sound()
    write_good(tmp_path / "folders/parts/OK")
    found = survey_of(write_stains(tmp_path / "folders", "parts/NG")).require_sound()
    scenes = write_stains(tmp_path / "scenes", good=write_good(tmp_path / "scenes/images").glob("fine*"))
    plain = survey_of(scenes).require_sound()
    assert min(data.foreground_share for data in (given, found, plain)) > 0.2
    assert [data.is_inspection for data in (given, found, plain)] == [True, True, False]


def test_too_few_good_parts_leave_large_regions_as_they_are(tmp_path):
    data = survey_with(write_good(tmp_path / "fine", 3), write_stains(tmp_path / "labelled")).require_sound()
    assert not data.is_sparse


@pytest.mark.parametrize("name", ["not_ok", "NOK", "unsorted", "good_light"])
def test_no_other_folder_is_taken_for_good(tmp_path, name):
    write_pairs(tmp_path, images="parts/NG")
    write_good(tmp_path / "parts" / name)
    assert "has no mask" in messages(survey_of(tmp_path))


def test_defects_with_no_masks_are_left_out_and_named(tmp_path):
    write_good(tmp_path / "OK")
    save(tmp_path / "NG/cracked.png", photo("cracked"))
    survey = survey_of(tmp_path)
    assert (survey.require_sound().task, len(survey.samples)) == ("anomalies", 30)
    assert "NG is left out" in messages(survey, "warning")


@pytest.mark.parametrize("name", ["NG", "masks", "defective"])
def test_a_good_folder_may_hold_no_defects_or_masks(tmp_path, name):
    save(write_good(tmp_path) / name / "one.png", photo(name))
    assert f"the name of {name}/ says" in messages(survey_with(tmp_path))


def test_what_is_missing_is_named(tmp_path):
    assert "needs at least 5" in messages(survey_with(write_good(tmp_path / "few", 5)))
    (tmp_path / "empty").mkdir()
    assert "holds no images" in messages(survey_with(tmp_path / "empty"))
    write_good(tmp_path / "parts/images")
    (tmp_path / "parts/masks").mkdir()
    assert "masks holds no masks" in messages(survey_of(tmp_path / "parts"))
