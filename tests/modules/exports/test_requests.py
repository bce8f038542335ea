"""Runs the examples of docs/serving.md. The far end follows TensorFlow Serving's JSON rules, as Vertex AI's does."""

import base64
import json
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import numpy as np
import pytest
import tensorflow as tf
from google.cloud import aiplatform_v1
from google.cloud.aiplatform_v1.services.prediction_service.transports import PredictionServiceGrpcTransport
from google.protobuf import json_format

from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.description import ClassInfo
from maskline.modules.preprocessing.geometry import Geometry
from tests.exports import exported, random_network
from tests.samples import ROOT, photo, save

pytestmark = pytest.mark.integration

TUNED = {"classes": [ClassInfo(name=name, value=at) for at, name in enumerate("abc")], "thresholds": {"b": 0.4}}


CLIENT = (ROOT / "docs/maskline_client.py").read_text()


def example(word):
    (found,) = [
        block
        for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)
        if word in block
    ]
    return found


def documented_client(monkeypatch):
    """Makes the docs' client importable, as saving it under its name does."""
    client = types.ModuleType("maskline_client")
    exec(CLIENT, vars(client))
    monkeypatch.setitem(sys.modules, client.__name__, client)
    return client


def answer(signatures, request):
    def decoded(value):
        if isinstance(value, dict):
            (text,) = [value.pop("b64"), *value.values()]
            return base64.b64decode(text, validate=True)
        return [decoded(item) for item in value] if isinstance(value, list) else value

    def encoded(name, tensor):
        values = tensor.numpy().tolist()
        if tensor.dtype != tf.string:
            return values
        return [
            {"b64": base64.b64encode(value).decode()} if name.endswith("_bytes") else value.decode() for value in values
        ]

    function = signatures[request.pop("signature_name", "serving_default")]
    ((name, spec),), ((form, values),) = function.structured_input_signature[1].items(), request.items()
    if form == "instances":  # rows, each of which may name its input
        values = [row[name] if isinstance(row, dict) and "b64" not in row else row for row in values]
    elif isinstance(values, dict):
        values = values[name]
    outputs = {
        key: encoded(key, tensor)
        for key, tensor in function(**{name: tf.constant(decoded(values), spec.dtype)}).items()
    }
    if len(outputs) == 1:  # a lone output loses its name
        return {"predictions" if form == "instances" else "outputs": outputs.popitem()[1]}
    assert form == "inputs"
    return {"outputs": outputs}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    geometry = Geometry(height=48, width=64)
    return exported(tmp_path_factory.mktemp("model"), network=random_network(classes=3), geometry=geometry, **TUNED)


@pytest.fixture
def expected(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = model.segment(read_image(save(tmp_path / "photo.jpg", photo(0, (90, 130))))).mask
    assert len(np.unique(mask)) > 1
    return mask


def test_the_requests_for_tensorflow_serving(model, expected, monkeypatch):
    documented_client(monkeypatch)
    signatures = tf.saved_model.load(str(model.path)).signatures

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/models/parts:predict"
            reply = answer(signatures, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200), self.end_headers(), self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        names = {}
        for word in ("urlopen\n", "signature_name"):
            exec(example(word).replace("localhost:8501", f"127.0.0.1:{server.server_port}"), names)
            np.testing.assert_array_equal(names.pop("mask"), expected)
        server.shutdown()
    assert names["probabilities"].shape == (*expected.shape, 3)


def test_the_request_for_vertex(model, expected, monkeypatch):
    signatures = tf.saved_model.load(str(model.path)).signatures

    def predict(request, _):
        instances = json_format.MessageToDict(aiplatform_v1.PredictRequest.pb(request))["instances"]
        reply = json.dumps(answer(signatures, {"instances": instances}))
        return aiplatform_v1.PredictResponse.from_json(reply)

    method = grpc.unary_unary_rpc_method_handler(
        predict, aiplatform_v1.PredictRequest.deserialize, aiplatform_v1.PredictResponse.serialize
    )
    service = grpc.method_handlers_generic_handler("google.cloud.aiplatform.v1.PredictionService", {"Predict": method})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    channel = grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    client = aiplatform_v1.PredictionServiceClient(transport=PredictionServiceGrpcTransport(channel=channel))
    monkeypatch.setattr(aiplatform_v1, "PredictionServiceClient", lambda client_options: client)
    server.start()
    try:
        exec(example("aiplatform_v1"), names := {})
    finally:
        server.stop(0)
    np.testing.assert_array_equal(names["mask"], expected)
