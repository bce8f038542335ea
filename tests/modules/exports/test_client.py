"""docs/maskline_client.py, and its example in docs/serving.md, against `predict`."""

import shutil
import subprocess
import sys
import types

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from maskline import load_config, load_model
from maskline.modules.conversion.converter import make_export
from maskline.modules.data.decoding.images import conform, read_image
from maskline.modules.data.description import ClassInfo
from maskline.modules.exports.card import Normalisation
from maskline.modules.exports.export_file import ONNX_FILE, read_export, seal
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.inference.model import StoredModel
from maskline.modules.preprocessing.geometry import Geometry
from tests.exports import TILES, exported, random_network
from tests.modules.conversion.test_converter import CLASSES, labelled
from tests.modules.exports.test_requests import CLIENT, documented_client, example
from tests.samples import command_json, photo, random_for, save

pytestmark = pytest.mark.integration

THREE = [ClassInfo(name=name, value=index) for index, name in enumerate("abc")]
GEOMETRIES = {
    "shrunk": Geometry(height=48, width=64),
    "enlarged": Geometry(height=256, width=320),
    "tiles": TILES,
    "small tiles": TILES.model_copy(update={"scale": 0.63, "multiple": 16}),
    "large tiles": TILES.model_copy(update={"scale": 1.5, "width": 160}),
}
KINDS = {"uint8": (3, 0, 255), "uint16": (1, 0, 40_000), "int16": (2, -900, 900), "float32": (5, 0, 1)}


@pytest.fixture
def client(monkeypatch):
    return documented_client(monkeypatch)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    decisions = {"thresholds": {"crack": 0.6}, "min_region": {"crack": 6}}
    return exported(tmp_path_factory.mktemp("model"), classes=CLASSES, geometry=TILES, **decisions)


def test_with_no_maskline_it_gives_the_mask_that_predict_writes(model, tmp_path):
    shutil.copy(model.path / ONNX_FILE, tmp_path)
    save(tmp_path / "maskline_client.py", CLIENT)
    command_json(
        "predict", save(tmp_path / "photo.jpg", photo(0, (150, 200))), "--model", model.path, "--out", tmp_path / "out"
    )
    script = (
        f"import sys; sys.modules['maskline'] = None\n{example('is_flagged')}\nsys.stdout.buffer.write(mask.tobytes())"
    )
    mask = np.frombuffer(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path), np.uint8)
    assert mask.any()
    np.testing.assert_array_equal(mask.reshape(150, 200), Image.open(tmp_path / "out/photo.png"))


@pytest.mark.parametrize("dtype", KINDS)
def test_it_gives_the_masks_of_predict_for_every_kind_of_model(client, model, tmp_path, dtype):
    channels, low, high = KINDS[dtype]
    normalisation = Normalisation(mean=[(low + high) / 2] * channels, deviation=[(high - low) / 30] * channels)
    kind = {"channels": channels, "dtype": dtype, "normalisation": normalisation, "classes": THREE}
    card = read_export(model.path / ONNX_FILE).card.model_copy(update=kind)
    graph, network_file = to_onnx(random_network(channels, 3), card), tmp_path / "model.onnx"
    for name, geometry in GEOMETRIES.items():
        decisions = {"thresholds": {"a": 0.45}, "min_region": {"a": 5, "b": 9, "c": 7}, "background": len(name) % 3}
        del decisions["min_region"]["abc"[decisions["background"]]]
        network_file.write_bytes(seal(graph, card.model_copy(update=decisions | {"geometry": geometry})).content)
        for size in ((170, 230), (21, 9)):
            pixels = random_for(name).uniform(low, high, (*size, channels)).astype(dtype)
            layout = {"planarconfig": "contig", "photometric": "minisblack"} if channels > 1 else {}
            image = save(tmp_path / "image.tif", pixels.squeeze(), **layout)
            expected = load_model(network_file)(image)
            if size[0] > 100:  # the thresholds and smallest regions matter, and leave something
                assert len(np.unique(expected.mask)) > 1
                assert np.mean(expected.mask != expected.probabilities.argmax(-1)) > 0.002
            assert np.mean(client.Segmenter(network_file)(image) != expected.mask) <= 1e-3, (name, size)


