import re
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.decoding.rasters import UnreadableError, decode_raster
from maskline.modules.data.records import decode_raw_image
from tests.samples import assert_reads, messages, photo, record_of, save, shapes, survey_of, write_pairs


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_images_are_upright(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    if suffix == "tif":
        path = save(tmp_path / "a.tif", photo(0), extratags=[(274, "H", 1, orientation)])
        reference = save(tmp_path / "a.png", photo(0), exif=exif)
    else:
        path = reference = save(tmp_path / f"a.{suffix}", photo(0), exif=exif)
    np.testing.assert_array_equal(read_image(path).pixels, ImageOps.exif_transpose(Image.open(reference)))


def test_a_record_holds_the_upright_image(tmp_path):
    write_pairs(tmp_path)
    exif = Image.Exif()
    exif[274] = 3
    save(tmp_path / "images/part0.png", photo(0), exif=exif)
    survey = survey_of(tmp_path)
    turned, plain = (record_of(survey, sample) for sample in survey.samples[:2])
    np.testing.assert_array_equal(decode_raw_image(turned["image"][0], 32, 40, "uint8"), photo(0)[::-1, ::-1])
    assert plain["image"] == [(tmp_path / "images/part1.png").read_bytes()]


def test_a_mask_of_another_size_names_both_files(tmp_path):
    write_pairs(tmp_path)
    save(tmp_path / "masks/part1.png", shapes(0, size=(16, 20)) * 255)
    expected = f"{tmp_path}/masks/part1.png is 20x16, but {tmp_path}/images/part1.png is 40x32."
    assert expected in messages(survey_of(tmp_path))


def test_content_decides_and_ordinary_modes_convert(tmp_path):
    truth = write_pairs(tmp_path)
    for number, (mode, kind) in enumerate(
        [("P", "GIF"), ("CMYK", "JPEG"), ("L", "JPEG"), ("RGBA", "PNG"), ("LA", "PNG")]
    ):
        (tmp_path / f"images/part{number}.png").unlink()
        save(tmp_path / f"images/part{number}.jpg", Image.fromarray(photo(number)).convert(mode), format=kind)
    survey = survey_of(tmp_path)
    assert_reads(survey, truth)
    assert survey.description.channels == 3
    for sample in survey.samples:
        record = record_of(survey, sample)
        if not record["is_file"][0]:
            stored = decode_raw_image(record["image"][0], 32, 40, "uint8")
            np.testing.assert_array_equal(stored, Image.open(sample.pair.image).convert("RGB"))


def test_every_broken_file_is_named_at_once(tmp_path):
    write_pairs(tmp_path)
    jpeg = save(tmp_path / "whole.jpg", photo(0))
    broken = {
        "images/part0.png": jpeg.read_bytes()[:800],
        "images/part1.png": b"",
        "masks/part2.png": b"<html>",
    }
    jpeg.unlink()
    for name, content in broken.items():
        save(tmp_path / name, content)
    assert sorted(problem.file for problem in survey_of(tmp_path).errors) == [str(tmp_path / n) for n in broken]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 6, 13])
def test_tiffs_keep_their_depth_and_channels(tmp_path, dtype, channels):
    pixels = (photo(0, channels=13)[..., :channels] * (1 if dtype == "uint8" else 101.0)).astype(dtype)
    planes = np.moveaxis(pixels, 2, 0)
    pages = {"photometric": "minisblack", "compression": "lzw", "metadata": {"axes": "CYX"}}
    ways = {"default": (pixels, {}), "pages": (planes, pages), "ome": (planes, pages | {"ome": True})}
    ways["imagej"] = (planes, pages | {"imagej": True})
    if channels > 1:
        ways["planar"] = (planes, {"photometric": "minisblack", "planarconfig": "separate", "metadata": None})
        ways["contiguous"] = (
            pixels,
            {"photometric": "minisblack", "planarconfig": "contig", "byteorder": ">"},
        )
    for name, (array, options) in ways.items():
        read = read_image(save(tmp_path / f"{name}.tif", array, **options)).pixels
        np.testing.assert_array_equal(read, pixels, strict=True, err_msg=name)


def test_16_bit_colour_png_keeps_its_low_bytes(tmp_path):
    pixels = photo(0).astype(np.uint16) + 1000
    np.testing.assert_array_equal(read_image(save(tmp_path / "a.png", imagecodecs.png_encode(pixels))).pixels, pixels)


