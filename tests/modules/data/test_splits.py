from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskline import InputError, load_config
from maskline.modules.config.data import DataConfig
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.survey.check import check
from maskline.modules.data.survey.splits import DataHistory, assign_splits, position
from maskline.modules.releases.data_history import data_history, remember_test_pictures
from maskline.pipeline.workdir import Workdir
from tests.samples import command, command_json, messages, save, survey_of, write_pairs

NAMES = st.lists(st.integers(0, 999).map(lambda number: f"{number}.png"), min_size=3, max_size=40, unique=True)


def assign(names, config=None, group=lambda name: None, picture=lambda name: name, split=lambda name: None):
    pairs = [Pair(name, name, None, split(name), group(name)) for name in names]
    result = assign_splits(pairs, [picture(name).encode() for name in names], config or DataConfig())
    return dict(zip(names, result.splits, strict=True)), result


def test_the_hash_is_fixed_and_gives_the_shares():
    assert position(Pair("Images/A.JPG", "", None)) == position(Pair("images/a.png", "", None))
    assert position(Pair("abc.png", "", None)) == 0xBA7816BF8F01CFEA / 2**64  # SHA-256's own test vector
    counts = Counter(assign([f"{number}.png" for number in range(5000)])[0].values())
    np.testing.assert_allclose([counts["test"] / 5000, counts["validation"] / 5000], [0.2, 0.1], atol=0.015)


@given(NAMES, st.randoms())
def test_three_pairs_fill_all_splits_or_are_all_test_and_order_is_immaterial(names, random):
    splits = assign(names)[0]
    assert splits == assign(random.sample(names, len(names)))[0]
    if any(position(Pair(name, "", None)) >= 0.2 for name in names):
        assert set(splits.values()) == {"train", "validation", "test"}


@given(NAMES, NAMES, st.booleans())
def test_adding_data_never_moves_a_hashed_test_image_into_training(names, more, copies):
    picture = (lambda name: name[-6:]) if copies else (lambda name: name)
    before, result = assign(names, picture=picture)
    after = assign(list(dict.fromkeys(names + more)), picture=picture)[0]
    assert all(after[name] != "train" for name in names if before[name] == "test" and name not in result.borrowed)


@pytest.mark.parametrize("count", [3, 30])
def test_a_workdir_keeps_its_test_pictures_when_the_set_grows_and_names_change(tmp_path, count):
    def tests_of(survey):
        return {Path(sample.pair.image).stem for sample in survey.samples if sample.split == "test"}

    workdir, config = Workdir(tmp_path / "work").create(), load_config(overrides=f"data.sources={tmp_path}/data")
    write_pairs(tmp_path / "data/week1", count=count, prefix="a")
    before = check(config.data)
    remember_test_pictures([s.facts.image_digest for s in before.samples if s.split == "test"], workdir.root)
    write_pairs(tmp_path / "data/week2", count=30, prefix="b")  # week1/ is now part of each name
    assert not tests_of(before) <= tests_of(check(config.data))
    after = check(config.data, history=data_history(workdir.root))
    assert tests_of(before) <= tests_of(after)
    assert check(config.data.model_copy(update={"hold_out": after.borrowed})).description == after.description


@pytest.mark.parametrize("content", ["", "{", '{"a": 1}', "[1]", '["zz"]', "null", b"\xff\x00", "[" * 10**5])
def test_a_damaged_list_of_test_pictures_gets_a_message(tmp_path, content):
    save(tmp_path / "held-out.json", content)
    with pytest.raises(InputError, match=r"held-out\.json is damaged"):
        data_history(tmp_path)


def spread(classes, history=None, split=lambda name: None):
    """`classes` has the foreground classes of each name."""
    pairs = [Pair(name, name, None, split(name)) for name in classes]
    pictures, shown = [name.encode() for name in classes], list(map(frozenset, classes.values()))
    return dict(
        zip(classes, assign_splits(pairs, pictures, DataConfig(), history or DataHistory(), shown).splits, strict=True)
    )


def history_after(splits, pushed=True):
    by_picture = {name.encode(): split for name, split in splits.items()}
    tested = frozenset(picture for picture, split in by_picture.items() if split == "test")
    return DataHistory(tested, by_picture, learned=frozenset(by_picture) - tested) if pushed else DataHistory(tested)


def test_a_rare_class_is_in_every_split_however_the_names_hash():
    for prefix in range(60):
        classes = {f"{prefix}-{number}.png": [1] * (number % 8 == 0) for number in range(96)}
        counts = Counter(split for name, split in spread(classes).items() if classes[name])
        assert counts["test"] >= 3 and counts["train"] >= 1
        assert counts["validation"] >= 1 or counts["train"] <= 6


WEEKS = st.lists(
    st.dictionaries(st.integers(0, 9999).map(str), st.sampled_from([[], [], [], [1], [2], [1, 3]]), min_size=8),
    max_size=4,
)


