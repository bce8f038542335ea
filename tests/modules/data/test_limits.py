import json
import os
import struct
import tracemalloc
import zlib
from contextlib import contextmanager

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

from maskline.modules.data.decoding.pair_facts import inspect
from maskline.modules.data.decoding.polygons import paint, polygon_runs, smaller_on_top
from maskline.modules.data.decoding.rasters import UnreadableError, read_raster
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.survey.check import FactsCache
from tests.samples import messages, photo, read_back, save, survey_of


@contextmanager
def memory_below(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()


def huge_header(path):
    """A sound file's bytes, altered to state 60000x60000 pixels."""
    data = bytearray(save(path, photo(0), **({"exif": b"Exif\0\0II"} if path.suffix == ".webp" else {})).read_bytes())
    if path.suffix == ".png":
        data[16:24] = struct.pack(">II", 60000, 60000)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    elif path.suffix == ".jpg":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60000, 60000)
    elif path.suffix == ".bmp":
        data[18:26] = struct.pack("<II", 60000, 60000)
    elif path.suffix == ".gif":
        data[6:10] = struct.pack("<HH", 60000, 60000)
    elif path.suffix == ".webp":
        data[24:30] = (59999).to_bytes(3, "little") * 2
    else:
        data = data.replace(b"40 32", b"60000 60000", 1)
    return bytes(data)


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "gif", "webp", "ppm"])
def test_a_large_file_with_too_many_pixels_is_refused_unread(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    os.truncate(save(path, huge_header(path)), 200 * 2**20)  # sparse, so it takes no disk space
    with memory_below(20), pytest.raises(UnreadableError, match=r"is 60000x60000.* past the limit"):
        read_raster(path)


def test_nor_is_it_read_to_be_hashed_for_a_run(tmp_path):
    path = tmp_path / "a.png"
    os.truncate(save(path, huge_header(path)), 200 * 2**20)
    with memory_below(20):
        (problem,) = FactsCache(tmp_path / "none").findings([Pair("a", str(path), None)], lambda new: map(inspect, new))
    assert "past the limit" in problem.finding


@pytest.mark.parametrize(
    ("shape", "dtype", "finding"),
    [((40000, 30000), "uint8", "is 30000x40000.* past the limit"), ((200, 1000, 1000), "uint8", "is a stack")],
)
def test_a_large_tiff_is_refused_from_its_tags(tmp_path, shape, dtype, finding):
    tifffile.imwrite(tmp_path / "a.tif", shape=shape, dtype=dtype)
    with memory_below(20), pytest.raises(UnreadableError, match=finding):
        read_raster(tmp_path / "a.tif")


def test_a_large_file_that_is_no_image_is_refused_unread(tmp_path):
    os.truncate(save(tmp_path / "a.png", b"a video"), 200 * 2**20)
    with memory_below(20), pytest.raises(UnreadableError, match="is not a PNG"):
        read_raster(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", ["tif", "bmp"])
def test_a_large_file_within_the_limits_is_read(tmp_path, suffix):
    pixels = photo(0, (2500, 2500))
    np.testing.assert_array_equal(read_raster(save(tmp_path / f"a.{suffix}", pixels)).pixels, pixels)


def write_outlines(root, layout, outlines, side=500):
    save(root / "a.png", photo(0, (side, side), 1))
    if layout == "coco":
        annotations = [
            {"image_id": 1, "category_id": 1, "segmentation": [outline.ravel().tolist()]} for outline in outlines
        ]
        content = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "crack"}]}
        save(root / "a.json", json.dumps(content | {"annotations": annotations}))
    elif layout == "labelme":
        save(
            root / "a.json",
            json.dumps({"shapes": [{"label": "crack", "points": outline.tolist()} for outline in outlines]}),
        )
    else:
        save(
            root / "a.txt",
            "\n".join(" ".join(map(str, [0, *(outline.ravel() / side).tolist()])) for outline in outlines),
        )


def zigzag(points):
    return np.stack([np.arange(points) % 2 * 500, np.arange(points) * 500 // points], axis=1)


@pytest.mark.parametrize("layout", ["coco", "labelme", "yolo"])
@pytest.mark.parametrize(
    ("points", "count", "finding"),
    [(11_000, 1, "a shape whose outline is 5,500,000 pixels long"), (1000, 110, "outlines are together")],
)
def test_outlines_past_the_limit_are_refused(tmp_path, layout, points, count, finding):
    write_outlines(tmp_path, layout, [zigzag(points)] * count)
    assert finding in messages(survey_of(tmp_path))


@pytest.mark.parametrize(("layout", "points"), [("labelme", 100_001), ("coco", 1_000_001)])
def test_too_many_points_are_refused(tmp_path, layout, points):
    write_outlines(tmp_path, layout, [np.ones((points, 2), int)])
    assert f"a shape of {points:,} points" in messages(survey_of(tmp_path))


def test_many_small_objects_in_a_large_image_are_each_drawn(tmp_path):
    corners = np.mgrid[:2000:25, :2000:25].reshape(2, -1).T
    square = np.array([(0, 0), (5, 0), (5, 5), (0, 5)])
    write_outlines(tmp_path, "coco", [corner + square for corner in corners], side=2000)
    survey = survey_of(tmp_path)
    survey.problems = []  # one image is too few to train on
    inside = np.arange(2000) % 25 < 5
    np.testing.assert_array_equal(read_back(survey)["a"], np.outer(inside, inside))


POLYGON = st.lists(st.tuples(st.floats(-9, 49), st.floats(-9, 41)), min_size=3, max_size=7).map(np.array)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@given(st.lists(st.lists(POLYGON, min_size=1, max_size=3), max_size=4))
def test_polygons_cover_the_same_pixels_as_in_the_coco_tools(objects):
    encoded = [
        coco_masks.merge(coco_masks.frPyObjects([p.ravel().tolist() for p in rings], 32, 40)) for rings in objects
    ]
    expected = np.zeros((32, 40), int)
    for value, region in sorted(enumerate(map(coco_masks.decode, encoded), 1), key=lambda item: -int(item[1].sum())):
        expected[region > 0] = value
    regions = [(value, polygon_runs(rings, 32, 40)) for value, rings in enumerate(objects, 1)]
    np.testing.assert_array_equal(paint(smaller_on_top(regions), 32, 40)[0], expected)
