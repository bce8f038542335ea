import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from maskline import InputError, Model, load_model
from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.records import decode_mask, encode_mask
from maskline.modules.evaluation.examples import Example
from maskline.modules.evaluation.tfma.extractor import PredictedMasks, forget_other_models
from tests.exports import TILES, exported
from tests.samples import described, photo, save


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("model"))


def raw(model, image):
    """Through the `pixels` signature. The ONNX file must agree."""
    portable = load_model(model.path)(image)
    prediction = model.segment(Raster(image) if isinstance(image, np.ndarray) else read_image(image))
    assert np.mean(portable.mask != prediction.mask) <= 1e-3
    return prediction


def served_files(model, paths):
    loaded, files = tf.saved_model.load(str(model.path)), np.array([path.read_bytes() for path in paths], object)
    return loaded.signatures["serving_default"](image_bytes=files)["mask_bytes"].numpy().tolist()


def served(model, path):
    return decode_mask(served_files(model, [path])[0])


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("endian", ["<", ">"])
@pytest.mark.parametrize("orientation", range(10))
def test_both_signatures_see_the_upright_image(model, tmp_path, orientation, endian, suffix):
    exif = Image.Exif()
    exif.endian = endian
    exif[271], exif[274] = "maker", orientation
    size = (40, 32) if 5 <= orientation <= 8 else (32, 40)
    path = save(tmp_path / f"a.{suffix}", photo(orientation, size), exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))[..., 2] > 128
    np.testing.assert_array_equal(raw(model, path).mask, expected)
    np.testing.assert_array_equal(served(model, path), expected)


@pytest.mark.parametrize("block", [b"Exif\0\0", b"Exif\0\0MM\0*\xff\xff\xff\xff", b"Exif\0\0II*\0\x08\0\0\0\x09\0"])
def test_damaged_exif_is_no_orientation(model, tmp_path, block):
    path = save(tmp_path / "a.jpg", photo(0), exif=block)
    np.testing.assert_array_equal(served(model, path), np.asarray(Image.open(path))[..., 2] > 128)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("L", "png"), ("P", "png"), ("RGBA", "png"), ("LA", "png"), ("P", "gif")],
)
def test_ordinary_modes_are_converted_alike(model, tmp_path, mode, suffix):
    path = save(tmp_path / f"a.{suffix}", Image.fromarray(photo(1)).convert(mode))
    expected = np.asarray(Image.open(path).convert("RGB"))[..., 2] > 128
    np.testing.assert_array_equal(raw(model, path).mask, expected)
    np.testing.assert_array_equal(served(model, path), expected)


@pytest.mark.parametrize("size", [(1, 1), (300, 300), (358, 1201)])
def test_any_size_comes_back_at_its_size(model, tmp_path, size):
    prediction = raw(model, photo(2, size))
    assert prediction.probabilities.shape == (*size, 2)
    np.testing.assert_allclose(prediction.probabilities.sum(-1), 1, atol=1e-5)
    np.testing.assert_array_equal(served(model, save(tmp_path / "a.png", photo(2, size))), prediction.mask)


@pytest.mark.parametrize("count", [0, 8, 19])
def test_a_request_of_any_length_and_sizes_is_answered_in_order(model, tmp_path, count):
    paths = [save(tmp_path / f"{number}.png", photo(number, (20 + number, 50 - number))) for number in range(count)]
    for path, png in zip(paths, served_files(model, paths), strict=True):
        np.testing.assert_array_equal(decode_mask(png), raw(model, path).mask)


def test_sixteen_bits_are_kept_and_another_depth_is_refused(model, tmp_path):
    deep = exported(tmp_path / "model", 1, "uint16", middle=30128)
    pixels = photo(3, channels=1).astype(np.uint16) + 30000
    path = save(tmp_path / "deep.png", pixels)
    np.testing.assert_array_equal(raw(deep, path).mask, pixels > 30128)
    np.testing.assert_array_equal(served(deep, path), pixels > 30128)

    shallow = save(tmp_path / "shallow.png", photo(3, channels=1))
    with pytest.raises(InputError, match=r"shallow\.png is 8-bit, but 16-bit is needed"):
        raw(deep, shallow)
    for wrong_model, wrong_file in ((deep, shallow), (model, path)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="This model takes"):
            served(wrong_model, wrong_file)


def test_many_channels_go_through_pixels(tmp_path):
    many = exported(tmp_path / "model", 13, "float32")
    pixels = photo(4, channels=13).astype(np.float32)
    np.testing.assert_array_equal(raw(many, save(tmp_path / "a.tif", pixels)).mask, pixels[..., 12] > 128)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`pixels` signature"):
        served(many, save(tmp_path / "a.png", photo(4)))


def test_tiles_thresholds_and_the_smallest_region_are_inside_both_signatures(tmp_path):
    tuned = exported(tmp_path / "model", geometry=TILES, thresholds={"light": 0.9}, min_region={"light": 5})
    image, expected = np.zeros((210, 333, 3), np.uint8), np.zeros((210, 333), bool)
    image[100, 3:330], expected[100, 3:330] = 255, True  # one pixel wide, through every tile of its row
    image[10:20, 10:20] = 145  # a probability of 0.84
    image[200:202, 200:202] = 255
    np.testing.assert_array_equal(raw(tuned, image).mask, expected)
    np.testing.assert_array_equal(served(tuned, save(tmp_path / "a.png", image)), expected)


@pytest.mark.parametrize("pixels", [(1, 1), (1, 1, 1)])
def test_a_mask_is_predicted_once_for_each_model_and_a_damaged_one_again(model, tmp_path, monkeypatch, pixels):
    root, path = tmp_path / "masks", save(tmp_path / "a.png", photo(5))
    calls, real = [], Model.network
    expected = served(model, path)
    monkeypatch.setattr(Model, "network", lambda *arguments: calls.append(1) or real(*arguments))

    def mask_of(owner):
        data = described(pixels=pixels)
        data = data.model_copy(update={"classes": (*owner.card.classes, *data.classes[2:])})
        example = Example(path.read_bytes(), True, "uint8", encode_mask(expected))
        mask, levels, _ = PredictedMasks(owner.path, str(root), data).of(example)
        assert levels is None if len(pixels) > 2 else np.array_equal(levels > 3, mask)
        return mask

    assert np.array_equal(mask_of(model), expected) and np.array_equal(mask_of(model), expected)
    assert len(calls) == 1
    (kept,) = root.glob("*/*")
    kept.write_bytes(kept.read_bytes()[:-20])
    assert np.array_equal(mask_of(model), expected) and len(calls) == 2

    other = exported(tmp_path / "other", middle=200)
    assert mask_of(other).sum() < expected.sum()
    forget_other_models(str(root), [other.path])
    assert not kept.exists() and len(list(root.glob("*/*"))) == 1
