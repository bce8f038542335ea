"""Which labels are read as objects, and which objects those are."""

import json

import numpy as np
import pytest
from roifile import ROI_TYPE, ImagejRoi, roiwrite

from maskline.modules.data.labels.objects import classes_of, depths_of, numbers_of
from maskline.modules.data.records import RecordMaker, decode_mask
from maskline.modules.data.survey.objects import census_of
from scripts.object_data import draw_cells
from tests.samples import command, messages, offered, photo, random_for, save, survey_of

SIZE = (96, 112)
# left, top, right, bottom. The first two touch, and the third lies on the fourth.
BOXES = [(10, 10, 30, 40), (30, 10, 60, 40), (70, 60, 80, 70), (60, 50, 100, 90)]


def write(root, masks, name="masks/{}.png"):
    for number, mask in enumerate(masks):
        save(root / f"images/{number}.png", photo(number, mask.shape))
        save(root / name.format(number), mask)


def objects_read(survey):
    survey.require_sound()
    samples = sorted(survey.samples, key=lambda sample: int(sample.pair.name.split("/")[-1].split(".")[0]))
    return [RecordMaker.of(survey).read_objects(sample)[2].numbers for sample in samples]


def assert_same_objects(found, expected):
    pairs = np.unique(np.stack([found.ravel(), expected.ravel()]), axis=1)
    assert pairs.shape[1] == len(np.unique(found)) == len(np.unique(expected))
    np.testing.assert_array_equal(found > 0, expected > 0)


def with_gaps(seed):
    """As napari leaves them, after objects were deleted."""
    numbers = draw_cells(seed)[1]
    return np.append(0, random_for(seed).permutation(60) + 1).astype(np.uint8)[numbers]


def crowded(seed, side=3):
    """Squares that touch: more than a byte can number, or than a tally keeps."""
    count = (SIZE[0] - 6) // side, (SIZE[1] - 4 - side * seed) // side
    numbers = np.kron(1 + random_for(seed).permutation(np.prod(count)).reshape(count), np.ones((side, side)))
    return np.pad(numbers, [(0, whole - part) for whole, part in zip(SIZE, numbers.shape, strict=True)]).astype(
        np.uint16
    )


@pytest.mark.parametrize("draw", [lambda seed: draw_cells(seed)[1], with_gaps, crowded, lambda seed: crowded(seed, 2)])
def test_numbered_masks_need_no_setting(tmp_path, draw):
    write(tmp_path, masks := [draw(seed) for seed in range(8)], "masks/{}_masks.png")
    survey = survey_of(tmp_path, "data.near_duplicates=separate")
    assert (survey.require_sound().task, len(survey.description.classes)) == ("objects", 2)
    assert survey.description.pixels[1] == sum(map(np.count_nonzero, masks))
    for found, mask in zip(objects_read(survey), masks, strict=True):
        assert_same_objects(found, mask)
    assert census_of(survey).count == sum(len(np.unique(mask)) - 1 for mask in masks)


@pytest.mark.parametrize("setting", ["data.objects=false", "data.binary=true"])
def test_numbered_masks_can_be_read_as_one_class(tmp_path, setting):
    write(tmp_path, [draw_cells(seed)[1] for seed in range(8)])
    data = survey_of(tmp_path, setting).require_sound()
    assert (data.task, data.class_names) == ("classes", ["background", "foreground"])


def test_classes_that_are_one_region_each_are_not_taken_for_objects(tmp_path):
    def spine(seed):
        mask = np.zeros(SIZE, np.uint8)
        for value in range(1, 7 + seed % 4):
            mask[10 * value - 8 : 10 * value, seed : seed + 8 * value] = value
        return mask

    write(tmp_path, map(spine, range(8)))
    assert offered(survey_of(tmp_path)) == ["data.objects=true", "data.binary=true", "data.binary=false"]
    assert survey_of(tmp_path, "data.objects=true").require_sound().task == "objects"
    assert len(survey_of(tmp_path, "data.binary=false").require_sound().classes) == 10


@pytest.mark.parametrize("value", [1, 255])
def test_a_set_that_mixes_numbered_masks_with_masks_of_classes_gets_a_question(tmp_path, value):
    masks = [draw_cells(seed)[1] for seed in range(10)]
    write(tmp_path, [*masks[:7], *((mask > 0).astype(np.uint16) * value for mask in masks[7:])])
    survey = survey_of(tmp_path)
    assert "images/7.png, images/8.png, images/9.png" in messages(survey)
    assert offered(survey) == ["data.objects=true", "data.objects=false"]
    found = objects_read(survey_of(tmp_path, "data.objects=true"))
    assert_same_objects(found[0], masks[0])
    assert 1 < found[9].max() < masks[9].max()


def test_each_region_of_a_mask_of_classes_is_an_object(tmp_path):
    mask = np.zeros(SIZE, np.uint8)
    mask[5:20, 5:20], mask[5:20, 30:50], mask[20:40, 30:50], mask[60:, 60:] = 1, 1, 2, 2
    write(tmp_path, [np.roll(mask, seed, 1)[:, : SIZE[1] - seed] for seed in range(5)])
    assert survey_of(tmp_path).require_sound().task == "classes"
    mask[60:, 60:] = 0
    write(tmp_path, [np.roll(mask, seed, 1) for seed in range(5)])
    census = census_of(survey_of(tmp_path, "data.objects=true"))
    assert (census.by_class, census.in_an_image) == ({"class_1": 10, "class_2": 5}, (3, 3, 3))


