"""What the data declares outranks a guess, and a guess that would lose labelled pixels is a question."""

import json
import shlex

import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from benchmarks.label_files import NAMES, corners, put, put_images, scenes
from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.decoding.rasters import NODATA_TAG, UnreadableError, read_raster
from maskline.modules.data.problems import Authority, Claim, Decisions, Question
from maskline.modules.data.records import decode_raw_image
from maskline.modules.data.survey.ledger import ledger_of
from tests.samples import (
    assert_reads,
    classes_of,
    in_values,
    messages,
    offered,
    photo,
    record_of,
    save,
    survey_of,
    with_palette,
)

ITEMS = scenes()
TRUTH = {item.name: item.mask for item in ITEMS}
BINARY = {name: mask > 0 for name, mask in TRUTH.items()}


def write_masks(root, make=lambda item: item.mask, ending="png", items=ITEMS, **options):
    put_images(root / "images", items)
    for item in items:
        save(root / f"masks/{item.name}.{ending}", make(item), **options)


def write_yolo(root, items=ITEMS, folder="", ending=""):
    put_images(root / "images" / folder, items)
    for item in items:
        lines = (" ".join(map(str, [box[0] - 1, *(np.array(corners(box)) / (40, 32)).ravel()])) for box in item.boxes)
        save(root / "labels" / folder / f"{item.name}.txt", "".join(f"{line}{ending}\n" for line in lines))


def tagged(nodata):
    return {"extratags": [(NODATA_TAG, "s", 0, str(nodata), True)]}


def names_of(survey):
    return [name for name, _ in classes_of(survey)]


def held_out(survey):
    return {sample.pair.name.rpartition("/")[2][:-4] for sample in survey.samples if sample.split == "test"}


def test_the_highest_authority_decides_and_only_its_claim_is_shown_or_asked():
    question, decisions = Question("Which?", {"For a b": "data.masks=a b"}), Decisions()
    guess, convention = Claim(Authority.GUESS, 1, "guessed", question), Claim(Authority.CONVENTION, 2, "usual")
    assert decisions.settle(guess, convention, Claim(Authority.SETTING, None)) == 2
    assert decisions.settle(convention, Claim(Authority.DECLARATION, 0)) == 0
    assert (decisions.inferences, decisions.questions) == (["usual"], [])
    decisions.settle(guess)
    assert (decisions.inferences, decisions.questions) == (["usual"], [question])
    assert question.fix == "For a b, use --set 'data.masks=a b'"


def test_labels_painted_over_a_photo_are_a_question(tmp_path):
    def painted(item):
        inks = in_values(item.mask, [(0, 0, 0), (0, 0, 255), (255, 0, 0)])
        return np.where(item.mask[..., None] > 0, inks, photo(item.name, channels=1)[..., None])

    write_masks(tmp_path, painted)
    background, ignore, soft = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, background), TRUTH)
    assert_reads(survey_of(tmp_path, ignore), {name: np.array([255, 0, 1])[mask] for name, mask in TRUTH.items()})
    assert len(classes_of(survey_of(tmp_path, soft))) == 2


