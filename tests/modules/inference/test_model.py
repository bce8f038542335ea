"""NumPy's resizing, tiles and decisions against those in the SavedModel."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy import ndimage

from maskline import InputError, load_model
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import ClassInfo
from maskline.modules.exports.card import CARD_FILE, read_card
from maskline.modules.exports.export_file import ONNX_FILE, RELEASE_FILE, WEIGHTS_FILE, checksums_of, read_export, seal
from maskline.modules.inference import predictor, runtimes
from maskline.modules.inference.scenes import Scene
from maskline.modules.preprocessing.geometry import Geometry
from maskline.modules.releases.serving_folder import Release
from maskline.modules.tasks.decoding import MaskBuilder
from maskline.pipeline.serving import serve
from tests.exports import TILES, card_for, exported, random_network
from tests.samples import photo, save

pytestmark = pytest.mark.integration

THREE = [ClassInfo(name=name, value=index) for index, name in enumerate("abc")]
SCALED = [{"scale": 0.63}, {"scale": 1.5}, {"scale": 0.5, "multiple": 16}]
GEOMETRIES = [Geometry(height=48, width=64), TILES, *(TILES.model_copy(update=changes) for changes in SCALED)]


@pytest.fixture(scope="module", params=GEOMETRIES, ids=lambda geometry: f"{geometry.mode}-{geometry.scale}")
def pair(request, tmp_path_factory):
    tuned = {"thresholds": {"b": 0.4}, "min_region": {"c": 4}, "classes": THREE, "geometry": request.param}
    saved = exported(tmp_path_factory.mktemp("model"), network=random_network(classes=3), **tuned)
    return saved, load_model(saved.path)


@settings(max_examples=12)
@given(st.integers(1, 330), st.integers(1, 330), st.sampled_from([2**10, 2**22]))
def test_onnxruntime_gives_the_answers_of_the_saved_model_in_bands_of_any_size(pair, height, width, at_once):
    (saved, portable), image = pair, photo((height, width), (height, width))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predictor, "_VALUES_AT_ONCE", at_once)
        expected, actual = saved.segment(Raster(image)), portable(image)
    assert portable.runtime == "onnxruntime"
    assert np.sum(actual.mask != expected.mask) <= max(2, 1e-3 * height * width)  # a close call may go either way
    assert np.abs(actual.probabilities - expected.probabilities).mean() < 2e-4


def test_tiles_in_threads_and_other_runtimes_change_nothing(pair):
    (saved, portable), image = pair, photo(0, (250, 300))
    scene = Scene.of(Raster(image), saved.card)
    expected = np.concatenate(list(portable.logits(scene)), 1)
    assert len(np.unique(expected.argmax(0))) > 1
    for runtime in ("onnxruntime", "openvino", "tensorflow"):
        actual = np.concatenate(list(load_model(saved.path, runtime).logits(scene, threads=2)), 1)
        np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.skipif(not runtimes.has_bfloat16(), reason="the processor has no bfloat16")
def test_bfloat16_gives_nearly_the_same_answers(pair):
    (saved, portable), image = pair, photo(0, (250, 300))
    drift = np.abs(load_model(saved.path, "openvino-bf16")(image).probabilities - portable(image).probabilities)
    assert 1e-5 < drift.mean() < 0.02


def test_bfloat16_is_refused_for_pixels_that_it_would_round(tmp_path):
    with pytest.raises(InputError, match="takes uint16 images, and openvino-bf16 keeps only 8 bits"):
        load_model(exported(tmp_path, dtype="uint16", middle=30000).path, "openvino-bf16")


@pytest.mark.parametrize(
    ("lack", "runtime", "finding"),
    [("has_openvino", "openvino", "is not installed"), ("has_bfloat16", "openvino-bf16", "can't compute in bfloat16")],
)
def test_a_runtime_that_the_machine_lacks_is_not_blamed_on_the_model(tmp_path, monkeypatch, lack, runtime, finding):
    version = exported(tmp_path / "serving/1").path
    monkeypatch.setattr(runtimes, lack, lambda: False)
    with pytest.raises(InputError, match=finding):
        load_model(version, runtime)
    with pytest.raises(InputError, match=finding):
        serve(model=version.parent, runtime=runtime, port=0)


@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=20), elements=st.integers(0, 2), fill=st.nothing()),
    st.integers(1, 7),
    st.integers(0, 2),
)
def test_regions_that_cross_bands_are_those_of_scipy(mask, rows, background):
    least = {name: 3 for name in "abc" if name != "abc"[background]}
    drawing = MaskBuilder(card_for(classes=THREE, background=background, min_region=least), with_regions=True)
    logits = (mask == np.arange(3)[:, None, None]) * (1 + np.arange(mask.shape[1], dtype=np.float32) / 9)
    for top in range(0, len(mask), rows):
        drawing.add(logits[:, top : top + rows])

    confidence, regions, kept = (np.exp(logits) / np.exp(logits).sum(0)).max(0), [], np.full_like(mask, background)
    for index in {0, 1, 2} - {background}:
        labels = ndimage.label(mask == index, np.ones((3, 3)))[0]
        for label, (down, across) in enumerate(ndimage.find_objects(labels), start=1):
            if (inside := labels == label).sum() >= 3:
                kept[inside] = index
                box = across.start, down.start, across.stop - across.start, down.stop - down.start
                regions.append(("abc"[index], inside.sum(), *box, confidence[inside].mean()))
    np.testing.assert_array_equal(np.concatenate(list(drawing.bands())), kept)
    found = sorted(
        tuple(vars(region).values())[:7] for region in drawing.regions(lambda top, bottom: mask[top:bottom, :, None])
    )
    assert [region[:-1] for region in found] == [region[:-1] for region in sorted(regions)]
    assert [region[-1] for region in found] == pytest.approx([region[-1] for region in sorted(regions)], abs=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("plain")).path


def test_a_path_a_pillow_image_and_an_array_give_one_answer(folder, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    path, model = save(tmp_path / "a.png", np.rot90(photo(0)), exif=exif), load_model(folder / ONNX_FILE)
    for image in (path, str(path), Image.open(path), photo(0)):
        prediction = model(image)
        np.testing.assert_array_equal(prediction.mask, photo(0)[..., 2] > 128)
        np.testing.assert_array_equal(prediction.probabilities.argmax(-1), prediction.mask)
        assert prediction.class_names == ("dark", "light")
    for wrong, finding in ((photo(0) / 255, "is float, but 8-bit"), (photo(0)[None], "has the shape")):
        with pytest.raises(InputError, match=finding):
            model(wrong)


def published(folder, copy, checked):
    """Copies the model, with a record of these files' checksums."""
    checksums = {name: checksum for name, checksum in checksums_of(folder).items() if checked(name)}
    save(shutil.copytree(folder, copy) / RELEASE_FILE, Release(fingerprint="", checksums=checksums).model_dump_json())
    return copy


