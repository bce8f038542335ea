"""Every task of the compiled spec, run as Vertex AI would, with its bucket mounted."""

import json
import subprocess
import sys

import pytest

from maskline import load_model
from tests.cloud.platforms import container_environment, run_spec
from tests.cloud.vertex import serving_vertex
from tests.jobs import log_of
from tests.samples import ROOT, command_json, sets, write_learnable

QUICK = {"model": {"depth": 2, "width": 8}, "train": {"steps": 80, "learning_rate": 0.01}}


@pytest.mark.engines
def test_three_runs_and_a_rollback(tmp_path):
    write_learnable(tmp_path / "gcs/shop/week1")
    work, environment = tmp_path / "gcs/shop/root", container_environment(tmp_path)

    def result(run):
        return json.loads((work / "runs" / run / "result.json").read_bytes())["result"]

    with serving_vertex(environment) as vertex:
        cloud = vertex.settings | {"serving": {"model": "parts", "endpoint": "line-1"}}
        arguments = [
            "--target",
            "vertex",
            "--image",
            "parts:1",
            "--pipeline-root",
            "gs://shop/root",
            "--out",
            "job.json",
        ]
        arguments += sets(f"cloud={json.dumps(cloud)}", f"model={json.dumps(QUICK['model'])}", "model.input_size=16x16")
        arguments += ["--data", "gs://shop/week1", *sets(f"train={json.dumps(QUICK['train'])}")]
        subprocess.run([sys.executable, ROOT / "kubeflow_runner.py", *arguments], cwd=tmp_path, check=True)
        spec = json.loads((tmp_path / "job.json").read_bytes())["pipelineSpec"]

        run_spec(spec, "vertex", tmp_path, "first")
        assert (result("first")["status"], result("first")["model"]) == ("pushed", "gs://shop/root/serving/1")
        assert vertex.served() == "gs://shop/root/serving/1"

        # Other data and settings, through the same spec; and a CustomJob of two replicas trains.
        write_learnable(tmp_path / "gcs/shop/week2", count=45)
        settings = QUICK | {"cloud": {"training": {"machine_type": "n1-standard-4", "workers": 1}}}
        week2 = {"data": "gs://shop/week2", "settings": json.dumps(settings)}
        run_spec(spec, "vertex", tmp_path, "second", **week2)
        second = result("second")
        assert (second["version"], second["baseline"]) == (2, 1)
        assert second["baseline_metrics"]["miou"] < second["metrics"]["miou"]
        assert vertex.served() == "gs://shop/root/serving/2"
        trained = work / "training" / load_model(work).card.fingerprint[:16]
        assert [(own["strategy"], own["replicas"]) for own in log_of(trained, "start")] == [("multi_worker", 2)]

        command_json("rollback", "--workdir", "gs://shop/root", env=environment)
        assert vertex.served() == "gs://shop/root/serving/3"
        assert set(
            run_spec(spec, "vertex", tmp_path, "third", data=week2["data"], settings=json.dumps(QUICK)).values()
        ) == {0}
        assert "a rollback withdrew it" in result("third")["reasons"][0]
        assert (vertex.served(), load_model(work).card.geometry.size) == ("gs://shop/root/serving/3", (16, 16))

        assert (
            command_json("promote", "third", "--reason", "x", "--workdir", "gs://shop/root", env=environment)["version"]
            == 4
        )
        assert vertex.served() == "gs://shop/root/serving/4"
