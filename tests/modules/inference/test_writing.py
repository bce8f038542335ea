import numpy as np
import pytest
import tifffile
from PIL import Image

from maskline.modules.data.description import ClassInfo
from maskline.modules.inference.batch.image_writers import in_own_values, read_stamp, write_png, write_tiff
from tests.samples import photo


@pytest.mark.parametrize(("write", "suffix"), [(write_png, "png"), (write_tiff, "tif")])
@pytest.mark.parametrize(
    ("values", "colours", "mode"),
    [
        ((2, 1), (None, None), "L"),
        ((0, 1000), (None, None), "I;16"),
        (((0, 0, 0), (9, 8, 7)), (None, None), "RGB"),
        ((0, 15), ((0, 0, 0), (192, 128, 128)), "P"),
    ],
)
@pytest.mark.parametrize("size", [(1, 1), (530, 300)])
def test_masks_come_back_in_the_values_of_the_data(tmp_path, write, suffix, values, colours, mode, size):
    classes = [ClassInfo(name=str(v), value=v, palette_colour=c) for v, c in zip(values, colours, strict=True)]
    mask, path = photo(0, size, 1) % 2, tmp_path / f"mask.{suffix}"
    write(path, in_own_values(size, (mask[top : top + 70] for top in range(0, size[0], 70)), classes), "a:b")
    with Image.open(path) as image:
        assert image.mode == mode
        np.testing.assert_array_equal(image, np.array(values)[mask])
        if mode == "P":
            np.testing.assert_array_equal(image.convert("RGB"), np.array(colours)[mask])
    assert suffix == "png" or not tifffile.TiffFile(path).pages.first.is_tiled  # which ImageJ couldn't open
    assert read_stamp(path, whole=True) == "a:b"
    path.write_bytes(path.read_bytes()[:-16])
    assert (read_stamp(path), read_stamp(path, whole=True)) == ("a:b", None)
