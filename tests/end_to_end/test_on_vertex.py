"""Every task of the compiled spec, run as Vertex AI would, with its bucket mounted so that no folder can be renamed."""

import json
import subprocess
import sys

import pytest

from maskline import load_model
from tests.cloud.platforms import container_environment, like_a_flat_bucket, run_spec
from tests.cloud.vertex import serving_vertex
from tests.jobs import log_of
from tests.samples import QUICK_CONFIG, ROOT, command_json, sets, write_learnable


@pytest.mark.engines
def test_three_runs_and_a_rollback(tmp_path):
    write_learnable(tmp_path / "gcs/shop/week1")
    work, flat = tmp_path / "gcs/shop/root", like_a_flat_bucket(tmp_path / "gcs")
    environment = container_environment(tmp_path) | flat

    def run(name, **parameters):
        return run_spec(spec, "vertex", tmp_path, name, flat, **parameters)

    def ask(*arguments):
        return command_json(*arguments, "--workdir", "gs://shop/root", env=environment)

    def result(run):
        return json.loads((work / "runs" / run / "result.json").read_bytes())["result"]

    with serving_vertex(environment) as vertex:
        cloud = vertex.settings | {"serving": {"model": "parts", "endpoint": "line-1"}}
        cloud |= {"secrets": {"TOKEN": "tracker"}, "environment": {"TZ": "UTC"}}
        vertex.secrets["projects/shop/secrets/tracker/versions/latest"] = b"hunter2-hunter2\n"
        arguments = [
            "--target",
            "vertex",
            "--image",
            "parts:1",
            "--workdir",
            "gs://shop/root",
            "--out",
            "job.json",
        ]
        arguments += sets(
            f"cloud={json.dumps(cloud)}", f"model={json.dumps(QUICK_CONFIG['model'])}", "model.input_size=16x16"
        )
        arguments += sets("runtime.environment={API_KEY: '${TOKEN}'}")  # with no such variable, no worker starts
        arguments += ["--data", "gs://shop/week1", *sets(f"train={json.dumps(QUICK_CONFIG['train'])}")]
        subprocess.run([sys.executable, ROOT / "kubeflow_runner.py", *arguments], cwd=tmp_path, check=True)
        spec = json.loads((tmp_path / "job.json").read_bytes())["pipelineSpec"]

        run("first").ended_well()
        assert (result("first")["status"], result("first")["model"]) == ("pushed", "gs://shop/root/serving/1")
        assert vertex.served() == "gs://shop/root/serving/1"

        # A run with nothing to train still sees to the endpoint.
        del vertex.things[vertex.all("endpoints")[0].name]
        run("again").ended_well()
        assert (result("again")["status"], vertex.served()) == ("unchanged", "gs://shop/root/serving/1")

        # Other data and settings, through the same spec; and a CustomJob of two replicas trains.
        write_learnable(tmp_path / "gcs/shop/week2", count=45)
        settings = QUICK_CONFIG | {"cloud": {"training": {"machine_type": "n1-standard-4", "workers": 1}}}
        week2 = {"data": "gs://shop/week2", "settings": json.dumps(settings)}
        logs = run("second", **week2).ended_well().logs
        assert "Training on 2 devices" in logs["Trainer"]  # which the job's chief has told it
        second = result("second")
        assert (second["version"], second["baseline"]) == (2, 1)
        assert second["baseline_metrics"]["miou"] < second["metrics"]["miou"]
        assert vertex.served() == "gs://shop/root/serving/2"
        trained = work / "training" / load_model(work).card.fingerprint[:16]
        assert [(entry["strategy"], entry["replicas"]) for entry in log_of(trained, "start")] == [("multi_worker", 2)]

        assert ask("rollback")["version"] == 3
        assert vertex.served() == "gs://shop/root/serving/3"
        run("third", data=week2["data"], settings=json.dumps(QUICK_CONFIG)).ended_well()
        assert result("third")["decision"] == "withdrawn"
        assert (vertex.served(), load_model(work).card.geometry.size) == ("gs://shop/root/serving/3", (16, 16))

        assert ask("promote", "third", "--reason", "x")["version"] == 4
        assert vertex.served() == "gs://shop/root/serving/4"

        # The job's machine has no GPU, and the step that waits for it says so.
        settings = QUICK_CONFIG | {"cloud": {"training": {"machine_type": "g2-standard-8", "accelerator": "NVIDIA_L4"}}}
        statuses = run("fourth", settings=json.dumps(settings))
        assert statuses["Trainer"] == 2 and "asks for 1 GPU, but TensorFlow sees none" in statuses.logs["Trainer"]

    assert [record["status"] for record in ask("runs")] == ["pushed", "unchanged", "pushed", "rejected", "failed"]
    assert len(list(work.glob("1234/*/Ingest*/records/Split-train"))) == 5
    ask("clean", "--yes", "--keep-versions", 1)
    assert sorted(path.parts[-4] for path in work.glob("1234/*/Ingest*/records/Split-train")) == ["fourth", "third"]
    assert [entry["removed"] for entry in ask("lineage")["history"]] == [True, True, False, False]
    assert not [path for path in work.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
