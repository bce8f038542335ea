import base64
import json
import os
import shlex

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from tests.samples import (
    assert_reads,
    classes_of,
    in_values,
    messages,
    offered,
    photo,
    read_back,
    save,
    shapes,
    survey_of,
    with_palette,
    write_pairs,
)


def write(root, image, mask, values=(0, 255), numbers=range(4), key=""):
    """Takes path templates with {} for the number. Returns the class indices by the image's stem."""
    truth = {}
    for number in numbers:
        indices = shapes((key, number), len(values))
        path = save(root / image.format(number), photo((key, number)))
        truth[path.stem] = indices if mask else np.zeros_like(indices)
        if mask:
            save(root / mask.format(number), in_values(indices, values))
    return truth


def splits_of(survey):
    return {os.path.basename(sample.pair.image): sample.split for sample in survey.samples}


def surveyed(root, layout, *settings):
    survey = survey_of(root, *settings)
    assert survey.layouts == [layout], messages(survey)
    return survey


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("wrapper/Img/{}.jpg", "wrapper/Ground Truth/{}_gt.png"),
        ("img_dir/{}.jpg", "ann_dir/{}.png"),
        ("Seq_Raw/{}.png", "Seq_Labeled/{}_L.png"),
        ("{}.jpg", "masks/{}.png"),
        ("eyes/{}.jpg", "vessels/{}.png"),
        ("images/{0}/a{0}.jpg", "labels/{0}/a{0}.png"),
        ("case{0}/images/a{0}.png", "case{0}/masks/a{0}.png"),
        ("ISIC_Task1-2_Training_Input/{}.jpg", "ISIC_Task1_Training_GroundTruth/{}_segmentation.png"),
    ],
)
def test_parallel_folders(tmp_path, image, mask):
    truth = write(tmp_path, image, mask)
    assert_reads(surveyed(tmp_path, "folders"), truth)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("S/images/", "S/masks/"),
        ("images/S/", "annotations/S/"),
        ("S/", "Sannot/"),
        ("S_images/", "S_labels/"),
    ],
)
def test_split_folders_whose_files_share_names(tmp_path, image, mask):
    for split in ("train", "val", "test"):
        write(tmp_path, image.replace("S", split) + "{}.jpg", mask.replace("S", split) + "{}.png", key=split)
    survey = surveyed(tmp_path, "folders")
    assert survey.require_sound().splits == {"train": 4, "validation": 4, "test": 4}
    for sample in survey.samples:
        assert sample.split[:3] in sample.pair.name and sample.split[:3] in sample.pair.mask.path[len(str(tmp_path)) :]


def test_a_folder_whose_masks_are_missing_never_borrows_those_of_another(tmp_path):
    write(tmp_path, "images/a/{}.jpg", "masks/a/{}.png", key="a")
    write(tmp_path, "images/b/{}.jpg", None, key="b")
    assert sorted(problem.file for problem in survey_of(tmp_path).errors) == [
        f"{tmp_path}/images/b/{n}.jpg" for n in range(4)
    ]


def test_lists_beside_parallel_folders_give_the_splits(tmp_path):
    write_pairs(tmp_path)
    save(
        tmp_path / "train.txt",
        "\r\n".join(f"images\\PART{number}.png" for number in range(6)).encode("utf-16"),
    )
    save(tmp_path / "test.txt", "part6\n\npart7.png masks/part7.png\n")
    assert {name for name, split in splits_of(survey_of(tmp_path)).items() if split == "test"} == {
        "part6.png",
        "part7.png",
    }


@pytest.mark.parametrize("other", ["1st_manual", "vessels"])
def test_two_folders_that_could_be_the_labels_are_a_question(tmp_path, other):
    truth = {}
    for split, numbers in (("training", range(4)), ("test", range(4, 6))):
        truth |= write(tmp_path, split + "/images/{}.png", f"{split}/{other}/{{}}.gif", numbers=numbers)
        for number in numbers:
            save(tmp_path / f"{split}/mask/{number}_mask.gif", np.pad(np.full((28, 36), 255, np.uint8), 2))
    text = messages(survey_of(tmp_path))
    assert "--set data.masks=mask" in text and f"--set data.masks={other}" in text
    assert_reads(survey_of(tmp_path, f"data.masks={other}"), truth)


