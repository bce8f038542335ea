"""What the data holds against a reading of it: places, left-over files, other spellings and tables."""

import json
import shlex
import shutil
from urllib.parse import quote

import numpy as np
import pytest
import rasterio
import tifffile
from rasterio.control import GroundControlPoint

from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.decoding.maps import crs_named, geo_tags_for, placement_of
from maskline.modules.data.decoding.scales import pixel_size_of
from tests.samples import (
    assert_reads,
    classes_of,
    messages,
    offered,
    photo,
    read_back,
    save,
    shapes,
    survey_of,
    write_pairs,
)

GRID = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)
BOX = [[4, 4], [24, 4], [24, 20], [4, 20]]


def save_on_map(path, pixels, driver="GTiff", crs="EPSG:32633", **place):
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", driver, *bands.shape[::-1], crs, dtype="uint8", **place) as file:
        file.write(bands)
    return path


@pytest.mark.parametrize("shift", [0, 10])
def test_a_mask_must_lie_where_its_image_does(tmp_path, shift):
    for at in range(4):
        save_on_map(tmp_path / f"images/{at}.tif", photo(at), transform=GRID)
        save_on_map(tmp_path / f"masks/{at}.tif", shapes(at), transform=GRID * rasterio.Affine.translation(shift, 0))
    assert ("lies up to 10 pixels away" in messages(survey_of(tmp_path))) == bool(shift)


def test_control_points_and_world_files_give_a_place_that_a_tiff_can_keep(tmp_path):
    points = [GroundControlPoint(y, x, *(GRID * (x, y))) for x, y in ((0, 0), (30, 0), (0, 30))]
    save(tmp_path / "a.pgw", "0.5\n0\n0\n-0.5\n500000.25\n3999999.75\n")
    for image in (save_on_map(tmp_path / "b.tif", photo(0), gcps=points), save(tmp_path / "a.png", photo(0))):
        tifffile.imwrite(tmp_path / "mask.tif", shapes(0), extratags=geo_tags_for(str(image)))
        place = placement_of(str(tmp_path / "mask.tif"))
        np.testing.assert_allclose(place.on_map(np.array([[10.0, 4]])), [[500_005, 3_999_998]], rtol=0, atol=1e-3)
        np.testing.assert_allclose(place.in_pixels(np.array([[500_005.25, 3_999_998]]), None), [[10.5, 4]], atol=1e-3)


def test_a_map_whose_metres_are_not_true_gives_no_units(tmp_path):
    sizes = [
        pixel_size_of(save_on_map(tmp_path / "a.tif", photo(0), crs=crs, transform=GRID), None)
        for crs in ("EPSG:32633", "EPSG:3395")
    ]
    assert sizes == [(0.5, "m"), None]


def test_a_models_pixel_size_yields_to_a_files_own(tmp_path):
    on_map, plain = save_on_map(tmp_path / "a.tif", photo(0), transform=GRID), save(tmp_path / "a.png", photo(0))
    assert [pixel_size_of(file, None, "2mm") for file in (on_map, plain)] == [(0.5, "m"), (2, "mm")]


def test_a_compound_reference_system_is_known_by_its_horizontal_part():
    assert crs_named("urn:ogc:def:crs,crs:EPSG::25832,crs:EPSG::7837").to_epsg() == 25832


@pytest.mark.parametrize(
    "shown", [{"photometric": "miniswhite"}, {"colormap": np.outer([0, 256, 0], range(256)).astype("u2")}]
)
def test_imagejs_lookup_table_changes_no_pixel(tmp_path, shown):
    tifffile.imwrite(tmp_path / "a.tif", photo(0)[..., 0], description="ImageJ=1.54f\n", metadata=None, **shown)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").pixels, photo(0)[..., :1])


def test_transparency_is_nodata_but_a_fourth_band_is_not(tmp_path):
    cut_out, band = (np.dstack([photo(0), alpha]) for alpha in (255 * shapes(0), photo(1)[..., 0]))
    np.testing.assert_array_equal(read_image(save(tmp_path / "a.png", cut_out)).missing, shapes(0) == 0)
    assert read_image(save(tmp_path / "b.png", band)).missing is None


def test_an_unread_file_that_names_the_images_gets_a_question(tmp_path):
    truth = write_pairs(tmp_path)
    save(tmp_path / "notes.txt", "Nothing about any image.")
    save(tmp_path / "my folds.yaml", json.dumps({"a": list(truth)[:5], "b": list(truth)[5:]}))
    (answer,) = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, answer), truth)


