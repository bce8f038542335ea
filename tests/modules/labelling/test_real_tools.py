"""Suggestions in the real tools: a Label Studio server, and the libraries of CVAT and LabelMe."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pytest

from maskline import load_model, suggest
from maskline.modules.data.records import RecordMaker
from maskline.modules.server.answers import MAX_IMAGES
from tests.modules.data.test_real_tools import TOOLS
from tests.modules.labelling.test_suggest import NAME, scene, survey_in, write_model_and_pool
from tests.samples import save
from tests.servers import serving

pytestmark = pytest.mark.engines
TOKEN = "0123456789abcdef0123456789abcdef01234567"
EVERYTHING = {"selectedItems": {"all": True, "excluded": []}}
DATUMARO = """
import sys, datumaro
datumaro.Dataset.import_from(sys.argv[1], sys.argv[3]).export(sys.argv[2], sys.argv[3], save_media=True)
"""
LABELME = """
import sys, pathlib, numpy, labelme
for file in pathlib.Path(sys.argv[1]).rglob("*.json"):
    own = labelme.LabelFile(str(file))
    size = labelme.utils.img_data_to_arr(getattr(own, "image_data", None) or own.imageData).shape
    numpy.save(file.with_suffix(".npy"), labelme.utils.shapes_to_label(size, own.shapes, {sys.argv[2]: 1})[0])
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_model_and_pool(tmp_path_factory.mktemp("tools"))


def assert_kept(home, image, mask):
    ours = load_model(home / "model")(image).mask > 0
    assert (ours & (mask > 0)).sum() >= 0.98 * (ours | (mask > 0)).sum()


def assert_comes_back(home, work, folder, count):
    survey = survey_in(work, folder)
    assert len(survey.samples) == len(survey.model_labelled) == count and survey.description.class_names[1] == NAME
    for sample in survey.samples:
        assert_kept(home, sample.pair.image, RecordMaker.of(survey).read(sample)[1])


@pytest.mark.parametrize("form", ["cvat", "coco"])
def test_datumaro_loads_the_files_and_its_export_comes_back(home, tmp_path, form):
    suggest(home / "pool", 8, tmp_path / "out", form, model=home / "model", workdir=tmp_path / "work")
    source = tmp_path / ("out/annotations.xml" if form == "cvat" else "out/annotations/instances_default.json")
    kind = "cvat" if form == "cvat" else "coco_instances"
    subprocess.run([TOOLS / "datumaro/bin/python", "-c", DATUMARO, source, tmp_path / "export", kind], check=True)
    assert_comes_back(home, tmp_path / "work", tmp_path / "export", 8)


def test_labelme_loads_the_files(home, tmp_path):
    result = suggest(home / "pool", 8, tmp_path / "out", "labelme", model=home / "model", workdir=tmp_path / "work")
    subprocess.run([TOOLS / "labelme/bin/python", "-c", LABELME, tmp_path / "out", NAME], check=True)
    for image in result.images:
        assert_kept(home, image["copy"], np.load(Path(image["copy"]).with_suffix(".npy")))


@contextmanager
def label_studio(folder, files):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        **dict.fromkeys(("SENTRY_DSN", "FRONTEND_SENTRY_DSN"), ""),  # it must report to nobody
        **dict.fromkeys(("COLLECT_ANALYTICS", "LATEST_VERSION_CHECK"), "false"),
        **dict.fromkeys(("ML_BLOCK_LOCAL_IP", "SSRF_PROTECTION_ENABLED"), "false"),  # the backend is on loopback too
        "LABEL_STUDIO_BASE_DATA_DIR": str(folder),
        "LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED": "true",
        "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT": str(files),
    }
    words = [TOOLS / "label_studio_server/bin/label-studio", "start", "--no-browser", "--internal-host", "127.0.0.1"]
    words += ["--port", str(port), "--username", "user@example.com", "--password", "password-1", "--user-token", TOKEN]
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers={"Authorization": f"Token {TOKEN}"}, timeout=60, trust_env=False
    )
    with subprocess.Popen([*words, "--enable-legacy-api-token"], env=os.environ | settings) as process, client:
        try:
            for _ in range(300):
                assert process.poll() is None
                with suppress(httpx.TransportError):
                    client.get("/health")
                    break
                time.sleep(1)
            yield client
        finally:
            process.kill()


