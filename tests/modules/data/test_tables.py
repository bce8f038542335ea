import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskline import InputError
from maskline.modules.data.pairing.tables import read_class_table, read_rows
from tests.samples import messages, save, survey_of, write_pairs


def manifest(notes=None):
    rows = (f"images/part{n}.png,masks/part{n}.png,{(notes or {}).get(n + 2, 'fine')}" for n in range(8))
    return "\n".join(["image,mask,note", *rows]) + "\n"


@pytest.mark.parametrize("name", ["manifest.csv", "week 12.csv"])
@pytest.mark.parametrize(
    ("text", "finding"),
    [
        (manifest({4: '"bent'}), "line 4, has a quote"),
        (manifest({9: '"bent'}), "line 9, has a quote"),
        (manifest({3: '"bent', 6: 'about 5"'}), "line 3, has a quote"),
        (manifest({3: '"bent', 6: '"a, b"'}), "line 3, has a quote"),
        (manifest({3: '"bent', 4: "x" * 100_000, 5: "x" * 100_000}), "line 3, has a quote"),
        (manifest().replace("\nimages/part0", '\n"images/part0'), "line 2, has a quote"),
        ('"' + manifest(), "line 1, has a quote"),
        (manifest({5: "x" * 200_000}), "line 5, has a cell that is past the limit"),
    ],
    ids=["one", "last", "two", "closed by a cell", "long", "first cell", "header", "huge cell"],
)
def test_a_broken_manifest_is_an_error_with_its_line(tmp_path, name, text, finding):
    write_pairs(tmp_path)
    save(tmp_path / name, text)
    assert f"{name}, {finding}" in messages(survey_of(tmp_path, "data.on_error=skip"))


@given(st.booleans(), st.data())
def test_no_quote_added_or_lost_drops_a_row_silently(tmp_path_factory, quoted, data):
    text = manifest()
    if quoted:
        text = "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines())
    at = data.draw(st.integers(0, len(text) - 1))
    text = text[:at] + (text[at + 1 :] if text[at] == '"' else '"' + text[at:])
    try:
        assert len(read_rows(save(tmp_path_factory.mktemp("table") / "a.csv", text))) >= 9
    except InputError as error:
        assert f"line {text[:at].count(chr(10)) + 1}, has a quote" in str(error)


def test_quotes_that_mean_something_are_read(tmp_path):
    notes = {2: '5" screw', 3: '"bent,\nthen cut, twice, badly"', 4: '"a ""dent""" ', 5: '"ends in a break\n"'}
    rows = read_rows(save(tmp_path / "a.csv", manifest(notes)))
    assert [cells[2] for _, cells in rows[1:5]] == [
        '5" screw',
        "bent,\nthen cut, twice, badly",
        'a "dent"',
        "ends in a break",
    ]
    assert len(rows) == 9


@pytest.mark.parametrize("name", ["manifest.csv", "pairs.csv", "test.csv"])
@pytest.mark.parametrize("text", ["", "\ufeff\r\n,,\r\n"])
def test_an_empty_manifest_is_an_error(tmp_path, name, text):
    write_pairs(tmp_path)
    save(tmp_path / name, text)
    assert f"{name} is empty" in messages(survey_of(tmp_path))


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("", "is empty"),
        (manifest().replace("mask,", "msak,"), "no `image` and `mask` columns"),
        ('day,note\n1,"rain\n2,sun\n', None),
    ],
)
def test_another_table_stops_nothing_but_one_that_may_be_a_manifest_is_named(tmp_path, text, warning):
    write_pairs(tmp_path)
    save(tmp_path / "notes.csv", text)
    survey = survey_of(tmp_path)
    assert survey.layouts == ["folders"] and not survey.errors
    assert warning in messages(survey, "warning") if warning else not survey.problems


def test_an_empty_list_of_a_split_is_named(tmp_path):
    save(tmp_path / "train.txt", "\n".join(write_pairs(tmp_path)))
    save(tmp_path / "test.txt", "\n")
    assert "test.txt is empty" in messages(survey_of(tmp_path), "warning")


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        ('id,name\n0,road\n1,"car\n2,bus\n', "line 3, has a quote"),
        ('name,r,g,b\n"road,0,0,0\ncar,9,0,0\nbus",0,9,0\n', "line 2, has a quote"),
        ("id,name\n0,road\n1," + "x" * 200_000, "line 3, has a cell"),
        ("road\n" + "x " * 50_000, "line 2, is too long"),
        ("," * 40 + "id,name\n0,road\n", "line 2, is not a class"),
        ("id,name\n", "no classes after line 1"),
    ],
    ids=["one quote", "two quotes", "huge cell", "huge line", "short row", "only a header"],
)
def test_a_broken_class_table_is_an_error_with_its_line(tmp_path, text, finding):
    with pytest.raises(InputError, match=finding):
        read_class_table(save(tmp_path / "classes.csv", text))


def test_a_stray_quote_in_a_plain_list_of_classes_loses_none(tmp_path):
    entries = read_class_table(save(tmp_path / "classes.txt", 'road\n"car\nbus\n')).entries
    assert [entry.name for entry in entries] == ["road", "car", "bus"]