def test_csv_files_list_the_splits(tmp_path):
    names = list(write_pairs(tmp_path))
    save(tmp_path / "train.csv", "\n".join(["Our parts", "camera;name", *(f"1;{name}" for name in names[:5])]))
    save(tmp_path / "test.csv", "\n".join(names[5:]))
    survey = survey_of(tmp_path)
    assert survey.require_sound().splits["test"] == 3 and "lists" not in messages(survey, "warning")
    assert sum(sample.pair.split == "train" for sample in survey.samples) == 5


def test_no_image_is_taken_as_clean_beside_a_mask_with_no_image(tmp_path):
    name, *_ = write_pairs(tmp_path)
    (tmp_path / f"masks/{name}.png").rename(tmp_path / "masks/other.png")
    assert f"{name}.png would be taken as clean" in messages(survey_of(tmp_path, "data.missing_masks=empty"))
    assert len(read_back(survey_of(tmp_path, "data.missing_masks=empty", "data.exclude=other.png"))) == 8


def test_a_file_is_not_its_own_mask(tmp_path):
    name, *_ = write_pairs(tmp_path)
    shutil.copy(tmp_path / f"masks/{name}.png", tmp_path / "images")
    assert "is a copy of it" in messages(survey_of(tmp_path))


def test_labelme_files_that_are_named_for_another_image_get_a_question(tmp_path):
    for at in range(4):
        save(tmp_path / f"images/{at}.png", photo(at))
        shape = {"label": "crack", "points": np.add(BOX, at).tolist()}
        save(tmp_path / f"labels/{at}.json", json.dumps({"shapes": [shape], "imagePath": f"{(at + 1) % 4}.png"}))
    corners = [
        np.argwhere(read_back(survey_of(tmp_path, answer))["1"]).min() for answer in offered(survey_of(tmp_path))
    ]
    assert corners == [5, 4]


@pytest.mark.parametrize("values", [((0, 127, 255), (0, 128, 255)), ((0, 255), (0, 65535))])
def test_two_values_that_no_mask_has_together_may_be_one_class(tmp_path, values):
    truth = write_pairs(tmp_path, values[0]) | write_pairs(tmp_path, values[1], prefix="other")
    as_one, as_two = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, as_one), truth)
    assert len(classes_of(survey_of(tmp_path, as_two))) == len(values[0]) + 1


def test_escapes_in_a_masks_name_are_undone(tmp_path):
    truth = write_pairs(tmp_path, prefix="pièce n")
    for mask in list((tmp_path / "masks").iterdir()):
        mask.rename(mask.with_name(quote(mask.name).replace("%20", "+")))
    assert_reads(survey_of(tmp_path), truth)


@pytest.mark.parametrize("layout", ["labelme", "class-masks"])
def test_escapes_are_undone_in_other_layouts_too(tmp_path, layout):
    for at in range(4):
        save(tmp_path / f"images/pièce {at}.png", photo(at))
        if layout == "labelme":
            content = {"shapes": [{"label": "crack", "points": np.array(BOX).tolist()}]}
            save(tmp_path / f"images/{quote(f'pièce {at}')}.json", json.dumps(content))
            continue
        for name, rows in (("crack", np.s_[:8]), ("dent", np.s_[20:])):
            (mask := np.zeros_like(shapes(at)))[rows] = 255
            save(tmp_path / f"masks/{quote(f'pièce {at}')}_{name}.png", mask)
    survey = survey_of(tmp_path)
    assert not survey.errors and len(survey.samples) == 4 and "crack" in survey.description.class_names


def test_label_studios_renamed_uploads_and_closed_vectors_are_read(tmp_path):
    value = {"vertices": [{"x": x * 2.5, "y": y * 3.125} for x, y in BOX], "closed": True, "vectorlabels": ["crack"]}
    done = [{"result": [{"type": "vectorlabels", "value": value}]}]
    tasks = [{"data": {"image": f"/data/upload/1/0123abcd-part_{at}.png"}, "annotations": done} for at in range(4)]
    save(tmp_path / "export.json", json.dumps(tasks))
    for at in range(4):
        save(tmp_path / f"part ({at}).png", photo(at))
    assert [mask.sum() for mask in read_back(survey_of(tmp_path)).values()] == [320] * 4