def test_an_image_with_no_mask_is_named_with_the_settings(tmp_path):
    truth = write_pairs(tmp_path)
    save(tmp_path / "masks/part0.png", truth["part0"] * 0)
    (tmp_path / "masks/part1.png").unlink()
    text = messages(survey_of(tmp_path))
    assert "part1.png has no mask" in text and "data.missing_masks=empty" in text
    truth["part0"] = truth["part1"] = truth["part0"] * 0
    assert_reads(survey_of(tmp_path, "data.missing_masks=empty"), truth)
    assert "part1" not in read_back(survey_of(tmp_path, "data.missing_masks=skip"))


def test_litter_and_odd_paths_change_nothing_and_no_file_is_changed(tmp_path):
    write_pairs(tmp_path / "plain")
    odd = tmp_path / "my data [1] *é"
    write_pairs(odd)
    litter = [
        ".DS_Store",
        "images/._part0.png",
        "__MACOSX/images/part0.png",
        "masks/Thumbs.db",
        "images/part0.mat",
    ]
    for name in (*litter, "masks/.ipynb_checkpoints/part0-checkpoint.png"):
        save(odd / name, b"litter")
    (odd / "masks/part3.png").rename(odd / "masks/PART3.PNG")
    (odd / "images/loop").symlink_to(odd)

    def state():
        return {
            os.path.join(f, n): os.stat(os.path.join(f, n)).st_mtime_ns for f, _, names in os.walk(odd) for n in names
        }

    before = state()
    assert survey_of(odd).require_sound() == survey_of(tmp_path / "plain").require_sound()
    assert state() == before


def test_deep_nesting_is_refused(tmp_path):
    write_pairs(tmp_path.joinpath(*"d" * 40))
    assert "limit of 32 folders" in messages(survey_of(tmp_path))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.jpg", "{}.png"),
        ("a/{}.png", "a/{}_mask.png"),
        ("{}.png", "{}.tif"),
        ("images/{}_sat.jpg", "images/{}_mask.png"),
    ],
)
def test_masks_beside_their_images(tmp_path, image, mask):
    truth = write(tmp_path, image, mask)
    assert_reads(surveyed(tmp_path, "beside"), truth)


def test_two_annotators_beside_the_images_are_a_question_whose_answers_work(tmp_path):
    write(tmp_path, "eye{}.jpg", "eye{}_1stHO.png", key="first")
    truth = write(tmp_path, "eye{}.jpg", "eye{}_2ndHO.png", key="second")
    first, second = (shlex.split(line)[-1] for line in survey_of(tmp_path).errors[0].fix.splitlines())
    assert "1stHO" in first
    assert_reads(survey_of(tmp_path, second), truth)


def test_folders_and_pairing_can_be_stated(tmp_path):
    truth = write(tmp_path, "labels/cam{}x.png", "photos/n{}.png")
    stated = [
        "data.images=labels",
        f"data.masks={tmp_path}/photos",
        r"data.image_pattern=cam(\d+)",
        r"data.mask_pattern=n(\d+)",
    ]
    assert "has no pairs" in messages(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, *stated), truth)
    assert "Did you mean photos?" in messages(survey_of(tmp_path, "data.masks=fotos"))


def test_oxford_pets(tmp_path):
    truth = write(tmp_path, "images/cat_{}.jpg", "annotations/trimaps/cat_{}.png", (2, 1, 3), range(6))
    save(tmp_path / "annotations/trainval.txt", "cat_0 1 1 1\ncat_1 1 1 1\ncat_2 1 1 1\n")
    save(tmp_path / "annotations/test.txt", "cat_3 1 1 1\ncat_4 1 1 1\n")
    survey = surveyed(tmp_path, "oxford-pets")
    assert classes_of(survey) == [("pet", 1), ("background", 2), ("outline", 3)]
    assert survey.description.background == 1
    assert [name for name, split in splits_of(survey).items() if split == "test"] == [
        "cat_3.jpg",
        "cat_4.jpg",
    ]
    assert_reads(survey, {name: np.array([1, 0, 2])[mask] for name, mask in truth.items()})