@given(WEEKS, st.booleans())
def test_spreading_repeats_itself_and_no_image_leaves_test(weeks, pushed):
    classes, before = {}, {}
    for week in weeks:
        classes = week | classes
        after = spread(classes, history_after(before, pushed))
        assert all(after[name] == "test" for name in before if before[name] == "test")
        assert spread(classes, history_after(after, pushed)) == after
        before = after


def test_a_picture_keeps_its_split_when_every_file_is_renamed():
    before = assign([f"{number}.png" for number in range(120)])[0]
    pairs = [Pair(f"week1/{name}", "", None) for name in before]
    after = assign_splits(pairs, [name.encode() for name in before], DataConfig(), history_after(before))
    assert after.splits == list(before.values())


def test_a_picture_that_the_live_model_has_learned_is_left_out_of_a_given_test_split():
    given = {"a": "train", "b": "val", "c": "test", "d": "test"}
    history = history_after({"a": "train", "b": "validation", "c": "train", "d": "test"})
    assert spread(dict.fromkeys(given, ()), history, given.get) == {
        "a": "train",
        "b": "validation",
        "c": None,
        "d": "test",
    }


def test_spreading_takes_no_picture_that_the_live_model_has_learned_from():
    names = [name for name in map(str, range(200)) if position(Pair(name, "", None)) > 0.2 or int(name) % 8]
    before = assign(names)[0]
    classes = {name: [1] * (int(name) % 8 == 0) for name in names}
    assert spread(classes) != before == spread(classes, history_after(before))


def test_a_test_picture_stays_there_when_the_data_moves_it():
    given = {"a": "train", "b": "val", "c": "test", "d": "train", "e": "test"}
    moved = spread(dict.fromkeys(given, ()), history_after({"a": "test"}), given.get)
    assert moved == {"a": "test", "b": "validation", "c": "test", "d": "train", "e": "test"}


def test_check_counts_the_images_of_each_class_in_each_split(tmp_path):
    for number, name in enumerate(write_pairs(tmp_path, count=48)):
        if number % 8:
            save(tmp_path / f"masks/{name}.png", np.zeros((32, 40), np.uint8))
    found = command_json("check", tmp_path)
    background, defect = (
        {split: counts[name] for split, counts in found["class_images"].items()}
        for name in ("background", "foreground")
    )
    assert background == found["splits"] and sum(defect.values()) == 6 and defect["test"] >= 2
    assert "Test images" in command("check", tmp_path).stdout


@given(NAMES)
def test_groups_and_identical_pictures_stay_together(names):
    splits = assign(names, group=lambda name: name[:2], picture=lambda name: name[-6:])[0]
    for one in names:
        assert all(splits[one] == splits[other] for other in names if one[:2] == other[:2] or one[-6:] == other[-6:])


def test_of_two_given_splits_the_second_is_test():
    names = [f"{number}.png" for number in range(100)]
    splits = assign(names, split=lambda name: "val" if name.startswith("9") else "train")[0]
    assert {name for name in names if splits[name] == "test"} == {name for name in names if name.startswith("9")}
    assert 3 < Counter(splits.values())["validation"] < 20


def test_three_given_splits_are_kept():
    given = {"a": "Training", "b": "valid", "c": "TEST", "d": "train"}
    assert assign(list(given), split=given.get)[0] == {
        "a": "train",
        "b": "validation",
        "c": "test",
        "d": "train",
    }


def test_a_training_copy_of_a_test_picture_is_left_out_and_a_group_in_two_splits_is_refused():
    given = {"a1": "train", "b": "val", "a2": "test", "d": "train"}
    splits, result = assign(list(given), split=given.get, picture=lambda name: name[0])
    assert (splits["a1"], splits["a2"]) == (None, "test") and "Left out: 1 pair" in "".join(result.inferences)
    assert "data.resplit=true" in assign(list(given), split=given.get, group=lambda n: n[0])[1].problems[0].fix


def test_an_unknown_split_is_never_guessed():
    given = {"a": "train", "b": "tset", "c": "test"}
    assert "'tset'" in assign(list(given), split=given.get)[1].problems[0].finding


def test_too_few_pairs_get_a_clear_message(tmp_path):
    write_pairs(tmp_path, count=2)
    assert "Add labelled images" in messages(survey_of(tmp_path))


def test_leave_out_never_takes_a_pair_from_test(tmp_path):
    write_pairs(tmp_path, count=30)
    names = {sample.split: sample.pair.name for sample in survey_of(tmp_path).samples}
    survey = survey_of(tmp_path, {"data.leave_out": [names["train"], names["test"], "images/gone.png"]})
    left = {sample.pair.name for sample in survey.samples}
    assert len(left) == 29 and names["train"] not in left
    assert f"so correct them: {names['test']}" in "".join(survey.inferences)
    assert "images/gone.png" in "".join(problem.finding for problem in survey.problems)
