"""The formats that labelling tools write."""

import dataclasses
import json
import os

import cv2
import numpy as np
import pytest
import rasterio
from rasterio import features, warp

from benchmarks import label_files as files
from benchmarks.label_files import HEIGHT, NAMES, WIDTH, WRITERS, put, scenes
from maskline.modules.data.survey.ledger import ledger_of
from maskline.modules.text_files import MAX_TEXT_BYTES
from tests.samples import assert_reads, classes_of, messages, offered, read_back, save, survey_of

ITEMS = scenes()
TRUTH = {item.name: item.mask for item in ITEMS}


def names_of(survey):
    return [name for name, _ in classes_of(survey)]


def edit(path, old, new):
    assert old in path.read_text()
    save(path, path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
def test_each_format_gives_the_same_masks_and_names(tmp_path, write):
    write(tmp_path, ITEMS)
    survey = survey_of(tmp_path)
    assert survey.layouts == [WRITERS[write]], messages(survey)
    assert names_of(survey) == list(NAMES)
    assert survey.description.pixels == np.bincount(np.ravel(list(TRUTH.values()))).tolist()
    if write is not files.labelme_folders:  # there every image is called img.png
        assert_reads(survey, TRUTH)
    assert not ledger_of(survey).accounts["files"].left_out
    assert survey_of(tmp_path, f"data.layout={WRITERS[write]}").description == survey.description


def test_masks_win_over_the_file_that_they_were_made_from_and_both_are_named(tmp_path):
    files.cvat_xml(tmp_path, ITEMS)
    for item in ITEMS:
        save(tmp_path / f"masks/{item.name}.png", item.mask)
    survey = survey_of(tmp_path)
    assert survey.layouts == ["folders"]
    assert "annotations.xml), use --set data.layout=cvat-xml" in messages(survey, "warning")
    assert survey_of(tmp_path / "annotations.xml").layouts == ["cvat-xml"]


@pytest.mark.parametrize("tool", ["cvat_xml", "via"])
def test_an_image_with_no_shape_is_a_question_where_the_tool_exports_unfinished_ones_alike(tmp_path, tool):
    getattr(files, tool)(tmp_path, [dataclasses.replace(ITEMS[0], boxes=()), *ITEMS[1:]])
    clean, unfinished = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, clean), TRUTH | {"part00": 0 * TRUTH["part00"]})
    assert_reads(survey_of(tmp_path, unfinished), {name: mask for name, mask in TRUTH.items() if name != "part00"})


def test_cvat_draws_masks_and_boxes_in_their_z_order(tmp_path):
    files.cvat_xml(tmp_path, ITEMS)
    shapes = (
        '<mask label="spot" rle="1, 2, 2, 1" left="3" top="4" width="3" height="2" z_order="1"/>'
        '<box label="spot" xtl="0" ytl="0" xbr="10" ybr="6" z_order="-1"/><points label="spot" points="1,1"/>'
    )
    edit(tmp_path / "annotations.xml", "<polygon", f"{shapes}<polygon")
    expected = TRUTH["part00"].copy()
    expected[:6, :10][expected[:6, :10] == 0] = 2
    expected[[4, 4, 5], [4, 5, 5]] = 2
    skip, drop = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, skip), {name: mask for name, mask in TRUTH.items() if name != "part00"})
    survey = survey_of(tmp_path, drop)
    assert_reads(survey, TRUTH | {"part00": expected})
    ledger = ledger_of(survey)
    assert ledger.annotations.left_out == {"it is no outline (points)": 1}
    assert ledger.pixels.left_out == {"another class lies on top": 3 * 8}


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("<annotations>", '<!DOCTYPE a [<!ENTITY e "spot">]><annotations>', "entities, which are never loaded"),
        ("<version>", "<a>" * 40, "past the limit of 32 levels"),
        ("<image ", '<track id="0"/><image ', "format for video"),
        ("</annotations>", "", "is not valid XML"),
        (f'width="{WIDTH}" height="{HEIGHT}"', f'width="{HEIGHT}" height="{WIDTH}"', "EXIF"),
        ("<polygon", '<mask label="spot" rle="1, 9" left="0" top="0" width="2" height="2"/><polygon', "don't add up"),
    ],
)
def test_a_bad_cvat_file_is_named(tmp_path, old, new, finding):
    files.cvat_xml(tmp_path, ITEMS)
    edit(tmp_path / "annotations.xml", old, new)
    assert finding in messages(survey_of(tmp_path)) and "annotations.xml" in messages(survey_of(tmp_path))