def test_dagm(tmp_path):
    truth = {}
    for split, start in (("Train", 0), ("Test", 10)):
        folder = f"Class1/{split}/"
        truth |= write(
            tmp_path, folder + "{:04}.PNG", folder + "Label/{:04}_label.PNG", numbers=range(start, start + 3)
        )
        truth |= write(tmp_path, folder + "{:04}.PNG", None, numbers=range(start + 3, start + 6))
        save(
            tmp_path / folder / "Label/Labels.txt",
            f"1\n{start}\t1\t{start:04}.PNG\t0\tx\n3\t0\t0003.PNG\t0\t0\n",
        )
    survey = surveyed(tmp_path, "dagm")
    assert_reads(survey, truth)
    assert (survey.description.splits["test"], classes_of(survey)) == (
        6,
        [("background", 0), ("defect", 255)],
    )
    (tmp_path / "Class1/Train/Label/0000_label.PNG").unlink()
    assert "0000.PNG has no mask, but its Labels.txt lists it as defective" in messages(survey_of(tmp_path))


def test_mvtec(tmp_path):
    truth = write(tmp_path, "nut/train/good/{}.png", None, numbers=range(6))
    truth |= write(tmp_path, "nut/test/good/{}.png", None, numbers=range(6, 8))
    truth |= write(tmp_path, "nut/test/bent/{}.png", "nut/ground_truth/bent/{}_mask.png", numbers=range(8, 20))
    survey = surveyed(tmp_path, "mvtec")
    assert_reads(survey, truth)
    assert survey.description.class_pixels["train"][1] > 0
    assert "kind=bent" in survey.samples[0].pair.slices
    (tmp_path / "nut/ground_truth/bent/9_mask.png").unlink()
    assert "9.png has no mask" in messages(survey_of(tmp_path))


def test_voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    write(root, "JPEGImages/2008_{:06}.jpg", None, numbers=range(6))
    truth = {f"2008_{number:06}": in_values(shapes(number, 3), (0, 15, 255)) for number in range(5)}
    for name, mask in truth.items():
        for folder in ("SegmentationClass", "SegmentationObject"):
            save(root / f"{folder}/{name}.png", with_palette(mask, [(index, 0, 0) for index in range(256)]))
    for split, numbers in (("train", range(3)), ("val", (3, 4)), ("trainval", range(5))):
        save(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(f"2008_{number:06}" for number in numbers))
    survey = surveyed(tmp_path, "voc")
    assert_reads(survey, truth)
    assert (classes_of(survey)[15], survey.description.splits["test"]) == (("person", 15), 2)


def test_cvat(tmp_path):
    colours = [(0, 0, 0), (250, 50, 83)]
    truth = write(tmp_path, "JPEGImages/{}.png", "SegmentationClass/{}.png", colours)
    save(
        tmp_path / "labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nsharp tool:250,50,83::\n",
    )
    save(tmp_path / "ImageSets/Segmentation/default.txt", "0\n1\n2\n3\n")
    survey = surveyed(tmp_path, "cvat")
    assert_reads(survey, truth)
    assert classes_of(survey) == [("background", colours[0]), ("sharp tool", colours[1])]


def test_cityscapes(tmp_path):
    truth = {}
    for split, values in (("train", (7, 26, 4)), ("val", (7, 26, 4)), ("test", (0, 1, 3))):
        name = f"{split}/ulm/{split}town_{{0:06}}_000019"
        masks = write(
            tmp_path,
            f"leftImg8bit/{name}_leftImg8bit.png",
            f"gtFine/{name}_gtFine_labelIds.png",
            values,
            key=split,
        )
        write(tmp_path, f"gtFine/{name}_gtFine_color.png", None)
        truth |= {stem: np.array([0, 13, 255])[mask] for stem, mask in masks.items() if split != "test"}
    survey = surveyed(tmp_path, "cityscapes")
    assert_reads(survey, truth)
    assert (len(classes_of(survey)), classes_of(survey)[13]) == (19, ("car", 26))