def posted(studio, path, **options):
    reply = studio.post(f"/api/{path}", **options)
    assert reply.is_success, reply.text
    return reply.json()


def new_project(studio, out):
    about = {"title": "parts", "label_config": (out / "label-config.xml").read_text()}
    project = posted(studio, "projects/", json=about)["id"]
    posted(studio, "storages/localfiles/", json={"project": project, "path": str(out / "images")})
    return project


def test_label_studio_imports_suggestions_asks_the_backend_and_exports(home, tmp_path):
    out, work = tmp_path / "out", tmp_path / "work"
    suggest(home / "pool", 8, out, "label-studio", model=home / "model", workdir=work)
    with label_studio(tmp_path / "studio", out) as studio:
        post, project = partial(posted, studio), new_project(studio, out)
        imported = post(f"projects/{project}/import", files={"file": ("tasks.json", (out / "tasks.json").read_bytes())})
        assert (imported["task_count"], imported["prediction_count"]) == (8, 8)
        for name in ("part (1) + é, left.png", f"{'a long name ' * 9}.png"):  # Django changes both
            post(
                f"projects/{project}/import",
                files={"file": (name, save(out / "images" / name, scene(name)).read_bytes())},
            )

        options = ["--model", home / "model", "--workdir", work, "--label-studio", str(studio.base_url)]
        with serving(*options, LABEL_STUDIO_API_KEY=TOKEN, MASKLINE_TOKEN="secret") as server:
            login = {"auth_method": "BASIC_AUTH", "basic_auth_user": "studio", "basic_auth_pass": "secret"}
            backend = post("ml/", json={"project": project, "title": "maskline", "url": str(server.base_url), **login})
            assert backend["state"] == "CO"
            post("dm/actions", params={"id": "retrieve_tasks_predictions", "project": project}, json=EVERYTHING)
        predictions = studio.get("/api/predictions/", params={"project": project}).json()
        drawn = [prediction for prediction in predictions if prediction["model_version"].startswith("maskline-1-")]
        assert (len(predictions), len(drawn)) == (18, 10)
        for prediction in {
            prediction["task"]: prediction
            for prediction in [*drawn, *(prediction for prediction in predictions if prediction not in drawn)]
        }.values():
            post(f"tasks/{prediction['task']}/annotations/", json={"result": prediction["result"]})
        save(
            out / "project-1.json", studio.get(f"/api/projects/{project}/export", params={"exportType": "JSON"}).content
        )
    assert_comes_back(home, work, out, 10)


def test_label_studio_retrieves_many_predictions_and_the_log_names_a_task_that_fails(home, tmp_path):
    out, work, log = tmp_path / "out", tmp_path / "work", tmp_path / "log"
    suggest(home / "pool", 1, out, "label-studio", model=home / "model", workdir=work)
    (task,) = json.loads((out / "tasks.json").read_text())
    gone = {"data": {field: f"{address}.gone.png" for field, address in task["data"].items()}}
    with label_studio(tmp_path / "studio", out) as studio, log.open("w") as output:
        post, project = partial(posted, studio), new_project(studio, out)
        post(f"projects/{project}/import", json=[task, gone, *[{"data": task["data"]}] * MAX_IMAGES])
        options = ["--model", home / "model", "--workdir", work, "--label-studio", str(studio.base_url)]
        with serving(*options, log=output, LABEL_STUDIO_API_KEY=TOKEN) as server:
            post("ml/", json={"project": project, "title": "maskline", "url": str(server.base_url)})
            post("dm/actions", params={"id": "retrieve_tasks_predictions", "project": project}, json=EVERYTHING)
        predictions = studio.get("/api/predictions/", params={"project": project}).json()
        shown = studio.get(f"/api/projects/{project}/").json()["model_version"]
    assert sum(prediction["model_version"].startswith("maskline-1-") for prediction in predictions) == MAX_IMAGES + 1
    assert log.read_text().count("gets no mask") == 1 and "answered 404" in log.read_text()
    assert shown == task["predictions"][0]["model_version"]  # so the docs say to choose the backend