@pytest.mark.parametrize("membrane", [0, 255])
def test_cells_between_membranes_are_the_objects_though_they_fill_the_image(tmp_path, membrane):
    rows, columns = np.indices(SIZE)
    lines = [((rows + seed + 3) % 30 < 2) | ((columns + 9) % 30 < 2) for seed in range(5)]
    write(tmp_path, [np.where(on, membrane, 255 - membrane).astype(np.uint8) for on in lines])
    survey = survey_of(tmp_path, "data.objects=true")
    assert survey.description.classes[survey.description.background].value == membrane
    assert census_of(survey).in_an_image == (16, 16, 16)


def corners(box):
    left, top, right, bottom = box
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def as_coco(root, boxes):
    images = [{"id": at, "file_name": f"images/{at}.png"} for at in range(5)]
    shapes = [
        {"image_id": at, "category_id": 1, "segmentation": [np.ravel(corners(box)).tolist()]}
        for at in range(5)
        for box in boxes
    ]
    content = {"images": images, "annotations": shapes, "categories": [{"id": 1, "name": "cell"}]}
    save(root / "labels.json", json.dumps(content))


def as_yolo(root, boxes):
    lines = [" ".join(map(str, [0, *np.ravel(np.divide(corners(box), SIZE[::-1]))])) for box in boxes]
    for at in range(5):
        save(root / f"labels/{at}.txt", "\n".join(lines))


def as_labelme(root, boxes):
    shapes = [{"label": "cell", "points": corners(box)} for box in boxes[::-1]]
    for at in range(5):
        save(root / f"images/{at}.json", json.dumps({"shapes": shapes, "imagePath": f"{at}.png"}))


def as_cvat(root, boxes):
    shapes = "".join('<box label="cell" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*box) for box in boxes[::-1])
    images = "".join(f'<image name="images/{at}.png">{shapes}</image>' for at in range(5))
    save(root / "annotations.xml", f"<annotations>{images}</annotations>")


def as_rois(root, boxes):
    for at, name in enumerate(["images/{}.zip", "images/{}_rois.zip", "images/{}_RoiSet.ZIP"] + ["images/{}.zip"] * 2):
        roiwrite(root / name.format(at), [ImagejRoi.frompoints(corners(box), name=str(box)) for box in boxes], mode="w")


@pytest.mark.parametrize("write_shapes", [as_coco, as_yolo, as_labelme, as_cvat, as_rois])
def test_each_shape_is_an_object(tmp_path, write_shapes):
    for at in range(5):
        save(tmp_path / f"images/{at}.png", photo(at, SIZE))
    write_shapes(tmp_path, BOXES)
    assert survey_of(tmp_path).require_sound().task == "classes"
    survey = survey_of(tmp_path, "data.objects=true")
    census, numbers = census_of(survey), objects_read(survey)[0]
    assert (census.count, census.covered) == (20, 10 if write_shapes is as_labelme else 5)  # its outlines are inside
    assert sorted(np.bincount(numbers.ravel())[1:]) == pytest.approx([100, 600, 900, 1500], rel=0.22)

    write_shapes(tmp_path, [(10, 10, 40, 40), (40, 10, 60, 40), *BOXES[2:]])  # the same mask of classes
    assert survey_of(tmp_path, "data.objects=true").description.digest != survey.description.digest


def test_a_roi_that_encloses_nothing_is_refused(tmp_path):
    for at in range(5):
        save(tmp_path / f"images/{at}.png", photo(at, SIZE))
    as_rois(tmp_path, BOXES)
    roiwrite(tmp_path / "images/0.zip", [ImagejRoi(roitype=ROI_TYPE.LINE, name="ruler", x2=9, y2=9)], mode="w")
    save(tmp_path / "images/3.zip", b"cut short")
    text = messages(survey_of(tmp_path))
    assert "0.zip has the ROI 'ruler'" in text and "3.zip can't be read" in text


def test_a_record_holds_the_classes_and_the_objects(tmp_path):
    write(tmp_path, masks := [crowded(seed) for seed in range(5)])
    survey = survey_of(tmp_path, "data.near_duplicates=separate")
    maker, sample = RecordMaker.of(survey), min(survey.samples, key=lambda sample: sample.pair.name)
    labels = decode_mask(maker.record_of(sample, *maker.read_labels(sample))["mask"][0])
    np.testing.assert_array_equal(classes_of(labels), masks[0] > 0)
    np.testing.assert_array_equal(numbers_of(labels), masks[0])


def test_depth_falls_towards_a_neighbour_but_not_towards_the_images_edge():
    depths = depths_of(np.array([[1, 1, 1, 2, 2, 2, 0]] * 3))
    np.testing.assert_allclose(depths[1], [1, 0.6, 0.2, 1 / 3, 1, 1 / 3, 0], atol=1e-6)


def test_check_shows_the_objects(tmp_path):
    write(tmp_path / "data", masks := [draw_cells(seed)[1] for seed in range(8)])
    done = command("check", "data", "--preview", "sheet.png", cwd=tmp_path)
    assert f"Objects: {sum(len(np.unique(mask)) - 1 for mask in masks)}." in done.stdout
    assert "pixels across" in done.stdout and (tmp_path / "sheet.png").exists()
