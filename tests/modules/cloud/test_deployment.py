"""The registry and the endpoints follow a workdir, with the real clients and Vertex AI's far end on loopback."""

import json

import pytest

from maskline import InputError
from maskline.modules.cloud.vertex import deploy_live, load_secrets
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.passwords import redacted
from maskline.modules.exports.export_file import RELEASE_FILE
from maskline.modules.releases.serving_folder import Release
from maskline.pipeline.workdir import Workdir
from tests.cloud.vertex import serving_vertex
from tests.samples import save


@pytest.fixture
def vertex():
    with serving_vertex() as fake:
        fake.cloud = lambda **more: CloudConfig.model_validate(fake.settings | {"image": "parts:1"} | more)
        yield fake


def with_version_1(serving, fingerprint):
    save(serving / "1" / RELEASE_FILE, Release(fingerprint=fingerprint).model_dump_json())
    return serving


def test_version_1_of_a_new_workdir_is_not_that_of_the_old_one(vertex, tmp_path):
    cloud = vertex.cloud(serving={"model": "parts", "endpoint": "line-1"})
    for place, fingerprint, uploads in (("old", "a", 1), ("new", "b", 2), ("new", "b", 2), ("new", "started again", 3)):
        deploy_live(with_version_1(tmp_path / place, fingerprint), cloud)
        assert (vertex.served(), len(vertex.requests("UploadModel"))) == (str(tmp_path / place / "1"), uploads)


def test_our_own_image_serves_unless_another_is_named(vertex, tmp_path):
    for serving in ({}, {"image": "tf-serving:2"}):
        deploy_live(with_version_1(tmp_path, "a"), vertex.cloud(serving={"model": "parts"} | serving))
    containers = [request.model.container_spec for request in vertex.requests("UploadModel")]
    assert [(container.image_uri, container.command) for container in containers] == [
        ("parts:1", ["maskline", "serve"]),
        ("tf-serving:2", []),
    ]


def test_a_second_spec_leaves_the_endpoints_of_the_others(vertex, tmp_path):
    workdir = Workdir(tmp_path)
    save(tmp_path / "cloud.json", json.dumps({"image": "parts:0", "serving": {"model": "first"}}))  # as 0.1 wrote it
    for serving in ({"model": "parts", "endpoint": "line-1"}, {}, {"model": "parts", "endpoint": "line-2"}):
        workdir.create_shared(vertex.cloud(serving=serving))
    workdir.create_shared(vertex.cloud(serving={"model": "parts", "endpoint": "line-1", "max_replicas": 3}))
    found = [deployment.serving for deployment in workdir.deployments()]
    assert [(deployment.endpoint, deployment.max_replicas) for deployment in found] == [
        (None, 1),
        ("line-1", 3),
        ("line-2", 1),
    ]
    assert "tf2-cpu" in found[0].image and not found[1].image


def test_secrets_become_variables_that_messages_hide(vertex, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    vertex.secrets["projects/shop/secrets/tracker/versions/latest"] = b"hunter2-hunter2\n"
    load_secrets(vertex.cloud(secrets={"TOKEN": "tracker"}))
    assert redacted("it sent hunter2-hunter2") == "it sent ***"
    with pytest.raises(InputError, match="secrets/absent/versions/latest can't be read"):
        load_secrets(vertex.cloud(secrets={"TOKEN": "absent"}))
    with pytest.raises(InputError, match="Kubeflow has not set OTHER"):
        load_secrets(vertex.cloud(secrets={"OTHER": "tracker/token"}))
