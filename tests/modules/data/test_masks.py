"""What masks mean, for each way in which people save them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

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

BLACK, WHITE, RED, GREEN, BLUE = (0, 0, 0), (255, 255, 255), (200, 0, 0), (0, 200, 0), (0, 0, 200)


def write_masks(root, make, classes=2, suffix="png", size=(32, 40), **options):
    """`make` turns a number and class indices into the mask to save."""
    truth = {f"p{number}": shapes(number, classes, size) for number in range(8)}
    for number, (name, indices) in enumerate(truth.items()):
        save(root / f"images/{name}.png", photo(name, size))
        save(root / f"masks/{name}.{suffix}", make(number, indices), **options)
    return truth


def blurred(mask):
    return np.asarray(Image.fromarray(mask).filter(ImageFilter.GaussianBlur(1.2)))


def test_0_and_255_are_two_classes(tmp_path):
    truth = write_pairs(tmp_path, (0, 255))
    survey = survey_of(tmp_path)
    assert classes_of(survey) == [("background", 0), ("foreground", 255)]
    assert survey.description.ignored_pixels == 0
    assert survey.description.pixels == np.bincount(np.ravel(list(truth.values()))).tolist()
    assert_reads(survey, truth)


@pytest.mark.parametrize("values", [(0, 1, 255), (0, 1, 2, 255), (1, 2, 3, 255)])
def test_255_after_small_indices_is_ignored(tmp_path, values):
    truth = write_pairs(tmp_path, values)
    survey = survey_of(tmp_path)
    assert_reads(survey, {name: np.where(mask == len(values) - 1, 255, mask) for name, mask in truth.items()})
    assert any("255 marks pixels to ignore" in line for line in survey.inferences)
    assert_reads(survey_of(tmp_path, "data.ignore_value=none"), truth)


@pytest.mark.parametrize("values", [(1, 2, 3), (0, 128, 255), (0, 10, 20, 255), (7, 33, 90), (0, 300, 60000)])
def test_scattered_values_are_classes_in_order(tmp_path, values):
    truth = write_pairs(tmp_path, values)
    survey = survey_of(tmp_path)
    assert [value for _, value in classes_of(survey)] == list(values)
    assert_reads(survey, truth)


def test_0_1_beside_0_255_is_a_question(tmp_path):
    truth = write_masks(tmp_path, lambda number, mask: mask * (255 if number % 2 else 1))
    assert "data.binary=true" in messages(survey_of(tmp_path))
    assert "data.ignore_value=255" in messages(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, "data.binary=true"), truth)
    save(tmp_path / "classes.txt", "background\ncrack")
    assert "data.binary=true" in messages(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, "data.binary=true"), truth)


def test_255_after_a_gap_is_a_question(tmp_path):
    write_pairs(tmp_path, (0, 15, 255))
    assert "data.ignore_value=none" in messages(survey_of(tmp_path))
    assert survey_of(tmp_path, "data.ignore_value=255").require_sound().ignored_pixels


@pytest.mark.parametrize("suffix", ["png", "bmp", "gif"])
def test_a_colour_palette_is_read_by_index(tmp_path, suffix):
    truth = write_masks(tmp_path, lambda _, mask: with_palette(mask, [BLUE, GREEN, RED]), 3, suffix)
    survey = survey_of(tmp_path)
    assert [value for _, value in classes_of(survey)] == [0, 1, 2]
    assert_reads(survey, truth)


def test_a_grey_entry_of_a_colour_palette_is_still_an_index(tmp_path):
    colours = [BLACK, RED, (128, 128, 128)]
    truth = write_masks(tmp_path, lambda number, mask: with_palette(mask * (1 + number % 2), colours))
    assert_reads(survey_of(tmp_path), {name: mask * (1 + int(name[1]) % 2) for name, mask in truth.items()})


def test_grey_palettes_in_any_order_one_bit_and_grey_are_the_same_classes(tmp_path):
    ways = [
        lambda mask: mask * 255,
        lambda mask: with_palette(mask, [BLACK, WHITE]),
        lambda mask: with_palette(1 - mask, [WHITE, BLACK, RED]),
        lambda mask: Image.fromarray(mask > 0),
        lambda mask: in_values(mask, [BLACK, WHITE]),
    ]
    truth = write_masks(tmp_path, lambda number, mask: ways[number % 5](mask))
    survey = survey_of(tmp_path)
    assert classes_of(survey) == [("background", 0), ("foreground", 255)]
    assert_reads(survey, truth)


def test_palettes_that_disagree_are_a_question(tmp_path):
    def make(number, mask):
        return (
            with_palette((3 - mask) % 3, [BLACK, RED, GREEN]) if number % 2 else with_palette(mask, [BLACK, GREEN, RED])
        )

    truth = write_masks(tmp_path, make, 3)
    assert "data.palette=indices" in messages(survey_of(tmp_path))
    assert_reads(survey_of(tmp_path, "data.palette=colours"), truth)


def test_rgb_masks_have_a_class_for_each_colour(tmp_path):
    truth = write_pairs(tmp_path, [BLACK, BLUE, RED])
    assert [value for _, value in classes_of(survey_of(tmp_path))] == [BLACK, BLUE, RED]
    assert_reads(survey_of(tmp_path), truth)
    save(tmp_path / "label_colors.txt", "0 0 0 road\n0 0 200 car\n")
    assert "masks/part0.png has the value #c80000" in messages(survey_of(tmp_path))
    save(tmp_path / "label_colors.txt", "0 0 0 road\n0 0 200 car\n200 0 0 stop sign\n")
    assert classes_of(survey_of(tmp_path)) == [("road", BLACK), ("car", BLUE), ("stop sign", RED)]


def test_a_colour_table_names_the_indices_of_palette_masks(tmp_path):
    truth = write_masks(tmp_path, lambda _, mask: with_palette(mask, [BLACK, RED, BLUE]), 3)
    save(tmp_path / "class_dict.csv", "name,r,g,b\ncar,0,0,200\nunused,9,9,1\nroad,0,0,0\nsign,200,0,0\n")
    survey = survey_of(tmp_path)
    assert [name for name, _ in classes_of(survey)] == ["car", "unused", "road", "sign"]
    assert_reads(survey, {name: np.array([2, 3, 0])[mask] for name, mask in truth.items()})


@pytest.mark.parametrize(
    "values",
    [
        [(0, 0, 0, 255), (255, 255, 255, 255)],
        [(0, 0, 0, 0), (0, 0, 0, 255)],
        [(255, 255, 255, 0), (255, 255, 255, 255)],
        [(255, 255, 255, 0), (0, 0, 0, 255)],
        [(0, 0, 0, 0), (200, 0, 0, 128)],
        [(9, 0), (9, 255)],
    ],
)
def test_alpha(tmp_path, values):
    truth = write_pairs(tmp_path, values)
    assert_reads(survey_of(tmp_path), truth)


def test_soft_binary_masks_are_thresholded_at_half(tmp_path):
    truth = write_masks(tmp_path, lambda _, mask: blurred(mask * 255))
    survey = survey_of(tmp_path)
    assert any("thresholded" in line for line in survey.inferences)
    assert_reads(survey, {name: blurred(mask * 255) > 127 for name, mask in truth.items()})


@pytest.mark.parametrize("values", [(0, 255), (BLACK, WHITE), (BLACK, RED)])
def test_jpeg_masks_are_two_classes(tmp_path, values):
    truth = write_masks(tmp_path, lambda _, mask: in_values(mask, values), suffix="jpg", size=(96, 120))
    survey = survey_of(tmp_path)
    assert len(classes_of(survey)) == 2
    assert np.mean([mask == truth[name] for name, mask in read_back(survey).items()]) > 0.995


def test_blended_edges_between_several_classes_are_counted_and_offered_two_fixes(tmp_path):
    values, size = (0, 120, 240), (90, 120)
    truth = write_masks(tmp_path, lambda _, mask: blurred(in_values(mask, values)), 3, size=size)
    soft = {name: blurred(in_values(mask, values)).astype(int) for name, mask in truth.items()}
    text = messages(survey_of(tmp_path))
    assert f"masks/p0.png has {np.sum(soft['p0'] % 120 > 0):,} pixels" in text
    assert "data.blended_edges=nearest" in text and "data.blended_edges=ignore" in text
    assert_reads(survey_of(tmp_path, "data.blended_edges=nearest"), {n: (m + 59) // 120 for n, m in soft.items()})
    expected = {name: np.where(mask % 120, 255, mask // 120) for name, mask in soft.items()}
    assert_reads(survey_of(tmp_path, "data.blended_edges=ignore"), expected)


def test_a_mask_halved_in_size_is_binary_unless_its_blend_is_declared(tmp_path):
    def halved(number, _):
        return Image.fromarray(
            np.pad(np.full((21, 30), 255, np.uint8), ((4 + 2 * number, 39 - 2 * number), (10, 40)))
        ).reduce(2)

    write_masks(tmp_path, halved)
    assert classes_of(survey_of(tmp_path)) == [("background", 0), ("foreground", 255)]
    assert all(survey_of(tmp_path, "data.classes={a: 0, b: 128, c: 255}").require_sound().pixels)


@pytest.mark.parametrize(("suffix", "channels"), [("png", 1), ("jpg", 1), ("jpg", 3)])
def test_photographs_are_never_read_as_masks(tmp_path, suffix, channels):
    write_masks(tmp_path, lambda number, _: photo(number, channels=channels), suffix=suffix)
    assert "as photographs do" in messages(survey_of(tmp_path))


def test_indices_saved_as_jpeg_are_refused_until_the_classes_are_stated(tmp_path):
    write_masks(tmp_path, lambda _, mask: mask * 4, suffix="jpg", quality=90)
    assert "saved as JPEG" in messages(survey_of(tmp_path))
    assert survey_of(tmp_path, "data.classes={a: 0, b: 4}", "data.blended_edges=nearest").require_sound()


def test_a_stray_value_is_a_question(tmp_path):
    def with_slip(number, mask):
        mask = mask * 255
        mask[0, 0] = 254 * (number == 3)
        return mask

    write_masks(tmp_path, with_slip, size=(120, 120))
    survey = survey_of(tmp_path)
    assert "value 254 is on only 1 pixel" in messages(survey)
    values = [
        [info.value for info in survey_of(tmp_path, answer).require_sound().classes] for answer in offered(survey)
    ]
    assert values == [[0, 255], [0, 254, 255]]


def test_classes_one_pixel_thin_are_not_blends(tmp_path):
    def lines(number, _):
        mask = np.zeros((32, 40), np.uint8)
        mask[[3 + number, 15, 25], 2:30] = [[85], [170], [255]]
        return mask

    write_masks(tmp_path, lines)
    assert [value for _, value in classes_of(survey_of(tmp_path))] == [0, 85, 170, 255]


def test_a_label_outside_the_declared_classes_is_refused_or_skipped(tmp_path):
    truth = write_pairs(tmp_path, (0, 1))
    save(tmp_path / "masks/part2.png", truth.pop("part2") * 7)
    for classes in ("[good, crack]", "{good: 0, crack: 1}", "{0: good, 1: crack}"):
        assert "masks/part2.png has the value 7" in messages(survey_of(tmp_path, f"data.classes={classes}"))
    survey = survey_of(tmp_path, "data.classes=[good, crack]", "data.on_error=skip")
    assert_reads(survey, truth)
    assert [item.file for item in survey.description.skipped] == [str(tmp_path / "masks/part2.png")]


def test_classes_can_be_merged_by_value_colour_or_name(tmp_path):
    truth = write_pairs(tmp_path, [BLACK, BLUE, RED])
    merged = {name: mask > 0 for name, mask in truth.items()}
    assert_reads(survey_of(tmp_path, "data.classes={road: [0, 0, 0], thing: ['#0000c8', '200,0,0']}"), merged)
    save(tmp_path / "colors.txt", "0 0 0 road\n0 0 200 car\n200 0 0 bus\n")
    assert_reads(survey_of(tmp_path, "data.classes={road: road, vehicle: [Car, bus]}"), merged)
    assert "given to both" in messages(survey_of(tmp_path, "data.classes={a: [road, car], b: [car, bus]}"))


def test_a_few_numbered_instances_are_a_question(tmp_path):
    write_masks(tmp_path, lambda number, _: shapes(number, 2 + number % 4))
    assert "data.binary=true" in messages(survey_of(tmp_path))
    survey = survey_of(tmp_path, "data.binary=true")
    assert_reads(survey, {f"p{number}": shapes(number, 2 + number % 4) > 0 for number in range(8)})
    assert len(classes_of(survey_of(tmp_path, "data.binary=false"))) == 5


@pytest.mark.parametrize("name", ["void", "Unlabelled", "unlabeled", "__ignore__"])
def test_a_void_class_is_ignored(tmp_path, name):
    truth = write_pairs(tmp_path, (0, 1, 2))
    save(tmp_path / "classes.csv", f"value,name\n0,road\n1,car\n2,{name}\n")
    for stated in (
        [],
        [f"data.classes=[road, car, {name}]"],
        [f"data.classes={{road: 0, car: 1, {name}: 2}}"],
    ):
        survey = survey_of(tmp_path, *stated)
        assert_reads(survey, {key: np.where(mask == 2, 255, mask) for key, mask in truth.items()})
        assert f"Pixels labelled {name} are ignored." in "".join(survey.inferences)


def test_the_background_is_inferred_and_can_be_set(tmp_path):
    write_pairs(tmp_path, (255, 0))
    assert classes_of(survey_of(tmp_path)) == [("foreground", 0), ("background", 255)]
    assert any("The background is 255" in line for line in survey_of(tmp_path).inferences)
    assert survey_of(tmp_path, "data.background=0").description.background == 0
    assert "which is not one of the classes" in messages(survey_of(tmp_path, "data.background=9"))


def test_too_many_classes_are_refused(tmp_path):
    write_masks(
        tmp_path,
        lambda n, _: (np.arange(80, dtype=np.uint16) + 80 * n).reshape(8, 10).repeat(4, 0).repeat(4, 1),
    )
    assert "past the limit of 255" in messages(survey_of(tmp_path, "data.binary=false"))


@pytest.mark.parametrize("dtype", ["float32", "int16", "int32", "uint16", "bool"])
def test_tiff_masks_of_any_number_type(tmp_path, dtype):
    truth = write_masks(tmp_path, lambda _, mask: mask.astype(dtype), suffix="tif")
    assert_reads(survey_of(tmp_path), truth)


WRITERS = {
    "grey.png": lambda mask: mask,
    "rgb.bmp": lambda mask: Image.fromarray(mask).convert("RGB"),
    "rgba.png": lambda mask: Image.fromarray(mask).convert("RGBA"),
    "palette.png": lambda mask: with_palette(255 - mask, [(255 - level,) * 3 for level in range(256)]),
    "grey.gif": lambda mask: mask,
    "wide.tif": lambda mask: mask.astype(np.uint16),
}


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 254), min_size=2, max_size=5, unique=True).map(sorted),
    st.lists(st.sampled_from(sorted(WRITERS)), min_size=4, max_size=4),
)
def test_any_values_in_any_mix_of_formats_read_back(tmp_path_factory, values, formats):
    root, truth = tmp_path_factory.mktemp("masks"), {}
    for number, name in enumerate(formats):
        truth[str(number)] = shapes(number, len(values))
        save(root / f"images/{number}.png", photo(number))
        save(root / f"masks/{number}.{name[-3:]}", WRITERS[name](in_values(truth[str(number)], values)))
    survey = survey_of(root)
    assert [value for _, value in classes_of(survey)] == values
    assert_reads(survey, truth)