def test_a_paint_that_covers_half_of_the_photo_is_not_merged_with_the_rest(tmp_path):
    truth = np.zeros_like(ITEMS[0].mask)
    truth[:, : truth.shape[1] * 3 // 5], truth[5:15, -12:-2] = 1, 2
    inks = in_values(truth, [(0, 0, 0), (0, 0, 255), (255, 0, 0)])
    write_masks(tmp_path, lambda item: np.where(truth[..., None] > 0, inks, photo(item.name, channels=1)[..., None]))
    survey = survey_of(tmp_path, offered(survey_of(tmp_path))[0])
    assert_reads(survey, dict.fromkeys(TRUTH, truth))
    assert survey.description.background == 0


@pytest.mark.parametrize(
    ("make", "ending"),
    [
        (lambda item: in_values(item.mask, [(0, 0, 0, 0), (0, 0, 255, 255), (255, 0, 0, 102)]), "png"),
        (lambda item: with_palette(item.mask, [(0, 0, 0), (255, 255, 255), (0, 0, 0)]), "png"),
        (lambda item: np.eye(4, dtype=np.uint8)[item.mask] * 255, "tif"),
        (lambda item: np.eye(5, dtype=np.float32)[item.mask][..., 1:], "tif"),
    ],
    ids=["translucent", "padded palette", "fourth plane as alpha", "planes with no background"],
)
def test_how_a_mask_is_shown_is_not_what_it_means(tmp_path, make, ending):
    write_masks(tmp_path, make, ending)
    assert_reads(survey_of(tmp_path), TRUTH)


def test_inverted_masks_are_read_by_their_stored_values(tmp_path):
    write_masks(tmp_path / "tiff", ending="tif")
    save(tmp_path / "tiff/masks/part00.tif", TRUTH["part00"], photometric="miniswhite")
    assert_reads(survey_of(tmp_path / "tiff"), TRUTH)
    ramp = [(level,) * 3 for level in range(256)]
    write_masks(tmp_path / "png", lambda item: with_palette(BINARY[item.name] * 255, ramp[:: item.number % 2 * 2 - 1]))
    assert_reads(survey_of(tmp_path / "png", offered(survey_of(tmp_path / "png"))[0]), BINARY)


@pytest.mark.parametrize(("nodata", "dtype"), [(99, "uint8"), (np.nan, "float32"), (-3.4028235e38, "float32")])
def test_nodata_in_masks_is_ignored(tmp_path, nodata, dtype):
    rows = np.arange(32)[:, None] > 29
    write_masks(tmp_path, lambda item: np.where(rows, nodata, item.mask).astype(dtype), "tif", **tagged(nodata))
    assert_reads(survey_of(tmp_path), {name: np.where(rows, 255, mask) for name, mask in TRUTH.items()})


def test_a_background_that_is_tagged_as_nodata(tmp_path):
    write_masks(tmp_path, lambda item: np.minimum(item.mask, 1), "tif", **tagged(0))
    assert_reads(survey_of(tmp_path), BINARY)
    write_masks(tmp_path, ending="tif", **tagged(0))
    ignore, keep = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, keep), TRUTH)
    assert survey_of(tmp_path, ignore).description.ignored_pixels == sum((mask == 0).sum() for mask in TRUTH.values())


@pytest.mark.parametrize("nodata", [-9999, np.nan, float(np.finfo(np.float64).min)])
def test_nodata_in_images_reaches_neither_labels_nor_records(tmp_path, nodata):
    for item in ITEMS:
        bands = item.image / 255
        bands[: 32 if item.number == 7 else 6] = nodata
        save(tmp_path / f"images/{item.name}.tif", bands, photometric="rgb", **tagged(nodata))
        save(tmp_path / f"masks/{item.name}.png", np.where(np.arange(32)[:, None] < 2, np.uint8(77), item.mask))
    survey = survey_of(tmp_path)
    assert "part07.tif is all nodata" in messages(survey, "warning")
    assert_reads(survey, {item.name: np.where(np.arange(32)[:, None] < 6, 255, item.mask) for item in ITEMS[:7]})
    assert ledger_of(survey).pixels.left_out == {"the image has nodata there": 7 * 6 * 40}
    record, measured = record_of(survey, survey.samples[0]), ITEMS[0].image[6:] / 255
    np.testing.assert_allclose(record["moments"], [*measured.mean((0, 1)), *measured.var((0, 1))], rtol=1e-5)
    pixels = decode_raw_image(record["image"][0], 32, 40, "float32")
    np.testing.assert_allclose(pixels[0, 0], measured.mean((0, 1)), rtol=1e-5)


@pytest.mark.parametrize("bands", [1, 3])
def test_a_mask_band_marks_nodata(tmp_path, bands):
    measured = np.indices((32, 40))[1] > 4
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 40, 32, bands, dtype="uint8") as file:
        file.write(ITEMS[0].image.transpose(2, 0, 1)[:bands]), file.write_mask(measured)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").missing, ~measured)


def test_a_file_in_an_unknown_format_is_named_as_the_cause(tmp_path):
    write_masks(tmp_path)
    (tmp_path / "images/part00.png").rename(tmp_path / "images/part00.heic")
    (tmp_path / "masks/part01.png").rename(tmp_path / "masks/part01.npz")
    survey = survey_of(tmp_path)
    assert "images/part00.heic has its name" in messages(survey, "warning")
    assert "masks/part01.npz has its name" in messages(survey)


