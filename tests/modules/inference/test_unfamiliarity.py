import json

import numpy as np
import pytest
from scipy import ndimage

from maskline import load_model
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.statistics import appearance_of, usual_ranges
from maskline.modules.exports.card import Neighbours, TrainingSummary, embedding_of
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.unfamiliarity import Examination, Unfamiliarity, drift_warnings
from maskline.modules.models.network import deepest_features
from tests.exports import exported, random_network
from tests.samples import command_json, random_for, save
from tests.servers import serving, upload

pytestmark = pytest.mark.integration
SIZE = (32, 40)


def texture(key, size=SIZE):
    noise = random_for(key).normal(0, 1, (*size, 1))
    return (
        (np.array([150, 120, 90]) + 12 * noise + 40 * ndimage.gaussian_filter(noise, 2)).clip(0, 255).astype(np.uint8)
    )


CHANGES = {
    "blurred": lambda image: ndimage.gaussian_filter(image, (1.5, 1.5, 0)),
    "darker": lambda image: image // 2,
    "brighter": lambda image: image // 2 + 127,
    "other content": lambda image: image[..., ::-1].copy(),  # as bright and as sharp
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import keras

    network, images = random_network(), [texture(at) for at in range(40)]
    features = keras.Model(network.input, deepest_features(network))((np.array(images, np.float32) - 128.5) / 10)
    embeddings = np.array([embedding_of(of_image) for of_image in features.numpy()])
    summary = TrainingSummary(
        appearance=usual_ranges([appearance_of(lambda a, b, image=image: image[a:b], len(image)) for image in images]),
        smallest_size=SIZE,
        largest_size=SIZE,
        neighbours=Neighbours.of(embeddings[:30], embeddings[30:]),
    )
    return exported(tmp_path_factory.mktemp("model"), network=network, training_summary=summary).path


def judged(loaded, image):
    examination = Examination(loaded)
    examination.segment(Raster(image))
    return examination.result(Scene.of(Raster(image), loaded.card))


def test_each_kind_of_change_is_named_alike_in_every_runtime(model):
    loaded = [load_model(model, runtime) for runtime in ("onnxruntime", "openvino", "tensorflow")]
    assert not any(judged(loaded[0], texture(f"new {at}")).is_unfamiliar for at in range(20))
    for way, change in CHANGES.items():
        results = [judged(model, change(texture("new"))) for model in loaded]
        assert all(result.is_unfamiliar and way in result.ways for result in results)
        assert np.ptp([result.score for result in results]) <= 0.02
    assert judged(loaded[0], CHANGES["other content"](texture("new"))).ways == ("other content",)
    assert "another size" in judged(loaded[0], texture("new", (80, 90))).ways


def test_the_onnx_file_still_has_one_output(model):
    import onnxruntime

    session = onnxruntime.InferenceSession(model / "assets.extra/model.onnx")
    assert [output.name for output in session.get_outputs()] == ["logits"]


@pytest.mark.parametrize("pixels", [np.zeros((1, 1, 1)), np.full((50, 3, 2), -7.0), np.zeros((20, 20, 3), np.uint16)])
def test_flat_and_tiny_images_have_finite_ranges(pixels):
    measured = appearance_of(lambda top, bottom: pixels[top:bottom], len(pixels))
    assert [usual.place_of(getattr(measured, name)) for name, usual in usual_ranges([measured]).items()] == [0] * 4


def test_predict_warns_also_of_skipped_images_and_older_models_give_null(model, tmp_path):
    for at in range(6):
        save(tmp_path / f"in/{at}.png", CHANGES["darker"](texture(at)) if at > 1 else texture(at))
    first, again = (command_json("predict", tmp_path / "in", "--out", tmp_path / "out", "--model", model) for _ in "ab")
    assert [entry["unfamiliar"] for entry in first["masks"]] == [False] * 2 + [True] * 4
    assert "4 of 6 images" in first["warnings"][0] and "4 are darker" in first["warnings"][0]
    assert again["masks"] == [entry | {"skipped": True} for entry in first["masks"]]
    assert again["warnings"] == first["warnings"]
    old = command_json(
        "predict", tmp_path / "in", "--out", tmp_path / "out", "--model", exported(tmp_path / "old").path
    )
    assert {(entry["unfamiliarity"], entry["unfamiliar"]) for entry in old["masks"]} == {(None, None)}
    assert old["warnings"] == []


def test_chance_alone_gives_no_warning():
    usual, odd = Unfamiliarity(0.2), Unfamiliarity(1.4, ("blurred",))
    assert drift_warnings([odd, *[usual] * 4]) == drift_warnings([*[odd] * 100, *[usual] * 900]) == []
    assert "it is blurred" in drift_warnings([odd])[0]
    assert "2 images are of another size" in drift_warnings([Unfamiliarity(0.1, ("another size",))] * 2)[0]


def test_the_server_gives_the_score_the_share_and_real_sizes(model, tmp_path):
    files = [
        save(tmp_path / "a.png", pixels).read_bytes() for pixels in (texture("a"), CHANGES["blurred"](texture("a")))
    ]
    with serving("--model", model, "--set", "data.pixel_size=0.5mm") as client:
        usual, blurred = (upload(client, file, headers={"Accept": "application/json"}) for file in files)
        assert (usual.json()["unfamiliar"], usual.json()["warnings"], usual.json()["unit"]) == (False, [], "mm")
        assert blurred.json()["unfamiliar"] and "blurred" in blurred.json()["warnings"][0]
        assert float(blurred.headers["Maskline-Unfamiliarity"]) == blurred.json()["unfamiliarity"]
        assert "maskline_unfamiliar_share 0.5" in client.get("/metrics").text
        region = usual.json()["regions"][0]
        assert region["real_area"] == region["area"] / 4
        request = {"signature_name": "pixels", "inputs": texture("a").tolist()}
        scores = [usual.json()["unfamiliarity"]]
        assert client.post("/v1/models/parts:predict", json=request).json()["unfamiliarity"] == scores
        tensor = {"name": "image", "datatype": "UINT8", "shape": [*SIZE, 3], "data": texture("a").ravel().tolist()}
        reply = client.post("/v2/models/parts/infer", json={"inputs": [tensor]}).json()
        assert json.loads(reply["parameters"]["unfamiliarity"]) == scores


@pytest.mark.parametrize("blur", [2, 4, 8, 16])
def test_more_blur_is_never_less_noticed(model, blur):
    assert "blurred" in judged(load_model(model), ndimage.gaussian_filter(texture("new"), (blur, blur, 0))).ways
