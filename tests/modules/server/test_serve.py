"""`maskline serve`, as a real process with real clients."""

import base64
import io
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image

from maskline.modules.data.description import ClassInfo
from maskline.modules.exports.card import CARD_FILE
from maskline.modules.exports.export_file import ONNX_FILE, RELEASE_FILE, WEIGHTS_FILE, checksums_of
from maskline.modules.releases.serving_folder import Release, Withdrawal
from maskline.modules.server.admission import MAX_BODY_BYTES, MAX_HELD_BYTES, MAX_REQUESTS
from maskline.modules.server.answers import from_base64
from tests.exports import TILES, exported, random_network
from tests.modules.data.test_limits import huge_header
from tests.modules.data.test_real_tools import TOOLS
from tests.modules.exports.test_requests import documented_client, example
from tests.samples import command, command_json, photo, save
from tests.servers import serving, upload

pytestmark = pytest.mark.integration

NAME = "<img src=x onerror=alert(1)>"
VALUES = np.array([0, 90, 200])
CLASSES = [ClassInfo(name=name, value=value) for name, value in zip(("a", NAME, "c"), VALUES.tolist(), strict=True)]
V1, V2 = "/v1/models/parts", "/v2/models/parts"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two models, a photo, and the masks that `predict` gives it."""
    home = tmp_path_factory.mktemp("serve")
    save(home / "photo.jpg", photo(0, (110, 130)))
    for name, thresholds in (("first", {}), ("second", {NAME: 0.3})):
        options = {"classes": CLASSES, "geometry": TILES, "thresholds": thresholds, "fingerprint": name}
        exported(home / name, network=random_network(classes=3), **options)
        command_json("predict", home / "photo.jpg", "--model", home / name, "--out", home / f"{name}-masks")
    assert len(np.unique(mask_of(home, "first"))) > 1 and (mask_of(home, "first") != mask_of(home, "second")).any()
    return home


def mask_of(home, model):
    return np.asarray(Image.open(home / f"{model}-masks/photo.png"))


def opened(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def release(home, serving, model, version, damaged=False, withdraws=None):
    staged = shutil.copytree(home / model, serving / ".staged")
    withdrawn = [Withdrawal(fingerprint=withdraws, version=version - 1, run_id=None, reason=None)] if withdraws else []
    record = Release(fingerprint=model, version=version, checksums=checksums_of(staged), withdrawn=withdrawn)
    save(staged / RELEASE_FILE, record.model_dump_json())
    if damaged:
        save(staged / WEIGHTS_FILE, "?")
    staged.rename(serving / str(version))


@pytest.fixture(scope="module")
def server(home):
    release(home, home / "serving", "first", 1)
    with serving("--model", home / "serving") as client:
        yield client


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_it_listens_on_loopback_and_loads_no_tensorflow(server):
    assert server.base_url.host == "127.0.0.1"
    libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "onnxruntime" in libraries and "tensorflow" not in libraries


def test_curl_gets_the_mask_of_predict(server, home):
    words = ["curl", "-sSf", "--noproxy", "*", "-F", "image=@photo.jpg", f"{server.base_url}/predict"]
    np.testing.assert_array_equal(opened(subprocess.check_output(words, cwd=home)), mask_of(home, "first"))
    reply = upload(server, (home / "photo.jpg").read_bytes(), headers={"Accept": "application/json"})
    assert reply.headers["Maskline-Version"] == reply.json()["model_version"] == "1"
    assert opened(base64.b64decode(reply.json()["overlay"])).shape == (110, 130, 3)
    assert reply.json()["region_count"] >= len(reply.json()["regions"]) > 0


def test_the_documented_requests_for_tensorflow_serving(server, home, monkeypatch):
    monkeypatch.chdir(home)
    documented_client(monkeypatch)
    names = {}
    for word in ("urlopen\n", "signature_name"):
        exec(example(word).replace("localhost:8501", server.base_url.netloc.decode()), names)
        np.testing.assert_array_equal(VALUES[names.pop("mask")], mask_of(home, "first"))
    assert names["probabilities"].shape == (110, 130, 3)
    file = {"b64": base64.urlsafe_b64encode((home / "photo.jpg").read_bytes()).decode()}
    outputs = server.post(f"{V1}/versions/1:predict", json={"inputs": {"image_bytes": [file] * 2}}).json()["outputs"]
    assert len(outputs) == 2
    assert server.get(V1).json()["model_version_status"][0]["state"] == "AVAILABLE"
    assert "pixels" in server.get(f"{V1}/metadata").json()["metadata"]["signature_def"]["signature_def"]


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_gets_the_mask_of_predict(server, home, binary):
    client = triton.InferenceServerClient(server.base_url.netloc.decode())
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("parts")
    assert client.get_model_metadata("parts")["versions"] == ["1"]
    pixels, content = np.asarray(Image.open(home / "photo.jpg"), np.float32), (home / "photo.jpg").read_bytes()
    image = triton.InferInput("image", pixels.shape, "FP32").set_data_from_numpy(pixels, binary)
    result = client.infer("parts", [image], outputs=[triton.InferRequestedOutput("mask", binary)], request_id="7")
    np.testing.assert_array_equal(VALUES[result.as_numpy("mask")], mask_of(home, "first"))
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "1")
    files = np.array([content if binary else base64.b64encode(content)] * 2, object)
    result = client.infer("parts", [triton.InferInput("image_bytes", [2], "BYTES").set_data_from_numpy(files, binary)])
    np.testing.assert_array_equal(VALUES[opened(result.as_numpy("mask_bytes")[1])], mask_of(home, "first"))
    client.close()


KSERVE = """
import asyncio, base64, sys, numpy, kserve
async def ask(url):
    for protocol in ("v1", "v2"):
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol=protocol))
        assert await client.is_server_live(url) and await client.is_model_ready(url, "parts")
    async def infer(name, kind, values, binary):
        tensor = kserve.InferInput(name, list(values.shape), kind)
        tensor.set_data_from_numpy(values, binary)
        return (await client.infer(url, kserve.InferRequest("parts", [tensor]), "parts")).outputs[0].as_numpy()
    for kind, dtype, binary in (("FP32", "f4", False), ("FP16", "f2", True), ("UINT32", "u4", True)):
        numpy.save(kind, await infer("image", kind, numpy.load("pixels.npy").astype(dtype), binary))
    (mask,) = await infer("image_bytes", "BYTES", numpy.array([open(sys.argv[2], "rb").read()], object), True)
    open("mask.png", "wb").write(base64.b64decode(mask))