def test_roboflow(tmp_path):
    truth = {}
    for split in ("train", "valid", "test"):
        name = f"{split}/a_jpg.rf.{split}{{}}"
        truth |= write(tmp_path, name + ".jpg", name + "_mask.png", (0, 1), key=split)
        save(tmp_path / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, crack")
    survey = surveyed(tmp_path, "roboflow")
    assert_reads(survey, truth)
    assert classes_of(survey) == [("background", 0), ("crack", 1)]
    assert len({sample.pair.group for sample in survey.samples}) == 3
    save(tmp_path / "test/_classes.csv", "Pixel Value, Class\n0, background\n1, spot")
    assert "list different classes" in messages(survey_of(tmp_path))


def test_nnunet_stacks_its_channel_files(tmp_path):
    truth = {f"case_{number:03}_0000": shapes(number, 3) for number in range(5)}
    for number, mask in enumerate(truth.values()):
        save(tmp_path / f"labelsTr/case_{number:03}.png", mask)
        for channel in range(2):
            save(tmp_path / f"imagesTr/case_{number:03}_{channel:04}.png", photo((number, channel), channels=1))
    save(tmp_path / "imagesTs/case_900_0000.png", photo(0, channels=1))
    save(tmp_path / "dataset.json", json.dumps({"labels": {"background": 0, "road": 1, "ignore": 2}}))
    survey = surveyed(tmp_path, "nnunet")
    assert_reads(survey, {name: np.where(mask == 2, 255, mask) for name, mask in truth.items()})
    assert (survey.description.channels, classes_of(survey)) == (2, [("background", 0), ("road", 1)])


def box(rows, columns, value=1):
    mask = np.zeros((32, 40), np.uint8)
    mask[slice(*rows), slice(*columns)] = value
    return mask


def write_coco(root, first_id=3):
    write(root, "pictures/{}.jpg", None, numbers=range(5))
    runs = coco_masks.encode(np.asfortranarray(box((2, 9), (5, 30))))
    segmentations = [
        (0, 7, [[10, 8, 14, 8, 14, 12, 10, 12]]),  # listed first, but smaller: it stays on top
        (0, first_id, [[4, 4, 20, 4, 20, 16, 4, 16]]),
        (1, 7, {"size": [32, 40], "counts": runs["counts"].decode()}),
        (2, first_id, {"size": [32, 40], "counts": [64, 32, 32 * 37]}),
    ]
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 32, "width": 40} for n in range(4)],
        "categories": [{"id": 7, "name": "cup"}, {"id": first_id, "name": "table"}],
        "annotations": [{"image_id": i, "category_id": c, "segmentation": s} for i, c, s in segmentations],
    }
    save(root / "annotations/instances.json", json.dumps(content))
    return content


@pytest.mark.parametrize(("first_id", "values"), [(3, [0, 3, 7]), (0, [0, 1, 2])])
def test_coco(tmp_path, first_id, values):
    write_coco(tmp_path, first_id)
    clean, unfinished = offered(survey_of(tmp_path))  # 3.jpg has no shape
    assert sorted(read_back(survey_of(tmp_path, unfinished))) == ["0", "1", "2"]
    survey = surveyed(tmp_path, "coco", clean)
    assert classes_of(survey) == list(zip(["background", "table", "cup"], values, strict=True))
    overlapping = box((4, 16), (4, 20)) + box((8, 12), (10, 14))
    assert_reads(
        survey,
        {"0": overlapping, "1": box((2, 9), (5, 30), 2), "2": box((0, 32), (2, 3)), "3": box((0, 0), (0, 0))},
    )