def test_class_tables_that_disagree_are_both_named(tmp_path):
    write_masks(tmp_path / "colours", lambda item: in_values(item.mask, [(0, 0, 0), (9, 0, 0), (0, 9, 0)]))
    save(tmp_path / "colours/colors.txt", "0 0 0 background\n9 0 0 crack\n0 9 0 spot")
    save(tmp_path / "colours/palette.txt", "0 0 0 background\n9 0 0 dent\n0 9 0 spot")
    settings = offered(survey_of(tmp_path / "colours"))
    assert {names_of(survey_of(tmp_path / "colours", setting))[1] for setting in settings} == {"crack", "dent"}
    write_yolo(tmp_path / "yolo")
    save(tmp_path / "yolo/data.yaml", "names: [crack, spot]"), save(tmp_path / "yolo/classes.txt", "spot\ncrack")
    assert "data.class_table=classes.txt" in messages(survey_of(tmp_path / "yolo"), "warning")
    assert names_of(survey_of(tmp_path / "yolo", "data.class_table=classes.txt"))[1] == "spot"


def test_nnunet_ignores_its_label_beside_regions(tmp_path):
    for item in ITEMS:
        save(tmp_path / f"imagesTr/{item.name}_0000.png", item.image)
        save(tmp_path / f"labelsTr/{item.name}.png", item.mask)
    put(tmp_path / "dataset.json", {"labels": {"background": 0, "defect": [1], "ignore": 2}})
    assert_reads(survey_of(tmp_path), {f"{name}_0000": np.array([0, 1, 255])[mask] for name, mask in TRUTH.items()})


@pytest.mark.parametrize(
    ("file", "text", "values", "names"),
    [
        ("classes.csv", "id,name\n1,crack\n2,spot\n", (0, 1, 2), NAMES),
        ("classes.txt", "crack\nspot\n", (0, 1, 2), NAMES),
        ("classes.txt", "background\n1 euro\n10 cent\n", (0, 1, 2), ("background", "1 euro", "10 cent")),
        ("classes.txt", "5 cent\n1 euro\n10 cent\n", (0, 1, 2), ("5 cent", "1 euro", "10 cent")),
        ("classes.txt", "\n".join(NAMES), [(0, 0, 0), (0, 1, 0), (0, 2, 0)], NAMES),
        ("mask_grayscale_map.json", '{"type": "grayscale", "colors": {"crack": 9, "spot": 30}}', (0, 9, 30), NAMES),
    ],
)
def test_class_tables_as_tools_and_people_write_them(tmp_path, file, text, values, names):
    write_masks(tmp_path, lambda item: in_values(item.mask, values))
    save(tmp_path / file, text)
    assert names_of(survey_of(tmp_path)) == list(names)
    assert_reads(survey_of(tmp_path), TRUTH)


def test_a_list_with_no_background_says_so_with_a_setting_that_works(tmp_path):
    write_masks(tmp_path)
    save(tmp_path / "classes.txt", "crack: deep\nno\nit's {bent}\n")
    (line,) = (line for line in survey_of(tmp_path).inferences if "lists no background" in line)
    setting = shlex.split(line.partition("--set ")[2])[0]
    assert names_of(survey_of(tmp_path, setting)) == ["background", "crack: deep", "no", "it's {bent}"]


def test_one_mask_with_a_new_value_does_not_shift_the_names(tmp_path):
    write_masks(tmp_path, lambda item: np.minimum(item.mask, 1 if item.number else 2))
    save(tmp_path / "classes.txt", "good\ncrack")
    assert "part00.png has the value 2" in messages(survey_of(tmp_path))


def test_void_beside_a_background_is_a_question(tmp_path):
    write_masks(tmp_path)
    save(tmp_path / "classes.txt", "background\ncrack\nvoid")
    keep, ignore = offered(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, keep), TRUTH)
    assert_reads(survey_of(tmp_path, ignore), {name: np.array([0, 1, 255])[mask] for name, mask in TRUTH.items()})


def test_answers_about_void_leave_255_ignored_and_a_new_name_needs_none(tmp_path):
    write_masks(tmp_path, lambda item: np.where(np.arange(40) == 0, np.uint8(255), item.mask))
    save(tmp_path / "classes.txt", "background\ncrack\nvoid")
    settings = [*offered(survey_of(tmp_path)), "data.classes={good: 0, crack: crack, pore: void}"]
    edge, voids = 8 * 32, sum((mask == 2).sum() for mask in TRUTH.values())
    assert [survey_of(tmp_path, setting).require_sound().ignored_pixels for setting in settings] == [
        edge,
        edge + voids,
        edge,
    ]


def test_a_mask_of_values_among_masks_of_planes_is_named(tmp_path):
    write_masks(tmp_path, lambda item: np.eye(5, dtype=np.uint8)[item.mask] if item.number else item.mask, "tif")
    assert "part00.tif is read as values, but most masks as 5 classes" in messages(survey_of(tmp_path))