def test_masks_with_more_words_get_settings_that_work(tmp_path):
    for at in range(4):
        save(tmp_path / f"part{at}.png", photo(at))
        save(tmp_path / f"part{at}_Simple Classes.png", shapes(at))
    (line,) = messages(survey_of(tmp_path)).split("\n")[1:]
    assert_reads(survey_of(tmp_path, shlex.split(line)[-1]), {f"part{at}": shapes(at) for at in range(4)})


def test_each_sample_may_have_a_folder_with_a_mask_for_each_class(tmp_path):
    for at in range(4):
        save(tmp_path / f"s{at}/s{at}_RAW.png", photo(at))
        for value, name in ((1, "CRACK"), (2, "SPOT")):
            save(tmp_path / f"s{at}/s{at}_{name}.png", (shapes(at, 3) == value) * np.uint8(255))
    assert_reads(survey := survey_of(tmp_path), {f"s{at}_RAW": shapes(at, 3) for at in range(4)})
    assert [name for name, _ in classes_of(survey)] == ["background", "crack", "spot"]


def test_qupaths_children_regions_and_starred_classes(tmp_path):
    def feature(name, low, high, *children):
        geometry = {"type": "Polygon", "coordinates": [[[low, low], [high, low], [high, high], [low, high]]]}
        about = {"objectType": "annotation", "classification": {"name": name}, "childObjects": children}
        return {"type": "Feature", "geometry": geometry, "properties": about}

    truth = np.full((32, 40), 255, np.uint8)
    truth[:20, :20], truth[4:24, 4:24], truth[6:8, 6:8] = 0, 1, 255
    for at in range(4):
        save(tmp_path / f"{at}.png", photo(at))
        save(
            tmp_path / f"{at}.geojson",
            json.dumps([feature("Region*", 0, 20, feature("Tumor", 4, 24, feature("Fold*", 6, 8)))]),
        )
    assert_reads(survey_of(tmp_path), {str(at): truth for at in range(4)})


def test_a_table_overrules_cityscapes_names(tmp_path):
    for at in range(4):
        save(tmp_path / f"leftImg8bit/train/line/{at}_leftImg8bit.png", photo(at))
        save(tmp_path / f"gtFine/train/line/{at}_gtFine_labelIds.png", 7 * shapes(at))
    save(tmp_path / "classes.csv", "id,name\n0,background\n7,crack\n")
    assert classes_of(survey_of(tmp_path)) == [("background", 0), ("crack", 7)]


@pytest.mark.parametrize(("count", "names"), [(2, ["photo", "date"]), (3, ["name", "photo", "date"])])
def test_yolos_labels_show_whether_name_is_a_class(tmp_path, count, names):
    for at in range(12):
        save(tmp_path / f"images/{at}.png", photo(at))
        save(tmp_path / f"labels/{at}.txt", f"{at % count} 0.1 0.1 0.8 0.1 0.8 0.8")
    save(tmp_path / "classes.txt", "name\nphoto\ndate")
    assert [name for name, _ in classes_of(survey_of(tmp_path))][1:] == names


def test_datumaros_table_names_the_colours(tmp_path):
    write_pairs(tmp_path, colours := [(0, 0, 0), (48, 112, 32)])
    save(
        tmp_path / "dataset_meta.json",
        json.dumps({"label_map": {0: "background", 1: "crack"}, "segmentation_colors": colours}),
    )
    assert [name for name, _ in classes_of(survey_of(tmp_path))] == ["background", "crack"]


def test_a_name_that_label_studio_cut_short_is_found_unless_two_fit(tmp_path):
    names = [f"part ({at}) {'from the line ' * 7}.png" for at in range(4)]
    stored = [f"part_{at}_{'from_the_line_' * 7}"[:70] + "_aB3dE9z.png" for at in range(4)]
    value = {"points": [[x * 2.5, y * 3.125] for x, y in BOX], "polygonlabels": ["crack"]}
    done = [{"result": [{"type": "polygonlabels", "value": value}]}]
    tasks = [{"data": {"image": f"/data/upload/1/0123abcd-{name}"}, "annotations": done} for name in stored]
    save(tmp_path / "export.json", json.dumps(tasks))
    for at, name in enumerate(names):
        save(tmp_path / name, photo(at))
    assert [mask.sum() for mask in read_back(survey_of(tmp_path)).values()] == [320] * 4
    save(tmp_path / names[0].replace(".png", "again.png"), photo(9))
    assert "fits more than one file" in messages(survey_of(tmp_path))
