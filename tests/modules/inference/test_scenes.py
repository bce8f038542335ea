import numpy as np
import pytest
import tifffile

from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.decoding.rasters import NODATA_TAG, UnreadableError
from maskline.modules.inference import scenes
from maskline.modules.inference.scenes import Scene, open_scene, tiff_facts
from tests.exports import card_for
from tests.samples import photo, save

GREY = {"photometric": "minisblack"}
LAYOUTS = {
    "one plain strip": (3, "uint8", {}),
    "big-endian": (1, "uint16", {"byteorder": ">"}),
    "plain tiles": (3, "uint8", {"tile": (32, 48)}),
    "packed strips": (1, "uint16", {"compression": "lzw", "predictor": True, "rowsperstrip": 7, "byteorder": ">"}),
    "jpeg tiles": (3, "uint8", {"compression": "jpeg", "tile": (32, 32)}),
    "bands together": (6, "float32", {"compression": "zlib", "tile": (32, 32), "planarconfig": "contig", **GREY}),
    "bands apart": (6, "uint16", {"compression": "zlib", "tile": (32, 32), "planarconfig": "separate", **GREY}),
    "plain bands apart": (6, "int16", {"planarconfig": "separate", **GREY}),
    "a page for each band": (6, "uint16", {"compression": "zlib", "rowsperstrip": 16, "metadata": {"axes": "CYX"}}),
    "white is zero": (1, "uint8", {"photometric": "miniswhite", "compression": "zlib", "rowsperstrip": 9}),
}


@pytest.fixture(autouse=True)
def everything_is_huge(monkeypatch):
    monkeypatch.setattr(scenes, "HUGE_PIXELS", 100)
    monkeypatch.setattr(scenes, "read_image", lambda *_: pytest.fail("it was read whole"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_read_in_parts_are_those_of_the_whole_file(tmp_path, layout):
    channels, dtype, options = LAYOUTS[layout]
    pixels = photo(layout, (101, 83), channels).astype(dtype) * (1 if dtype == "uint8" else 100)
    first = options.get("planarconfig") == "separate" or "metadata" in options
    path = save(tmp_path / "a.tif", np.moveaxis(pixels, 2, 0) if first else pixels, **options)
    whole = read_image(path).pixels
    assert whole.shape == (101, 83, channels)
    with open_scene(path, (), tiff_facts(path), card_for(channels, dtype)) as scene:
        assert scene.size == (101, 83)
        for top, bottom in ((0, 40), (30, 64), (64, 65), (60, 101), (5, 6)):
            np.testing.assert_array_equal(scene.rows(top, bottom), whole[top:bottom])


def test_nodata_is_filled_alike_in_parts_and_whole(tmp_path):
    pixels = photo(0, (600, 21), 1).astype(np.int16)
    pixels[250:300, 3:] = -9999
    path = save(
        tmp_path / "a.tif", pixels, compression="zlib", rowsperstrip=16, extratags=[(NODATA_TAG, "s", 0, "-9999")]
    )
    whole = Scene.of(read_image(path), card := card_for(1, "int16"))
    with open_scene(path, (), tiff_facts(path), card) as scene:
        np.testing.assert_array_equal(scene.rows(240, 310), whole.rows(240, 310))
        np.testing.assert_array_equal(scene.missing_in(0, 600), pixels == -9999)
        assert scene.rows(250, 251)[0, -1, 0] == round(pixels[pixels >= 0].mean())


@pytest.mark.parametrize("options", [{}, {"tile": (32, 32)}, {"tile": (32, 32), "compression": "zlib"}])
def test_a_file_that_is_cut_short_is_unreadable(tmp_path, options):
    path = save(tmp_path / "a.tif", photo(0, (128, 128)), **options)
    assert tifffile.TiffFile(path).pages.first.offset < 100
    path.write_bytes(path.read_bytes()[:-2000])
    with (
        pytest.raises(UnreadableError, match="damaged or cut short"),
        open_scene(path, (), tiff_facts(path), card_for()) as scene,
    ):
        scene.rows(0, 128)
    with pytest.raises(UnreadableError, match="damaged or cut short"):
        read_image(path)