@pytest.mark.parametrize(
    ("segmentation", "finding"),
    [
        ([], "a box but no outline"),
        ({"size": [32, 40], "counts": "12"}, "damaged"),
        ([[0, 0, 1e9, 0, 5, 5]], "far outside"),
    ],
)
def test_a_bad_coco_shape_is_named(tmp_path, segmentation, finding):
    content = write_coco(tmp_path)
    content["annotations"][2]["segmentation"] = segmentation
    save(tmp_path / "annotations/instances.json", json.dumps(content))
    assert finding in messages(survey_of(tmp_path)) and "for pictures/1.jpg" in messages(survey_of(tmp_path))


def test_two_layouts_in_one_folder_are_a_question(tmp_path):
    write_coco(tmp_path)
    write(tmp_path, "pictures/{}.jpg", "masks/{}.png", numbers=range(5))
    assert "--set data.layout=coco" in messages(survey_of(tmp_path))
    assert len(surveyed(tmp_path, "folders", "data.layout=folders").samples) == 5


def test_labelme(tmp_path):
    write(tmp_path, "{}.jpg", None)
    stamp = base64.b64encode(save(tmp_path / ".stamp.png", np.full((3, 4), 255, np.uint8)).read_bytes()).decode()
    drawn = [
        [
            ("spot", "polygon", [[4, 4], [19, 4], [19, 15], [4, 15]]),
            ("__ignore__", "rectangle", [[13, 11], [10, 8]]),
        ],
        [("Crack ", "mask", [[5, 6], [8, 8]])],
        [("spot", "rectangle", [[0, 0], [3, 3]])],
        [],
    ]
    for number, outlines in enumerate(drawn):
        content = {"imagePath": f"..\\old\\{number}.jpg", "imageHeight": 32, "imageWidth": 40}
        content["shapes"] = [{"label": n, "shape_type": kind, "points": p, "mask": stamp} for n, kind, p in outlines]
        if number == 2:
            content["imageData"] = base64.b64encode((tmp_path / "2.jpg").read_bytes()).decode()
            (tmp_path / "2.jpg").unlink()
        save(tmp_path / f"{number}.json", json.dumps(content))
    survey = surveyed(tmp_path, "labelme")
    assert classes_of(survey) == [("background", 0), ("Crack", 1), ("spot", 2)]
    first = np.maximum(box((4, 16), (4, 20), 2), box((8, 12), (10, 14), 255))
    assert_reads(survey, {"0": first, "1": box((6, 9), (5, 9)), "2": box((0, 4), (0, 4), 2), "3": box((0, 0), (0, 0))})
    save(tmp_path / "1.json", '{"shapes": [')
    assert [problem.file for problem in survey_of(tmp_path).errors] == [str(tmp_path / "1.json")]


def test_yolo(tmp_path):
    write(tmp_path, "images/train/{}.jpg", None, numbers=range(3))
    write(tmp_path, "images/val/{}.jpg", None, numbers=[3])
    for name, index in (("train/0", 0), ("train/1", 1), ("val/3", 0)):
        save(tmp_path / f"labels/{name}.txt", f"{index} 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75\r\n\r\n")
    save(tmp_path / "data.yaml", "train: images/train\nnames:\n  0: crack\n  1: no\n")
    assert offered(survey_of(tmp_path)) == ["data.missing_masks=empty", "data.missing_masks=skip"]
    save(tmp_path / "labels/train/2.txt", "")
    survey = surveyed(tmp_path, "yolo")
    assert classes_of(survey) == [("background", 0), ("crack", 1), ("no", 2)]
    assert_reads(survey, {name: box((8, 24), (4, 20), value) for name, value in zip("0123", (1, 2, 0, 1), strict=True)})
    assert splits_of(survey)["3.jpg"] == "test"
    save(tmp_path / "labels/train/1.txt", "0 0.5 0.5 0.2 0.2")
    assert "1.txt has a box, not a polygon, on line 1" in messages(survey_of(tmp_path))