def test_masks_whose_images_are_gone_are_not_merged_into_others(tmp_path):
    write_masks(tmp_path, lambda item: np.uint8(255) * (item.mask == 1))
    save(tmp_path / "masks/part00_flipped.png", np.uint8(255) * (TRUTH["part00"] == 2))
    assert_reads(survey_of(tmp_path), {name: mask == 1 for name, mask in TRUTH.items()})


def test_objects_numbered_across_images_are_recognised(tmp_path):
    write_masks(tmp_path, lambda item: in_values(item.mask, (0, 300 + 2 * item.number, 301 + 2 * item.number)))
    assert_reads(survey := survey_of(tmp_path), BINARY)
    assert survey.description.has_objects


def test_numbered_labels_get_a_warning_with_a_setting_that_merges_them(tmp_path):
    write_yolo(tmp_path)
    save(tmp_path / "classes.txt", "crack-1\ncrack-2")
    (warning,) = (problem for problem in survey_of(tmp_path).problems if problem.kind == "similar labels")
    assert names_of(survey_of(tmp_path, shlex.split(warning.fix)[-1])) == ["background", "crack"]


@pytest.mark.parametrize(
    "text",
    [
        b"train: images/monday\nval: images/tuesday\nnames: [crack, spot]\n",
        "Train: ../images/monday\r\n\r\nVAL: [C:\\data\\images\\Tuesday]\r\nNames: {1: spot, 0: crack}".encode(
            "utf-16"
        ),
        "# Journ\xe9e 12\n---\ntrain: images\nval: held.txt\nnames:\n- crack\n- spot\n".encode("cp1252"),
    ],
)
def test_data_yaml_gives_the_splits_however_it_was_saved(tmp_path, text):
    write_yolo(tmp_path, ITEMS[:5], "monday"), write_yolo(tmp_path, ITEMS[5:], "tuesday")
    save(tmp_path / "held.txt", "".join(f"./images/tuesday/{item.name}.png\n" for item in ITEMS[5:]))
    save(tmp_path / "data.yaml", text)
    survey = survey_of(tmp_path)
    assert (held_out(survey), names_of(survey)) == ({"part05", "part06", "part07"}, list(NAMES))


def test_rival_yaml_files_are_both_named(tmp_path):
    write_yolo(tmp_path)
    save(tmp_path / "a.yaml", "names: [person, car]"), save(tmp_path / "b.yaml", "names: [crack, spot]")
    assert [names_of(survey_of(tmp_path, setting))[1] for setting in offered(survey_of(tmp_path))] == [
        "person",
        "crack",
    ]
    (tmp_path / "b.yaml").rename(tmp_path / "data.yaml")
    survey = survey_of(tmp_path)
    assert names_of(survey) == list(NAMES) and "data.class_table=a.yaml" in messages(survey, "warning")
    save(tmp_path / "data.yaml", "kpt_shape: [2, 2]\nnames: [crack, spot]")
    assert "kpt_shape" in messages(survey_of(tmp_path))


def test_yolo_with_confidences_an_image_called_test_and_names_with_numbers(tmp_path):
    write_yolo(tmp_path / "plain"), write_yolo(tmp_path / "odd", ending=" 0.93")
    for folder, ending in (("images", "png"), ("labels", "txt")):
        (tmp_path / f"odd/{folder}/part00.{ending}").rename(tmp_path / f"odd/{folder}/test.{ending}")
    save(tmp_path / "odd/classes.txt", "1 euro\n50 cent")
    survey = survey_of(tmp_path / "odd")
    assert survey.require_sound().pixels == survey_of(tmp_path / "plain").description.pixels
    assert names_of(survey) == ["background", "1 euro", "50 cent"]


def test_lists_with_longer_names_give_the_splits(tmp_path):
    write_masks(tmp_path)
    for name, items in (("train_list", ITEMS[:6]), ("vallist", ITEMS[6:])):
        save(tmp_path / f"{name}.txt", "".join(f"images/{item.name}.png masks/{item.name}.png\n" for item in items))
    assert held_out(survey_of(tmp_path)) == {"part06", "part07"}