@pytest.mark.parametrize(
    ("write", "file"),
    [(files.cvat_xml, "annotations.xml"), (files.via, "via.json"), (files.run_lengths, "labels.csv")],
)
def test_a_huge_text_file_is_refused_unread(tmp_path, write, file):
    write(tmp_path, ITEMS)
    os.truncate(tmp_path / file, MAX_TEXT_BYTES + 1)  # sparse, so it takes no disk space
    assert f"{file} is past the limit of 2 GiB" in messages(survey_of(tmp_path))


def test_deep_json_is_refused_but_brackets_in_text_are_not(tmp_path):
    files.via(tmp_path, ITEMS)
    edit(tmp_path / "via.json", '"filename"', '"note": "\\"' + "[" * 99 + '", "filename"')
    assert_reads(survey_of(tmp_path), TRUTH)
    edit(tmp_path / "via.json", '"filename"', '"deep": ' + "[" * 40 + "]" * 40 + ', "filename"')
    assert "via.json is nested too deeply" in messages(survey_of(tmp_path))


def test_label_studio_predictions_and_skipped_tasks_are_no_labels(tmp_path):
    files.label_studio(tmp_path, ITEMS)
    tasks = files.studio_tasks(ITEMS)
    tasks[0]["predictions"] = tasks[0].pop("annotations")
    tasks[1]["annotations"][0]["was_cancelled"] = True
    tasks[2]["annotations"][0]["result"] = []
    put(tmp_path / "project.json", tasks)
    assert [os.path.basename(error.file) for error in survey_of(tmp_path).errors] == ["part00.png", "part01.png"]
    survey = survey_of(tmp_path, "data.missing_masks=skip")
    assert_reads(survey, {item.name: item.mask * (item.number != 2) for item in ITEMS[2:]})
    assert ledger_of(survey).annotations.left_out["it is a model's prediction"] == 2


def test_two_annotations_of_a_task_are_a_question(tmp_path):
    files.label_studio(tmp_path, ITEMS)
    tasks = files.studio_tasks(ITEMS)
    tasks[0]["annotations"].insert(0, {"completed_by": 2, "result": [], "updated_at": "2030"})
    put(tmp_path / "project.json", tasks)
    latest, first, _ = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, latest), TRUTH | {"part00": 0 * TRUTH["part00"]})
    assert_reads(survey_of(tmp_path, first), TRUTH)
    tasks[0]["annotations"][1]["ground_truth"] = True
    put(tmp_path / "project.json", tasks)
    assert_reads(survey_of(tmp_path), TRUTH)


def test_a_label_studio_brush(tmp_path):
    files.label_studio(tmp_path, ITEMS)
    # 8-bit words, and lengths of 3, 4, 8 or 16 bits. Then 41 pixels off, one given word by word, and the rest off.
    runs = [f"111{41 * 4 - 1:016b}{0:08b}", f"000{3:03b}{255:032b}", f"111{(HEIGHT * WIDTH - 42) * 4 - 1:016b}{0:08b}"]
    bits = f"{4 * HEIGHT * WIDTH:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}{''.join(runs)}0000000"
    code = [int(bits[at : at + 8], 2) for at in range(0, len(bits) - 7, 8)]
    tasks, expected = files.studio_tasks(ITEMS), TRUTH["part00"].copy()
    stroke = {"type": "brushlabels", "value": {"format": "rle", "rle": code, "brushlabels": ["spot"]}}
    tasks[0]["annotations"][0]["result"].append(stroke)
    expected[1, 1] = 2
    put(tmp_path / "project.json", tasks)
    assert_reads(survey_of(tmp_path), TRUTH | {"part00": expected})
    del code[-3:]
    put(tmp_path / "project.json", tasks)
    assert "brush stroke that is cut short" in messages(survey_of(tmp_path))


