import pytest

from maskline import InputError
from maskline.modules.data.decoding import codes
from maskline.modules.data.pairing.tables import read_class_table
from tests.samples import classes_of, save, survey_of, write_pairs


@pytest.mark.parametrize(
    "text",
    [
        "0 0 0\troad\n250 50 83\t\tstop sign\n",
        "My colours\r\n\r\nroad 0 0 0\r\nstop sign 250 50 83",
        "Name;R;G;B\nroad;0;0;0\n;;;\nstop sign;250;50;83".encode("utf-16"),
        "Week 12\nblue,green,red,class\n0,0,0,road\n83,50,250,stop sign",
        "name,r,g,b\nroad,0.0,0E+00,0.0\nstop sign,2.50E+02,5.00E+01,8.30E+01",
        "0 0 0\troad\tchecked\n250 50 83\tstop sign\tnew",
        "label,colour\nroad,#000000\nstop sign,#FA3253",
        'name,rgb\nroad,"0,0,0"\nstop sign,"(250, 50, 83)"',
        "# label:color_rgb:parts:actions\nroad:0,0,0::\nstop sign:250,50,83::",
    ],
)
def test_colour_tables(tmp_path, text):
    entries = read_class_table(save(tmp_path / "colors.txt", text)).entries
    assert [(entry.name, codes.to_rgb(entry.colour)) for entry in entries] == [
        ("road", (0, 0, 0)),
        ("stop sign", (250, 50, 83)),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "__ignore__\nroad\nstop sign\n"),
        ("a.txt", "\ufeff0: road\r\n1: stop sign"),
        ("a.csv", "Pixel Value, Class\n0, road\n1, stop sign"),
        ("a.csv", "name\nroad\nstop sign"),
        ("a.json", '{"0": "road", "1": "stop sign"}'),
        ("a.json", '{"classes": [{"id": 0, "name": "road"}, {"id": 1, "name": "stop sign"}]}'),
    ],
)
def test_value_tables(tmp_path, name, text):
    entries = read_class_table(save(tmp_path / name, text)).entries
    assert [(entry.name, entry.value) for entry in entries] == [("road", 0), ("stop sign", 1)]


def test_a_bad_row_is_named(tmp_path):
    with pytest.raises(InputError, match="line 3, is not a class"):
        read_class_table(save(tmp_path / "a.csv", "name,r,g,b\nroad,0,0,0\ncar,300,0,0"))


@pytest.mark.parametrize("values", [(0, 1, 2), (1, 2, 3), (0, 127, 255)])
def test_a_list_of_names_goes_in_order_of_value(tmp_path, values):
    write_pairs(tmp_path, values)
    save(tmp_path / "classes.txt", "sky\ngrade 1\ngrade 2\n")
    assert classes_of(survey_of(tmp_path)) == list(zip(["sky", "grade 1", "grade 2"], values, strict=True))