@pytest.mark.parametrize(("image", "mask"), [("{}_L.jpg", "{}_L_mask.png"), ("images/{}_L.jpg", "masks/{}_L.png")])
def test_the_left_side_is_no_mask(tmp_path, image, mask):
    for item in ITEMS:
        save(tmp_path / image.format(item.name), item.image), save(tmp_path / mask.format(item.name), item.mask)
    assert_reads(survey_of(tmp_path), {f"{name}_L": mask for name, mask in TRUTH.items()})


def test_labelme_beside_the_masks_that_were_made_from_it(tmp_path):
    for item in ITEMS:
        shapes = [
            {"label": NAMES[v], "shape_type": "rectangle", "points": [[a, b], [c - 1, d - 1]]}
            for v, a, b, c, d in item.boxes
        ]
        put(tmp_path / f"{item.name}.json", {"imagePath": f"{item.name}.jpg", "shapes": shapes})
        save(tmp_path / f"{item.name}.jpg", item.image), save(tmp_path / f"{item.name}.png", item.mask)
    settings = offered(survey_of(tmp_path))
    assert len(settings) == 2
    for setting in settings:
        assert_reads(survey := survey_of(tmp_path, setting), TRUTH)
        assert survey.description.channels == 3


def test_paths_from_another_machine_are_known_by_name_but_never_stand_for_a_missing_file(tmp_path):
    write_masks(tmp_path)
    rows = [f"/srv/upload/7/{name}.png,/srv/out/{name}.png" for name in TRUTH]
    save(tmp_path / "pairs.csv", "\n".join(["image,mask", *rows]))
    survey = survey_of(tmp_path)
    assert_reads(survey, TRUTH)
    assert "Found by name alone" in "".join(survey.inferences)
    save(tmp_path / "images/extra.png", photo(0))
    save(tmp_path / "pairs.csv", "\n".join(["image,mask", *rows, "images/extra.png,/srv/other/part00.png"]))
    assert "are both listed, but only" in messages(survey_of(tmp_path))


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "cp1251", "utf-16-le"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    write_masks(tmp_path)
    text = json.dumps(["background", "a", "скол" if encoding == "cp1251" else "斑点"], ensure_ascii=False)
    save(tmp_path / "classes.json", text.encode(encoding))
    survey = survey_of(tmp_path)
    assert "classes.json" in (said := messages(survey) + messages(survey, "warning")) and "UTF-8" in said
    save(tmp_path / "classes.json", text)
    assert names_of(survey_of(tmp_path)) == json.loads(text) and "UTF-8" not in messages(survey_of(tmp_path), "warning")


def test_arrays_are_used_unless_they_are_a_cache(tmp_path):
    write_masks(tmp_path)
    plain = survey_of(tmp_path).require_sound()
    for item in ITEMS:
        put(tmp_path / f"images/{item.name}.npy", item.image)
    assert survey_of(tmp_path).require_sound() == plain
    (tmp_path / "images/part00.png").unlink()
    for item in ITEMS[1:]:
        (tmp_path / f"images/{item.name}.npy").unlink()
    assert_reads(survey_of(tmp_path), TRUTH)


def test_a_pickle_is_never_loaded_and_a_huge_array_is_refused_from_its_header(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[{}]]))
    with pytest.raises(UnreadableError, match="never loaded"):
        read_raster(tmp_path / "a.npy")
    with (tmp_path / "b.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (60000, 60000)})
    with pytest.raises(UnreadableError, match="past the limit"):
        read_raster(tmp_path / "b.npy")


@pytest.mark.parametrize("codec", ["jp2", "j2k"])
def test_jpeg_2000_keeps_its_bits_and_bands(tmp_path, codec):
    pixels = photo(0, channels=6).astype(np.uint16) * 250
    data = imagecodecs.jpeg2k_encode(pixels, codecformat=codec, planar=False)
    np.testing.assert_array_equal(read_raster(save(tmp_path / "a.jp2", data)).pixels, pixels)
    at = data.index(b"\xff\x4f\xff\x51") + 8
    with pytest.raises(UnreadableError, match=r"is 60000x60000.* past the limit"):
        read_raster(save(tmp_path / "a.jp2", data[:at] + (60000).to_bytes(4, "big") * 2 + data[at + 8 :]))


def test_avif_and_a_tiff_whose_preview_comes_first(tmp_path):
    path = save(tmp_path / "a.avif", photo(0))
    np.testing.assert_array_equal(read_raster(path).pixels, Image.open(path))
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(photo(0)[::4, ::4], subfiletype=1, metadata=None), file.write(photo(0), metadata=None)
    np.testing.assert_array_equal(read_raster(tmp_path / "a.tif").pixels, photo(0))