def test_properties_that_may_be_the_class_are_a_question(tmp_path):
    files.via(tmp_path, ITEMS)
    content = json.loads((tmp_path / "via.json").read_text())
    for at, region in enumerate(region for entry in content.values() for region in entry["regions"]):
        region["region_attributes"]["shift"] = ("day", "night")[at // 8]
    put(tmp_path / "via.json", {"_via_img_metadata": content})
    kind, shift, none = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, kind), TRUTH)
    assert names_of(survey_of(tmp_path, shift)) == ["background", "day", "night"]
    assert_reads(survey_of(tmp_path, none), {name: mask > 0 for name, mask in TRUTH.items()})
    assert "Did you mean kind?" in messages(survey_of(tmp_path, "data.class_field=kinds"))


@pytest.mark.parametrize("crs", [None, "EPSG:3857"])
def test_a_map_in_another_reference_system_is_drawn_as_rasterio_draws_it(tmp_path, crs):
    files.whole_map(tmp_path, ITEMS)
    angles = np.linspace(0, 2 * np.pi, 500)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    rings = [(circle * radii + files.on_map(ITEMS[4], 0.3, 16.2)).tolist() for radii in ((79.1, 9.3), (31.7, 3.1))]
    lake = {"type": "Polygon", "coordinates": rings}
    moved = {"type": "Feature", "geometry": warp.transform_geom("EPSG:32633", crs or "OGC:CRS84", lake)}
    stated = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    put(tmp_path / "survey.geojson", {"type": "FeatureCollection", "features": [moved], **stated})
    for name, mask in read_back(survey_of(tmp_path)).items():
        with rasterio.open(tmp_path / f"images/{name}.tif") as image:
            np.testing.assert_array_equal(mask, features.rasterize([lake], image.shape, transform=image.transform))


def test_map_shapes_that_can_not_be_placed_are_never_read_as_empty(tmp_path):
    files.whole_map(tmp_path / "map", ITEMS)
    edit(tmp_path / "map/survey.geojson", "32633", "32634")
    assert "lies on any image" in messages(survey_of(tmp_path / "map"))
    edit(tmp_path / "map/survey.geojson", "urn:ogc:def:crs:EPSG::32634", "our own grid")
    assert "our own grid, which is not known" in messages(survey_of(tmp_path / "map"))
    files.qupath(tmp_path / "plain", ITEMS)
    put(tmp_path / "plain/labels/part00.geojson", files.feature([(8.1, 7.1), (8.2, 7.1), (8.2, 7.2)], {}))
    assert "part00.geojson is in a map's coordinates" in messages(survey_of(tmp_path / "plain"))


def test_what_no_panoptic_segment_covers_is_ignored_where_whole_scenes_are_labelled(tmp_path):
    files.coco_panoptic(tmp_path, ITEMS)
    edit(tmp_path / "panoptic.json", '"isthing": 1', '"isthing": 0')
    assert_reads(survey_of(tmp_path), {name: np.array([255, 0, 1])[mask] for name, mask in TRUTH.items()})
    edit(tmp_path / "panoptic.json", '"id": 300', '"id": 301')
    assert "part00.png has the segment 300" in messages(survey_of(tmp_path))


def test_a_label_in_another_letter_case_is_the_same_class(tmp_path):
    files.run_lengths(tmp_path, ITEMS)
    edit(tmp_path / "labels.csv", "crack", "CRACK")
    survey = survey_of(tmp_path)
    assert names_of(survey) == list(NAMES) and "crack and CRACK" in messages(survey, "warning")
    assert_reads(survey, TRUTH)


