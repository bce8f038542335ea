"""The files of objects, as other programs read them."""

import json

import numpy as np
import pytest
import tifffile
from rasterio import features

from maskline.modules.data.decoding.scales import Scale, scale_of
from maskline.modules.data.layouts.imagej_rois import Rois
from maskline.modules.inference.batch.image_writers import of_numbers, read_stamp, write_tiff
from maskline.modules.inference.batch.outline_writers import write_geojson, write_rois
from maskline.modules.tasks.decoding import MaskBuilder
from tests.exports import card_for
from tests.objects import awkward_regions


@pytest.fixture
def drawn():
    builder, inside = MaskBuilder(card_for(), with_regions=True), awkward_regions() > 0
    for band in np.array_split(np.stack([~inside, inside]).astype(np.float32), 3, axis=1):
        builder.add(band)
    return builder


def test_regions_are_numbered_from_the_largest(drawn):
    np.testing.assert_array_equal(np.concatenate(list(drawn.numbers())), awkward_regions())


def test_rois_hold_exactly_the_pixels(tmp_path, drawn):
    write_rois(path := tmp_path / "a.zip", drawn.patches(), ["none", "../cell"], "stamp")
    np.testing.assert_array_equal(
        Rois(str(path)).read(*awkward_regions().shape).shapes.numbered()[0], awkward_regions()
    )
    assert read_stamp(path) == "stamp"


def test_geojson_has_each_regions_pixels_id_and_measurements(tmp_path, drawn):
    numbers = awkward_regions()
    found = zip(drawn.regions(lambda top, bottom: 7 * numbers[top:bottom, :, None]), drawn.patches(), strict=True)
    write_geojson(path := tmp_path / "a.geojson", found, tmp_path / "a.png", "stamp", (0.5, "um"), are_objects=True)
    listed = json.loads(path.read_text())["features"]
    outlines = [(item["geometry"], item["properties"]["id"]) for item in listed]
    np.testing.assert_array_equal(features.rasterize(outlines, numbers.shape), numbers)
    about = listed[1]["properties"]
    assert (about["objectType"], about["classification"]) == ("detection", {"name": "light"})
    assert (about["measurements"]["mean_intensity"], about["measurements"]["real_area"]) == (14, about["area"] / 4)


@pytest.mark.parametrize("count", [3, 70_000])
def test_a_tiff_of_objects_keeps_its_scale(tmp_path, count):
    numbers, scale = np.arange(150 * 500).reshape(150, 500) % (count + 1), Scale(0.25, 0.5, "um")
    write_tiff(path := tmp_path / "a.tif", of_numbers(numbers.shape, np.split(numbers, 3), count), "a:b", (), scale)
    np.testing.assert_array_equal(tifffile.imread(path), numbers)
    assert (scale_of(path, None), read_stamp(path, whole=True)) == (scale, "a:b")
