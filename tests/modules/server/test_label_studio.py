"""The ML backend, against a stand-in that serves files as Label Studio does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from maskline.modules.exports.card import model_digest
from maskline.modules.releases.data_history import suggestions_in
from tests.exports import exported
from tests.samples import save
from tests.servers import serving

pytestmark = pytest.mark.integration
CONFIG = """<View><Image name="p" value="$photo"/>
<BrushLabels name="b" toName="p"><Label value="light"/><Label value="dark"/></BrushLabels></View>"""


def test_it_draws_and_reads_images_from_the_given_address_alone(tmp_path):
    image, asked = np.zeros((32, 40, 3), np.uint8), []
    image[4:10, 5:15] = 255
    content = save(tmp_path / "a.png", image).read_bytes()

    class Studio(BaseHTTPRequestHandler):
        def answer(self, status, body):
            asked.append(self.path)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(200, json.dumps({"access": "short"}).encode())

        def do_GET(self):
            self.answer(
                302 if "moved" in self.path or self.headers["Authorization"] != "Bearer short" else 200, content
            )

    with HTTPServer(("127.0.0.1", 0), Studio) as studio:
        threading.Thread(target=studio.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{studio.server_port}"
        options = [
            "--model",
            exported(tmp_path / "model").path,
            "--workdir",
            tmp_path / "work",
            "--label-studio",
            address,
        ]
        with (tmp_path / "log").open("w") as log, serving(*options, log=log, LABEL_STUDIO_API_KEY="a.b.c") as client:

            def predict(path):
                return client.post("/predict", json={"tasks": [{"data": {"photo": path}}], "label_config": CONFIG})

            assert client.get("/health").json()["status"] == "UP"
            name = f"maskline-1-{model_digest(tmp_path / 'model')[:8]}"
            assert client.post("/setup", json={"schema": CONFIG}).json() == {"model_version": name}
            assert "no Label for light" in client.post("/setup", json={"schema": CONFIG.replace("light", "x")}).text
            for path in ("/data/upload/1/a.png", f"{address}/data/local-files/?d=a.png"):
                _, region = predict(path).json()["results"][0]["result"]
                assert (region["from_name"], region["to_name"], region["value"]["brushlabels"]) == ("b", "p", ["light"])
            assert list(suggestions_in(tmp_path / "work").values()) == [{(60, 1220)}]
            assert predict("/data/upload/moved.png").status_code == 502 and "/elsewhere" not in asked
            asked.clear()
            other = f"{client.base_url}/data/upload/1/a.png"
            for path in (
                other,
                other.removeprefix("http:"),
                str(tmp_path / "a.png"),
                "/api/users",
                "/data/upload/../../api",
            ):
                assert predict(path).status_code == 400
            assert set(asked) == {"/api/token/refresh/"}
            tasks = [{"data": {"photo": f"/data/upload/{'moved' if at == 3 else at}.png"}} for at in range(70)]
            results = client.post("/predict", json={"tasks": tasks, "label_config": CONFIG}).json()["results"]
            assert len(results) == 70 and [at for at, result in enumerate(results) if not result] == [3]
        told = (tmp_path / "log").read_text()
        assert "no Label for light" in told and "task 4 of 70 gets no mask. Label Studio answered 302" in told
        studio.shutdown()