@pytest.mark.parametrize(("area", "is_flagged"), [(None, True), (1, False)])
def test_it_passes_the_parts_that_predict_passes(client, model, tmp_path, area, is_flagged):
    image, file = save(tmp_path / "a.png", photo(0, (150, 200))), tmp_path / "model.onnx"
    card = read_export(model.path / ONNX_FILE).card
    graph = to_onnx(random_network(3, len(card.classes)), card)
    least = load_model(save(file, seal(graph, card).content))(image).score - 0.01
    save(file, seal(graph, card.model_copy(update={"min_score": least, "score_area": area})).content)
    prediction = load_model(file)(image)
    assert (prediction.score >= least, prediction.mask.any(), client.Segmenter(file)(image).any()) == (is_flagged,) * 3


@pytest.mark.parametrize("kind", ["onnx-int8", "litert"])
def test_it_runs_the_other_formats(client, model, tmp_path, monkeypatch, kind):
    content = make_export(StoredModel.read(model.path), kind, labelled(), load_config()).export.content
    file, image = save(tmp_path / "model", content), save(tmp_path / "a.png", photo(0, (150, 200)))
    expected = load_model(file)(image).mask
    # TensorFlow holds a copy of the same interpreter.
    monkeypatch.setitem(
        sys.modules, "ai_edge_litert.interpreter", types.SimpleNamespace(Interpreter=tf.lite.Interpreter)
    )
    assert expected.any()
    np.testing.assert_array_equal(client.Segmenter(file)(image), expected)
    with pytest.raises(ValueError, match="damaged or was changed"):
        client.Segmenter(save(file, content.replace(b'"crack":6', b'"crack":9')))


def test_it_reads_files_as_predict_does(client, tmp_path):
    colour, deep = photo(0), photo(1).astype(np.uint16) * 200
    files = [
        save(tmp_path / "grey.png", colour[..., 0]),
        save(tmp_path / "alpha.png", photo(0, channels=4)),
        save(tmp_path / "grey-alpha.png", photo(0, channels=2)),
        save(tmp_path / "palette.gif", Image.fromarray(colour).quantize()),
        save(tmp_path / "cmyk.jpg", Image.fromarray(colour).convert("CMYK")),
        save(tmp_path / "deep-grey.png", deep[..., 0]),
        save(tmp_path / "deep.png", bytes(imagecodecs.png_encode(deep))),
        save(tmp_path / "lzw.tif", deep, compression="lzw", byteorder=">"),
        save(tmp_path / "jpeg.tif", colour, compression="jpeg"),
        save(tmp_path / "alpha.tif", photo(0, channels=4), extrasamples=[2]),
        save(tmp_path / "planes.tif", np.moveaxis(deep, 2, 0), photometric="rgb", planarconfig="separate"),
        save(tmp_path / "imagej.tif", np.moveaxis(deep, 2, 0), imagej=True, metadata={"axes": "CYX"}),
        save(tmp_path / "doubles.tif", colour[..., 0] / 255, extratags=[(42113, "s", 0, "-9999")]),
    ]
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        files.append(save(tmp_path / f"turned-{orientation}.jpg", colour, exif=exif))
    for file in files:
        raster = read_image(file)
        for kind in ((1, raster.pixels.dtype.name), (3, raster.pixels.dtype.name)):
            np.testing.assert_array_equal(client.read_pixels(file, *kind), conform(raster, *kind), file.name)


def test_it_refuses_what_it_would_misread(client, tmp_path):
    grey = photo(0)[..., 0]
    for file, finding in (
        (save(tmp_path / "deep.png", grey.astype(np.uint16)), "needs uint8"),
        (save(tmp_path / "nodata.tif", grey, extratags=[(42113, "s", 0, str(grey[0, 0]))]), "nodata"),
        (save(tmp_path / "cut.png", np.dstack([photo(0), (grey > 99) * np.uint8(255)])), "transparent"),
        (save(tmp_path / "turned.tif", grey, extratags=[(274, "H", 1, 6)]), "plain"),
        (save(tmp_path / "inverted.tif", grey, photometric="miniswhite"), "plain"),
        (save(tmp_path / "pages.tif", np.stack([grey] * 3), photometric="minisblack"), "plain"),
    ):
        with pytest.raises(ValueError, match=finding):
            client.read_pixels(file, 3, "uint8")
