import json
from pathlib import Path

import numpy as np
import pytest

from maskline import InputError, load_config
from maskline.modules.data import records
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.survey.check import FactsCache, check
from tests.samples import photo, record_of, save, shapes, survey_of, with_palette, write_pairs


def assert_refuses_only_the_first(survey, file):
    encoder = RecordMaker.of(survey)
    with pytest.raises(InputError, match=f"{file}.* changed while"):
        encoder.read(survey.samples[0])
    encoder.read(survey.samples[1])


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("masks/part0.png", np.roll(shapes("part0"), 1, 1) * 255),  # as many pixels of each class as before
        ("masks/part0.png", shapes("part0") * 7),
        ("masks/part0.png", b"half written"),
        ("images/part0.png", photo("another")),
        ("images/part0.png", b""),
    ],
    ids=["moved", "other values", "damaged", "other image", "emptied"],
)
def test_a_file_that_changes_after_the_check_is_refused(tmp_path, file, content):
    write_pairs(tmp_path)
    survey = survey_of(tmp_path)
    save(tmp_path / file, content)
    assert_refuses_only_the_first(survey, file)


def test_a_change_is_seen_when_the_facts_were_known(tmp_path):
    write_pairs(tmp_path / "data")
    config, known = load_config(overrides={"data.sources": str(tmp_path / "data")}).data, FactsCache(tmp_path / "known")
    check(config, known=known)
    survey = check(config, known=FactsCache(save(tmp_path / "known", known.as_text())))
    save(tmp_path / "data/masks/part0.png", shapes("another") * 255)
    assert_refuses_only_the_first(survey, "masks/part0.png")


def test_a_palette_that_swaps_the_classes_is_a_change(tmp_path):
    for name, indices in write_pairs(tmp_path).items():
        save(tmp_path / f"masks/{name}.png", with_palette(indices, [(0, 0, 0), (255, 255, 255)]))
    survey = survey_of(tmp_path)
    save(tmp_path / "masks/part0.png", with_palette(shapes("part0"), [(255, 255, 255), (0, 0, 0)]))
    assert_refuses_only_the_first(survey, "masks/part0.png")


@pytest.mark.parametrize(
    ("suffix", "drawing"),
    [
        ("txt", lambda x: f"0 0.1 0.1 {x / 40} 0.1 0.5 0.9"),
        ("json", lambda x: json.dumps({"shapes": [{"label": "crack", "points": [[2, 2], [x, 2], [9, 20]]}]})),
    ],
)
def test_shapes_that_are_redrawn_after_the_check_are_refused(tmp_path, suffix, drawing):
    for number in range(4):
        save(tmp_path / f"{number}.png", photo(number))
        save(tmp_path / f"{number}.{suffix}", drawing(20))
    survey = survey_of(tmp_path)
    save(tmp_path / f"0.{suffix}", drawing(30))
    assert_refuses_only_the_first(survey, f"0.{suffix}")


def test_a_record_holds_the_very_bytes_that_were_checked(tmp_path, monkeypatch):
    write_pairs(tmp_path)
    survey, read_pair = survey_of(tmp_path), records.read_pair
    image = Path(survey.samples[0].pair.image)
    checked = image.read_bytes()

    def read_and_replace(pair):
        read = read_pair(pair)
        save(image, photo("another"))
        return read

    monkeypatch.setattr(records, "read_pair", read_and_replace)
    assert record_of(survey, survey.samples[0])["image"] == [checked]