RECORDS = {"none": lambda name: False, "the SavedModel's": lambda name: "assets" not in name, "all": lambda name: True}


@pytest.mark.parametrize("record", RECORDS)  # each is what some release wrote
@pytest.mark.parametrize("fault", ["an edited card", "a flipped bit", "cut short", "another model's", "other weights"])
def test_a_change_to_any_file_that_decides_a_mask_is_refused(folder, tmp_path, record, fault):
    copy = published(folder, tmp_path / "copy", RECORDS[record])
    assert load_model(copy).runtime == "onnxruntime"
    export = read_export(copy / ONNX_FILE)
    other = export.card.model_copy(update={"export": export.card.export.model_copy(update={"saved_model": "other"})})
    name, content = {
        "an edited card": (
            CARD_FILE,
            read_card(copy).model_copy(update={"min_region": {"light": 9999}}).model_dump_json(),
        ),
        "a flipped bit": (ONNX_FILE, export.content[:200] + bytes([export.content[200] ^ 1]) + export.content[201:]),
        "cut short": (ONNX_FILE, export.content[:300]),
        "another model's": (ONNX_FILE, seal(export.content, other).content),
        "other weights": (WEIGHTS_FILE, (copy / WEIGHTS_FILE).read_bytes()[::-1]),
    }[fault]
    save(copy / name, content)
    for runtime in (None, "tensorflow"):
        with pytest.raises(InputError, match="The model is damaged"):
            load_model(copy, runtime)
    if fault in ("a flipped bit", "cut short"):
        with pytest.raises(InputError, match=r"model\.onnx"):
            load_model(copy / ONNX_FILE)


def test_tensorflow_runs_only_a_version_that_never_had_an_onnx_file(folder, tmp_path):
    lost = published(folder, tmp_path / "lost", RECORDS["all"])
    without = published(folder, tmp_path / "without", lambda name: name != ONNX_FILE)
    for copy in (lost, without):
        (copy / ONNX_FILE).unlink()
    with pytest.raises(InputError, match=r"model\.onnx is missing"):
        load_model(lost)
    with pytest.warns(UserWarning, match="TensorFlow runs the model"):
        np.testing.assert_array_equal(load_model(without)(photo(0)).mask, photo(0)[..., 2] > 128)
    save(without / CARD_FILE, read_card(without).model_copy(update={"thresholds": {"light": 0.9}}).model_dump_json())
    with pytest.raises(InputError, match=r"maskline\.json is not the file that was published"):
        load_model(without)
