import numpy as np

from maskline import load_config
from maskline.modules.data.survey.check import check
from maskline.modules.data.survey.splits import DataHistory
from tests.samples import classes_of, read_back, save, write_pairs


def survey(*sources, live=None):
    history = DataHistory(classes=live.description.classes if live else ())
    return check(load_config(overrides={"data.sources": list(map(str, sources))}).data, history=history)


def test_a_source_in_another_layout_leaves_each_class_its_value(tmp_path):
    truth = write_pairs(tmp_path / "own", (0, 255))
    colours = [(0, 0, 0), (250, 50, 83)]
    truth |= write_pairs(tmp_path / "cvat", colours, images="JPEGImages", masks="SegmentationClass", prefix="frame")
    save(tmp_path / "cvat/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncrack:250,50,83::\n")
    sources = tmp_path / "own", tmp_path / "cvat"
    assert classes_of(survey(*sources))[1] != ("crack", 255)

    after = survey(*sources, live=survey(tmp_path / "own"))
    assert classes_of(after) == [("background", 0), ("crack", 255)]
    assert any("crack is 255" in line for line in after.inferences)
    assert all(np.array_equal(mask, truth[name]) for name, mask in read_back(after).items())
    assert survey(*sources, live=after).description == after.description


def test_a_new_class_comes_after_those_of_the_live_model(tmp_path):
    write_pairs(tmp_path, (0, 90, 200))
    live = survey(tmp_path)
    truth = write_pairs(tmp_path, (0, 50, 90, 200), prefix="new")
    after = survey(tmp_path, live=live)
    assert [value for _, value in classes_of(after)] == [0, 90, 200, 50]
    np.testing.assert_array_equal(read_back(after)["new0"], np.array([0, 3, 1, 2])[truth["new0"]])


def test_a_new_class_does_not_take_a_value_that_the_live_model_uses(tmp_path):
    write_pairs(tmp_path / "a", (0, 1))
    save(tmp_path / "a/classes.txt", "background\ncrack\n")
    write_pairs(tmp_path / "b", (0, 1, 2), prefix="b")
    save(tmp_path / "b/classes.txt", "background\nrust\ncrack\n")
    after = survey(tmp_path / "b", live=survey(tmp_path / "a"))
    assert classes_of(after) == [("background", 0), ("crack", 1), ("rust", 3)]