asyncio.run(ask(sys.argv[1]))
"""


@pytest.mark.engines
def test_the_client_of_kserve_gets_the_mask_of_predict(server, home, tmp_path):
    np.save(tmp_path / "pixels", Image.open(home / "photo.jpg"))
    words = [TOOLS / "kserve/bin/python", "-c", KSERVE, str(server.base_url), home / "photo.jpg"]
    subprocess.run(words, cwd=tmp_path, env=os.environ | {"NO_PROXY": "*"}, check=True)
    masks = [np.load(tmp_path / f"{kind}.npy") for kind in ("FP32", "FP16", "UINT32")]
    for mask in (*masks, opened((tmp_path / "mask.png").read_bytes())):
        np.testing.assert_array_equal(VALUES[mask], mask_of(home, "first"))


def tensor(**fields):
    return {"inputs": [{"name": "image", "datatype": "FP32", "shape": [1, 1, 3], "data": [1, 2, 3]} | fields]}


@pytest.mark.parametrize(
    ("path", "request_", "status", "reason"),
    [
        ("/predict", {"files": {"image": ("a.jpg", b"no photo")}}, 400, "is not a PNG"),
        ("/predict", {"data": {"image": "photo.jpg"}}, 400, "curl -F"),
        (f"{V1}:predict", {"content": "[" * 100_000}, 400, "not valid JSON"),
        (f"{V1}:predict", {"json": {"instances": ["photo.jpg"]}}, 400, "b64"),
        (f"{V1}:predict", {"json": {"instances": [{"b64": "./photo.jpg"}]}}, 400, "not opened"),
        (f"{V1}:predict", {"json": {"instances": [{"b64": "AAAA"}] * 65}}, 413, "limit of 64"),
        (f"{V1}:predict", {"json": {"signature_name": "pixels", "inputs": [[[0.5] * 3]]}}, 400, "raw 8-bit"),
        (f"{V1}:predict", {"json": {"signature_name": "pixels", "inputs": [[[1] * 5]]}}, 400, "has 5 channels"),
        (f"{V1}:predict", {"json": {"signature_name": "pixels", "inputs": [[1], [1, 2]]}}, 400, "differ in length"),
        (
            f"{V1}:predict",
            {"content": '{"signature_name": "pixels", "inputs": [[1, 2], [3, ]]}'},
            400,
            "not valid JSON",
        ),
        (
            f"{V1}:predict",
            {"content": '{"signature_name": "pixels", "inputs": [[1, 2], [3, NaN]]}'},
            400,
            "must be numbers",
        ),
        (f"{V1}:predict", {"json": {"signature_name": "pixels", "inputs": [[0] * 2400] * 2400}}, 413, "as a file"),
        (f"{V1}:predict", {"json": {"other": [[]] * 600_000}}, 413, "items"),
        (f"{V1}:predict", {"content": "{}", "headers": {"Content-Encoding": "gzip"}}, 415, "Compressed"),
        (f"{V1}/versions/9:predict", {"json": {}}, 404, "which is 1"),
        ("/v1/models/other:predict", {"json": {}}, 404, "called parts"),
        (f"{V2}/infer", {"json": tensor(shape=[9, 9, 3])}, 400, "shape"),
        (f"{V2}/infer", {"json": tensor(name="photo")}, 400, "image_bytes"),
        (f"{V2}/infer", {"json": tensor(parameters={"binary_data_size": 12})}, 400, "binary_data_size"),
        (f"{V2}/infer", {"json": tensor() | {"outputs": [{"name": "logits"}]}}, 400, "only these outputs"),
    ],
)
def test_a_bad_request_gets_its_reason(server, path, request_, status, reason):
    reply = server.post(path, **request_)
    assert (reply.status_code, reply.headers["Maskline-Version"]) == (status, "1")
    assert reason in reply.json()["error"]


def test_too_much_is_refused_before_it_is_read(server, tmp_path):
    Image.new("1", (8000, 8000)).save(tmp_path / "flat.png")
    Image.new("1", (1, 70_000)).save(tmp_path / "thread.png")
    for content in (
        (tmp_path / "flat.png").read_bytes(),
        (tmp_path / "thread.png").read_bytes(),
        huge_header(tmp_path / "a.png"),
    ):
        assert upload(server, content).status_code == 413
    with begun(server, MAX_BODY_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)
    assert server.post(f"{V1}:predict", content=iter([b" " * 2**20] * 65)).status_code == 413  # of no stated length


def begun(client, length):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 60)
    connection.sendall(f"POST {V1}:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
    return connection


def metric(client, name):
    return float(re.search(f"^maskline_{name} (.*)", client.get("/metrics").text, re.MULTILINE)[1])


def test_stalled_clients_cost_others_nothing_and_are_dropped(server, home):
    pixels = json.dumps({"signature_name": "pixels", "inputs": np.zeros((700, 700), int).tolist()}).encode()
    with ExitStack() as stack:
        uploads = [stack.enter_context(begun(server, 10)) for _ in range(MAX_REQUESTS + 1)]
        half, deaf = (
            stack.enter_context(socket.create_connection(uploads[0].getpeername(), 60)),
            begun(server, len(pixels)),
        )
        half.sendall(b"GET /health HTTP/1.1\r\nHo")
        stack.enter_context(deaf).sendall(pixels)
        until(lambda: metric(server, "held_bytes") > 2 * len(pixels))  # its reply
        assert upload(server, (home / "photo.jpg").read_bytes()).status_code == 200
        assert b" 408 " in uploads[0].recv(100) and not half.recv(100)
        until(lambda: metric(server, "held_bytes") == 0)


def test_bytes_in_flight_are_bounded_and_leave_room_for_a_photo(server, home):
    body = bytes(MAX_BODY_BYTES - 1)
    with ExitStack() as stack:
        connections = [
            stack.enter_context(begun(server, MAX_BODY_BYTES)) for _ in range(MAX_HELD_BYTES // MAX_BODY_BYTES)
        ]
        for connection in connections:
            connection.sendall(body)
        assert b" 429 " in select.select(connections, [], [], 60)[0][0].recv(100)
        assert upload(server, (home / "photo.jpg").read_bytes()).status_code == 200
    until(lambda: metric(server, "held_bytes") == 0)


def test_large_work_leaves_the_workers_free_and_stops_when_its_clients_go(server, home, tmp_path):
    Image.new("L", (7000, 7000)).save(tmp_path / "flat.png")
    body = json.dumps(
        {"instances": [{"b64": base64.b64encode((tmp_path / "flat.png").read_bytes()).decode()}]}
    ).encode()
    with ExitStack() as stack:
        for _ in range(MAX_REQUESTS + 1):
            stack.enter_context(begun(server, len(body))).sendall(body)
        until(lambda: 'protocol="tensorflow-serving",status="429"' in server.get("/metrics").text)
        until(lambda: upload(server, (home / "photo.jpg").read_bytes()).status_code == 200)
        assert metric(server, "requests_in_progress") > MAX_REQUESTS / 2
    until(lambda: metric(server, "requests_in_progress") == 0)


def test_pixels_give_one_mask_in_every_form(server, home):
    pixels = np.asarray(Image.open(home / "photo.jpg"))
    for rows in (pixels.tolist(), [{"image": row} for row in pixels.tolist()]):
        text = json.dumps({"instances": rows, "signature_name": "pixels"}, indent=4)
        mask = [row["mask"] for row in server.post(f"{V1}:predict", content=text).json()["predictions"]]
        np.testing.assert_array_equal(VALUES[mask], mask_of(home, "first"))
    with triton.InferenceServerClient(server.base_url.netloc.decode()) as client:
        for name, dtype in (("FP16", np.float16), ("UINT32", np.uint32)):
            image = triton.InferInput("image", pixels.shape, name).set_data_from_numpy(pixels.astype(dtype))
            np.testing.assert_array_equal(
                VALUES[client.infer("parts", [image]).as_numpy("mask")], mask_of(home, "first")
            )
    assert server.get("/").json() == {"status": "alive"} and server.get(V1).json()["ready"]  # as KServe's client asks


def test_it_follows_releases_and_rollbacks_and_skips_what_is_damaged(home, tmp_path):
    content, replies, stop = (home / "photo.jpg").read_bytes(), [], threading.Event()
    release(home, tmp_path, "first", 1)
    with serving("--model", tmp_path) as client:

        def ask():
            while not stop.is_set():
                replies.append(upload(client, content))

        def served_is(version):
            until(lambda: replies and replies[-1].headers["Maskline-Version"] == str(version))

        (asker := threading.Thread(target=ask)).start()
        try:
            served_is(1)
            release(home, tmp_path, "second", 2)
            served_is(2)
            release(home, tmp_path, "first", 3, damaged=True, withdraws="second")
            served_is(1)  # and not the withdrawn one
            skipped = [
                status["status"]["error_message"] for status in client.get(V1).json()["model_version_status"][1:]
            ]
            assert "not the file that was published" in skipped[0] and "withdrew" in skipped[1]
            shutil.copy(home / "first" / WEIGHTS_FILE, tmp_path / "3" / WEIGHTS_FILE)
            served_is(3)
        finally:
            stop.set(), asker.join()
    for reply in replies:
        model = "second" if reply.headers["Maskline-Version"] == "2" else "first"
        np.testing.assert_array_equal(opened(reply.content), mask_of(home, model))


def has_mask_of(client, home, model):
    return np.array_equal(opened(upload(client, (home / "photo.jpg").read_bytes()).content), mask_of(home, model))


@pytest.mark.parametrize("scheme", ["", "local://"])  # fsspec reads the second as it does a bucket
def test_a_new_model_under_the_same_number_goes_live_and_a_missing_folder_shows(home, tmp_path, scheme):
    folder, log = tmp_path / "serving", tmp_path / "log"
    release(home, folder, "first", 1)
    cache = {"MASKLINE_CACHE": str(tmp_path / "cache")}
    with log.open("w") as stream, serving("--model", f"{scheme}{folder}", log=stream, **cache) as client:
        before = client.get(V1).headers
        release(home, tmp_path / "new", "second", 1)
        folder.rename(tmp_path / "old"), (tmp_path / "new").rename(folder)
        until(lambda: has_mask_of(client, home, "second"))
        after = client.get(V1).headers
        assert after["Maskline-Version"] == "1" and after["Maskline-Model"] != before["Maskline-Model"]

        shutil.rmtree(folder)
        until(lambda: "\nmaskline_serving_folder_up 0" in client.get("/metrics").text)
        assert has_mask_of(client, home, "second")
        release(home, folder, "first", 1)
        until(lambda: has_mask_of(client, home, "first"))
        assert "maskline_serving_folder_up 1" in client.get("/metrics").text
    assert "Version 1 is now another model" in log.read_text() and "is gone" in log.read_text()


def test_a_changed_card_or_a_half_written_onnx_file_is_never_served(home, tmp_path):
    def skipped_is(count):
        until(lambda: f"maskline_skipped_versions {count}" in client.get("/metrics").text)

    release(home, tmp_path, "first", 1)
    with serving("--model", tmp_path) as client:
        card = json.loads((tmp_path / "1" / CARD_FILE).read_bytes())
        save(tmp_path / "1" / CARD_FILE, json.dumps(card | {"min_region": {"c": 9999}}))
        skipped_is(1)
        assert has_mask_of(client, home, "first")

        release(home, tmp_path / "new", "second", 2)
        os.truncate(tmp_path / "new/2" / ONNX_FILE, 300)
        (tmp_path / "new/2").rename(tmp_path / "2")
        skipped_is(2)
        assert has_mask_of(client, home, "first")
        shutil.copy(home / "second" / ONNX_FILE, tmp_path / "2" / ONNX_FILE)
        until(lambda: has_mask_of(client, home, "second"))
        assert "tensorflow" not in Path(f"/proc/{client.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://shop.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 403),
        ({"Host": "shop.example:PORT"}, 403),
        ({"Host": "shop.example:PORT", "Origin": "http://shop.example:PORT", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Origin": "http://127.0.0.1:PORT"}, 200),
        ({"Host": "localhost:PORT", "Origin": "http://localhost:PORT", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:PORT"}, 200),
        ({"Host": "host.docker.internal:PORT"}, 200),
    ],
)
def test_with_no_token_only_its_own_page_and_other_programs_get_in(server, home, headers, status):
    def counted():
        return [line for line in server.get("/metrics").text.splitlines() if line.startswith("maskline_requests_total")]

    headers, before = (
        {name: text.replace("PORT", str(server.base_url.port)) for name, text in headers.items()},
        counted(),
    )
    reply = upload(server, (home / "photo.jpg").read_bytes(), headers=headers)
    assert (reply.status_code, counted() == before) == (status, status == 403)
    assert status == 200 or "MASKLINE_TOKEN" in reply.json()["error"]


def test_a_link_on_another_site_opens_the_page(server):
    assert server.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}).status_code == 200


def test_a_token_and_a_clean_stop(home):
    body = json.dumps({"instances": [{"b64": base64.b64encode((home / "photo.jpg").read_bytes()).decode()}]}).encode()
    with serving("--model", home / "first", MASKLINE_TOKEN="s3cret\n") as client:
        for path in ("/metrics", V1, V2):
            assert client.get(path, headers={"Authorization": "Bearer other"}).status_code == 401
        assert (upload(client, b"").status_code, client.get("/health").status_code) == (401, 200)
        client.headers["Authorization"] = "Bearer s3cret"
        assert client.get(V1, headers={"Host": "proxy.example"}).status_code == 200

        def interrupted():
            yield body[:10]
            until(lambda: "maskline_requests_in_progress 1" in client.get("/metrics").text)
            client.process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            yield body[10:]

        assert client.post(f"{V1}:predict", content=interrupted()).status_code == 200
        assert client.process.wait(60) == 0


def test_a_token_that_no_header_can_carry_stops_the_start(home, monkeypatch):
    monkeypatch.setenv("MASKLINE_TOKEN", "grün")
    assert "MASKLINE_TOKEN" in command_json("serve", "--model", home / "first", status=2)["error"]


def test_as_a_vertex_container_with_its_model_in_a_bucket(home, tmp_path):
    files = {f"m/{path.relative_to(home / 'first')}": path for path in (home / "first").rglob("*") if path.is_file()}

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            name = unquote(urlsplit(self.path).path.partition("/o/")[2])
            listing = {"items": [{"name": file, "generation": "1"} for file in files]}
            content = files[name].read_bytes() if name else json.dumps(listing).encode()
            self.send_response(200), self.send_header("Content-Length", len(content)), self.end_headers()
            self.wfile.write(content)

    route = "/v1/endpoints/1/deployedModels/2"
    with HTTPServer(("127.0.0.1", 0), Bucket) as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        environment = {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{bucket.server_port}",
            "MASKLINE_CACHE": str(tmp_path),
            "AIP_STORAGE_URI": "gs://models/m",
            "AIP_HEALTH_ROUTE": route,
            "AIP_PREDICT_ROUTE": f"{route}:predict",
        }
        with serving(**environment) as client:
            file = {"b64": base64.b64encode((home / "photo.jpg").read_bytes()).decode()}
            (mask,) = client.post(f"{route}:predict", json={"instances": [file]}).json()["predictions"]
            assert client.get(route).status_code == 200
            # Vertex AI's `predict` passes on only these two fields.
            request = {"instances": photo(0, (8, 9)).tolist(), "parameters": {"signature_name": "pixels"}}
            rows = client.post(f"{route}:predict", json=request).json()["predictions"]
            assert np.shape([row["mask"] for row in rows]) == (8, 9)
        bucket.shutdown()
    np.testing.assert_array_equal(VALUES[opened(base64.b64decode(mask["b64"]))], mask_of(home, "first"))


def test_it_follows_a_workdir_at_an_address_and_waits_for_a_version_that_is_being_copied(home, tmp_path):
    work, image = tmp_path / "work", (home / "photo.jpg").read_bytes()
    save(work / "format.json", '{"format_version": 1}')
    shutil.copytree(home / "first", work / "serving/1")
    shutil.copytree(home / "second", work / "serving/2", ignore=shutil.ignore_patterns("saved_model.pb"))
    cache = {"MASKLINE_CACHE": str(tmp_path / "cache")}
    with serving("--workdir", f"local://{work}", **cache) as client:  # which fsspec reads as it does a bucket
        time.sleep(6)
        assert upload(client, image).headers["Maskline-Version"] == "1"
        shutil.copy(home / "second/saved_model.pb", work / "serving/2")
        until(lambda: upload(client, image).headers["Maskline-Version"] == "2")
        np.testing.assert_array_equal(opened(upload(client, image).content), mask_of(home, "second"))

    arguments = [f"local://{home}/photo.jpg", "--out", f"local://{tmp_path}/out", "--workdir", f"local://{work}"]
    command_json("predict", *arguments, "--model", 1, env=os.environ | cache)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/photo.png"), mask_of(home, "first"))


def test_a_long_file_comes_whole_out_of_base64_with_lines_and_no_padding():
    content = np.random.default_rng(0).bytes(1_000_000)
    assert from_base64(base64.encodebytes(content).decode().replace("=", "")) == content


def test_a_port_that_is_taken_is_named(server, home):
    done = command("serve", "--model", home / "first", "--port", server.base_url.port)
    assert done.returncode == 2 and "Choose another --port" in done.stderr


@pytest.mark.engines
def test_in_chromium_a_photo_shows_its_regions_and_names_stay_text(server, home):
    from playwright.sync_api import sync_playwright

    events, address = [], str(server.base_url)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 375, "height": 700})
        for kind in ("dialog", "console", "pageerror"):
            tab.on(kind, lambda event: events.append(event))
        tab.on("request", lambda request: request.url.startswith(address) or events.append(request.url))
        tab.goto(address)
        drop = """([bytes, name]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
        }"""
        tab.evaluate(drop, [list((home / "photo.jpg").read_bytes()), f"{NAME}.jpg"])
        tab.wait_for_selector("img")
        assert tab.inner_text("h2") == f"{NAME}.jpg: flagged" and NAME in tab.inner_text("tbody")
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth)") == [130]
        assert tab.evaluate("document.documentElement.scrollWidth") <= 375
        browser.close()
    assert events == []


@pytest.mark.engines
def test_in_chromium_each_photo_gets_its_own_answer_after_the_token(home):
    from playwright.sync_api import expect, sync_playwright

    files = [home / "photo.jpg", save(home / "notes.jpg", "no photo")]
    options = ("--model", home / "first", "--set", "data.pixel_size=0.05mm")
    with serving(*options, MASKLINE_TOKEN="s3cret") as client, sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.goto(str(client.base_url))
        tab.set_input_files("#file", files)
        for token, why in (("wrong", "needs its token"), ("s3cret", "That token is wrong")):
            expect(tab.locator("#why")).to_contain_text(why)
            expect(tab.locator("#token")).to_be_focused()
            tab.fill("#token", token)
            tab.click("button")
        expect(tab.locator("h2")).to_have_text(["photo.jpg: flagged", "notes.jpg: not checked"])
        assert "Area (mm²)" in tab.inner_text("thead") and tab.get_attribute(".mask", "download") == "photo_mask.png"
        tab.route("**/predict", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
        tab.set_input_files("#file", files[0])
        expect(tab.locator(".status").first).to_contain_text("status 502")


@pytest.mark.engines
def test_in_chromium_a_dropped_folder_gives_an_answer_for_each_photo(server, home, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    for name in ("a.jpg", "inner/b.jpg"):
        save(tmp_path / "photos" / name, (home / "photo.jpg").read_bytes())
    dragged = {"items": [], "files": [str(tmp_path / "photos")], "dragOperationsMask": 1}
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.goto(str(server.base_url))
        session = tab.context.new_cdp_session(tab)
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 150, "data": dragged})
        expect(tab.locator("h2", has_text=": flagged")).to_have_count(2, timeout=60_000)
