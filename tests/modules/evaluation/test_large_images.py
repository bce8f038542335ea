"""A large image is predicted and counted in bands, and must score as it would whole."""

import tracemalloc

import numpy as np
import pytest

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import ClassInfo
from maskline.modules.data.records import encode_mask
from maskline.modules.evaluation.examples import Example
from maskline.modules.evaluation.scoring import predict_for_scoring
from maskline.modules.evaluation.tfma.extractor import PredictedMasks
from maskline.modules.inference import predictor
from maskline.modules.inference.agreement import compare
from maskline.modules.inference.model import Model
from maskline.modules.preprocessing.geometry import Geometry
from maskline.modules.tasks.counts import Predicted, Truth
from tests.evaluations import described
from tests.exports import TILES, exported, random_network
from tests.samples import photo, save


@pytest.mark.parametrize("at_once", [1, 70, 333, 1000])
@pytest.mark.parametrize("block", [1, 3, 17])
def test_counts_do_not_depend_on_the_bands(monkeypatch, at_once, block):
    random, data = np.random.default_rng(block), described(pixels=(1, 1, 1))
    truth = random.choice(np.uint8([0, 0, 1, 1, 2, 255]), (61, 35)).repeat(block, 0).repeat(block, 1)[:61, :35]
    mask = np.where(random.random(truth.shape) < 0.1, truth % 255, 0).astype(np.uint8)
    predicted = Predicted(mask, random.integers(0, 9, truth.shape, np.uint8))
    whole = Truth(truth, data).count(predicted)
    monkeypatch.setattr("maskline.modules.tasks.counts.PIXELS_AT_ONCE", at_once)
    np.testing.assert_equal(Truth(truth, data).count(predicted), whole)


@pytest.mark.parametrize("geometry", [TILES, Geometry(height=32, width=40)], ids=["tiles", "resize"])
def test_bands_give_the_signatures_answer_without_calling_them(tmp_path, monkeypatch, geometry):
    # This middle leaves no probability exactly on a threshold, where rounding would decide.
    saved = exported(
        tmp_path / "model", middle=128.1237, geometry=geometry, thresholds={"light": 0.7}, min_region={"light": 9}
    )
    pixels = np.tile(photo(1), (4, 3, 1))
    whole = predict_for_scoring(saved, Raster(pixels))
    assert 0 < whole.mask.mean() < 1
    monkeypatch.setattr(predictor, "_MOST_WHOLE_VALUES", 100)
    monkeypatch.delattr(type(saved), "segment")
    for runtime in ("tensorflow", "onnxruntime"):
        np.testing.assert_equal(predict_for_scoring(Model.load(saved.path, runtime), Raster(pixels)), whole)

    example = Example(save(tmp_path / "a.png", pixels).read_bytes(), True, "uint8", encode_mask(whole.mask))
    data = described(pixels=(1, 1, 1))
    data = data.model_copy(update={"classes": (*saved.card.classes, *data.classes[2:])})
    np.testing.assert_equal(PredictedMasks(saved.path, str(tmp_path / "kept"), data).of(example).mask, whole.mask)


def test_the_probabilities_of_a_large_image_are_never_in_memory_whole(tmp_path):
    classes = [ClassInfo(name=str(value), value=value) for value in range(20)]
    model = Model.load(exported(tmp_path / "model", network=random_network(classes=20), classes=classes).path)
    image = Raster(np.random.default_rng(0).integers(0, 256, (1800, 1800, 3), np.uint8))
    tracemalloc.start()
    try:
        assert predict_for_scoring(model, image).mask.shape == (1800, 1800)
        assert tracemalloc.get_traced_memory()[1] < 0.5 * 1800**2 * 20 * 4
    finally:
        tracemalloc.stop()


def test_an_export_is_checked_alike_in_bands(tmp_path, monkeypatch):
    original, other = (exported(tmp_path / str(at), middle=at, geometry=TILES, onnx=False) for at in (128, 131))
    images = [Raster(np.tile(photo(1), (4, 3, 1)))]
    whole = compare(original, other, images)
    assert whole.differing > 0 and 0 < whole.drifting < 1
    monkeypatch.setattr(predictor, "_MOST_WHOLE_VALUES", 100)
    monkeypatch.delattr(type(original), "segment")
    assert compare(original, other, images) == whole and compare(original, original, images).drifting == 0
