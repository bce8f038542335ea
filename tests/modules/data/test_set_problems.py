import numpy as np
import pytest

from tests.samples import messages, save, shapes, survey_of, write_pairs


def survey_with(root, split, mask):
    for part in ("train", "validation", "test"):
        write_pairs(root, (0, 1, 2), 3, f"{part}/images", f"{part}/masks")
    for path in (root / split / "masks").iterdir():
        save(path, mask.astype(np.uint8))
    return survey_of(root, "data.ignore_value=255")


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_a_split_whose_pixels_are_all_ignored_is_an_error(tmp_path, split):
    survey = survey_with(tmp_path, split, np.full((32, 40), 255))
    assert [problem.kind for problem in survey.problems] == ["every pixel is ignored"]
    assert f"Every pixel of the 3 {split} masks" in messages(survey)


@pytest.mark.parametrize(
    ("split", "values", "severity"),
    [
        ("train", (0, 0), "error"),
        ("train", (0, 255), "error"),
        ("train", (255, 1), "error"),
        ("validation", (255, 1), "warning"),
        ("test", (255, 1), "error"),
        ("test", (0, 0), "warning"),
    ],
)
def test_a_split_that_shows_one_class_is_named(tmp_path, split, severity, values):
    survey = survey_with(tmp_path, split, np.array(values)[shapes(0)])
    assert [problem.severity for problem in survey.problems] == [severity]
    assert f"The {split} masks" in messages(survey, severity)


def test_a_split_that_lacks_one_class_of_three_gets_a_warning(tmp_path):
    survey = survey_with(tmp_path, "test", shapes(0))
    assert not survey.errors and "No test image has class_2" in messages(survey, "warning")