def test_yolo_images_that_no_split_lists_are_left_out(tmp_path):
    write(tmp_path, "images/{}.jpg", None, numbers=range(30))
    for number in range(10):
        save(tmp_path / f"labels/{number}.txt", "0 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75")
    for split, numbers in (("train", range(7)), ("val", range(7, 10))):
        save(tmp_path / f"{split}.txt", "\n".join(f"./images/{number}.jpg" for number in numbers))
    save(tmp_path / "data.yaml", "train: train.txt\nval: val.txt\nnames: [crack]\n")
    survey = surveyed(tmp_path, "yolo")
    assert sorted(map(int, read_back(survey))) == list(range(10))
    assert "Left out: 20 images that no split" in "".join(survey.inferences)


def test_model_garden_records(tmp_path):
    import tensorflow as tf

    truth = write_pairs(tmp_path / "files", (0, 1, 255))
    (tmp_path / "data").mkdir()
    for name, stems, options in (
        ("train-00000-of-00001.tfrecord", list(truth)[:6], ""),
        ("val.tfrecord.gz", list(truth)[6:], "GZIP"),
    ):
        with tf.io.TFRecordWriter(str(tmp_path / "data" / name), options) as writer:
            for stem in stems:
                example = tf.train.Example()
                for key, folder in (
                    ("image/encoded", "images"),
                    ("image/segmentation/class/encoded", "masks"),
                ):
                    example.features.feature[key].bytes_list.value.append(
                        (tmp_path / f"files/{folder}/{stem}.png").read_bytes()
                    )
                writer.write(example.SerializeToString())
    survey, plain = surveyed(tmp_path / "data", "tfrecords"), survey_of(tmp_path / "files")
    assert (survey.description.pixels, survey.description.ignored_pixels) == (
        plain.description.pixels,
        plain.description.ignored_pixels,
    )
    assert survey.description.splits["test"] == 2
    save(tmp_path / "data/val.tfrecord.gz", b"not records")
    assert "val.tfrecord.gz is damaged" in messages(survey_of(tmp_path / "data"))


ROWS = [["image", "mask", "split", "group", "kind"]] + [
    [
        f"images/part{n}.png",
        f"masks/part{n}.png",
        ("train", "train", "val", "test")[n // 2],
        f"g{n // 2}",
        "rayé",
    ]
    for n in range(8)
]


def table(rows=ROWS, delimiter=",", ending="\n"):
    return ending.join(delimiter.join(row) for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        table().encode("utf-8-sig"),
        table().replace("val", "val\0"),
        table(delimiter="\t", ending="\r\n").encode("utf-16"),
        ("sep=;\r\n" + table(delimiter=";", ending="\r\n")).encode("cp1252"),
        "Line 3, week 12\n\n" + table(ending="\n,,,,\n"),
        table().replace("/", "\\").upper().replace("RAYÉ", "rayé").replace(",G", ",g"),
        table(delimiter=", ").replace("images/", "C:\\data\\images\\").replace("masks/", ""),
        table([[f'"{cell}"' for cell in row[::-1]] for row in ROWS]).replace('"image"', '"Image Path"'),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, content):
    truth = write_pairs(tmp_path)
    save(tmp_path / "list.csv", table())
    plain = surveyed(tmp_path, "manifest")
    assert_reads(plain, truth)
    assert plain.description.splits == {"train": 4, "validation": 2, "test": 2}
    assert (plain.samples[0].pair.group, plain.samples[0].pair.slices[-1]) == ("g0", "kind=rayé")
    save(tmp_path / "list.csv", content)
    assert survey_of(tmp_path).require_sound() == plain.description
    assert survey_of(tmp_path / "list.csv").require_sound() == plain.description


def test_bad_rows_of_a_manifest_are_named_by_line(tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "masks/part0.png").unlink()
    save(tmp_path / "list.csv", table([*ROWS, ROWS[2]]).replace("masks/", ""))
    text = messages(survey_of(tmp_path))
    assert "line 2, names the mask part0.png, which can't be found" in text
    assert "line 10, names images/part1.png, which line 3" in text
    save(tmp_path / "list.csv", table(ROWS[:1]))
    assert "list.csv has a header, but no rows" in messages(survey_of(tmp_path))