def test_runs_along_the_rows_are_noticed(tmp_path):
    files.put_images(tmp_path / "images", ITEMS)
    rows = [
        f"{item.name};{3 * value};" + " ".join(f"{y * WIDTH + left + 1} {right - left}" for y in range(top, bottom))
        for item in ITEMS[1:]
        for value, left, top, right, bottom in item.boxes
    ]
    save(tmp_path / "labels.csv", "\r\n".join(["Week 12", "", "ID;Class;RLE", *rows]).encode("utf-16"))
    text = messages(survey_of(tmp_path))
    assert "--set data.run_order=rows" in text and "part00.png has no mask" in text
    survey = survey_of(tmp_path / "labels.csv", "data.run_order=rows", "data.missing_masks=empty")
    assert_reads(survey, TRUTH | {"part00": 0 * TRUTH["part00"]})
    assert classes_of(survey) == [("background", 0), ("3", 3), ("6", 6)]


@pytest.mark.parametrize(
    ("image", "mask", "names"),
    [
        ("images/{name}.png", "masks/{name}_{label}_mask.png", NAMES),
        ("images/{name}.png", "masks/{name}/{label}.png", NAMES),
        ("{name}/images/{name}.png", "{name}/masks/{label}.png", NAMES),
        ("images/{name}.png", "{label}/{name}.png", NAMES),
        ("{name}/images/{name}.png", "{name}/masks/cell{name}{value}.png", ("background", "foreground")),
    ],
)
def test_a_mask_file_for_each_class_or_object(tmp_path, image, mask, names):
    for item in ITEMS:
        save(tmp_path / image.format(name=item.name), item.image)
        for value in (1, 2):
            path = mask.format(name=item.name, label=NAMES[value], value=value)
            save(tmp_path / path, np.uint8(255) * (item.mask == value))
    survey = survey_of(tmp_path)
    assert names_of(survey) == list(names)
    assert_reads(survey, {name: np.minimum(mask, len(names) - 1) for name, mask in TRUTH.items()})


def test_numbered_mask_files_are_a_question(tmp_path):
    files.put_images(tmp_path, ITEMS)
    for item in ITEMS:
        for value, ending in ((1, ""), (2, "_1")):
            save(tmp_path / f"{item.name}_mask{ending}.png", np.uint8(255) * (item.mask == value))
    objects, one_class, classes = offered(survey_of(tmp_path))
    for setting in (objects, one_class):
        assert_reads(survey_of(tmp_path, setting), {name: mask > 0 for name, mask in TRUTH.items()})
    assert_reads(survey_of(tmp_path, classes), TRUTH)


def test_nested_class_masks_are_merged_only_when_asked_and_the_overlap_is_counted(tmp_path):
    items = [files.Scene(at, ((1, 4, 4, 30, 28), (2, 8, 8, 12 + at, 12))) for at in range(8)]
    files.class_masks(tmp_path, items)
    for item in items:
        save(tmp_path / f"masks/crack/{item.name}.png", np.uint8(255) * (item.mask > 0))
    survey = survey_of(tmp_path, offered(survey_of(tmp_path))[-1])
    assert_reads(survey, {item.name: item.mask for item in items})
    assert f"Classes overlap on {survey.description.pixels[2]} pixels" in "".join(survey.inferences)


def test_thin_yolo_outlines_have_the_pixels_that_opencv_fills(tmp_path):
    files.put_images(tmp_path / "images", ITEMS)
    truth = {}
    for item in ITEMS:
        points = np.array([(3, 2), (20 + item.number, 29), (21 + item.number, 29), (4, 2)])
        save(
            tmp_path / f"labels/{item.name}.txt", "0 " + " ".join(map(str, ((points + 0.4) / (WIDTH, HEIGHT)).ravel()))
        )
        truth[item.name] = cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [points.astype(np.int32)], 1)
    assert_reads(survey_of(tmp_path), truth)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_an_empty_yolo_file_is_a_clean_image_however_it_was_saved(tmp_path, caplog, encoding):
    files.put_images(tmp_path / "images", ITEMS)
    for item in ITEMS:
        save(tmp_path / f"labels/{item.name}.txt", "0 0 0 1 0 1 1 0 1")
    (tmp_path / f"labels/{ITEMS[0].name}.txt").write_bytes("".encode(encoding))
    assert_reads(survey_of(tmp_path), {item.name: np.full((HEIGHT, WIDTH), item is not ITEMS[0]) for item in ITEMS})
    assert not caplog.records