def test_a_fourth_band_is_kept_and_opaque_alpha_is_not(tmp_path):
    write_pairs(tmp_path)
    for number in range(8):
        save(tmp_path / f"images/part{number}.png", photo(number, channels=4))
    assert survey_of(tmp_path).description.channels == 4
    for number in range(8):
        save(tmp_path / f"images/part{number}.png", Image.fromarray(photo(number)).convert("RGBA"))
    assert survey_of(tmp_path).description.channels == 3


def test_an_image_of_another_depth_is_named(tmp_path):
    write_pairs(tmp_path)
    save(tmp_path / "images/part4.png", photo(4, channels=1).astype(np.uint16))
    assert "part4.png is 16-bit, but most images are 8-bit" in messages(survey_of(tmp_path))


def test_nan_and_stacks_are_refused(tmp_path):
    with pytest.raises(UnreadableError, match="NaN"):
        read_image(save(tmp_path / "a.tif", np.full((8, 8), np.nan, np.float32)))
    with pytest.raises(UnreadableError, match="stack"):
        read_image(save(tmp_path / "b.tif", np.zeros((5, 8, 8), np.uint8), imagej=True, metadata={"axes": "ZYX"}))


def save_frames(path, mode="L", sizes=((32, 40),) * 3):
    first, *rest = (Image.fromarray(photo(at, size)).convert(mode) for at, size in enumerate(sizes))
    first.save(path, save_all=True, append_images=rest)


STACKS = {
    "pages.tif": save_frames,
    "cmyk.tif": lambda path: save_frames(path, "CMYK"),
    "sizes.tif": lambda path: save_frames(path, sizes=((32, 40), (30, 44))),
    "array.tif": lambda path: save(path, np.moveaxis(photo(0), 2, 0), photometric="minisblack"),
    "narrow.tif": lambda path: save_frames(path, sizes=((32, 3),) * 40),
    **{f"frames.{ending}": save_frames for ending in ("gif", "png", "webp", "avif")},
}


@pytest.mark.parametrize("name", STACKS)
def test_pages_and_frames_are_neither_blended_nor_dropped(tmp_path, name):
    write_pairs(tmp_path)
    STACKS[name](stack := tmp_path / "images" / name)
    save(tmp_path / "masks" / f"{stack.stem}.png", shapes(0) * 255)
    assert re.search(rf"{name} (has \d+ pages|holds several|is an animation)", messages(survey_of(tmp_path)))


def test_a_thumbnail_and_a_camera_s_second_picture_are_no_frames(tmp_path):
    save_frames(tmp_path / "a.tif", "RGB", ((32, 40), (6, 8)))
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").pixels, photo(0))
    save_frames(tmp_path / "a.mpo", "RGB")
    np.testing.assert_array_equal(read_image(tmp_path / "a.mpo").pixels, Image.open(tmp_path / "a.mpo"))


def test_any_size_is_read(tmp_path):
    truth = write_pairs(tmp_path)
    for name, size in (("dot", (1, 1)), ("strip", (358, 1201))):
        truth[name] = np.ones(size, np.uint8)
        save(tmp_path / f"images/{name}.png", photo(name, size))
        save(tmp_path / f"masks/{name}.png", truth[name] * 255)
    assert_reads(survey_of(tmp_path, "data.background=0"), truth)


@pytest.mark.parametrize(("portraits", "is_mixed"), [(1, False), (2, True), (8, True), (10, False)])
def test_orientations_are_mixed_if_a_fifth_of_the_images_differ(tmp_path, portraits, is_mixed):
    for number in range(10):
        size = (40, 32) if number < portraits else (32, 40)
        save(tmp_path / f"images/{number}.png", photo(number, size))
        save(tmp_path / f"masks/{number}.png", shapes(number, size=size) * 255)
    assert survey_of(tmp_path).require_sound().mixed_orientation == is_mixed


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    png = bytearray(save(tmp_path / "a.png", photo(0)).read_bytes())
    png[16:24] = struct.pack(">II", 100_000, 100_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(UnreadableError, match="past the limit"):
        decode_raster(bytes(png))


@given(st.sampled_from(["png", "jpg", "tif", "bmp", "gif", "webp"]), st.floats(0, 0.9))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, suffix, share):
    whole = save(tmp_path_factory.mktemp("cut") / f"a.{suffix}", photo(0)).read_bytes()
    with pytest.raises(UnreadableError):
        decode_raster(whole[: int(len(whole) * share)])
