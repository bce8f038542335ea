"""Every task of the compiled spec, run as Kubeflow Pipelines would, with artifacts copied in and out."""

import json

import pytest
import yaml

from maskline import load_model
from tests.cloud.platforms import run_spec
from tests.samples import command, command_json, sets, write_learnable

QUICK = {"model": {"depth": 2, "width": 8}, "train": {"steps": 80, "learning_rate": 0.01}}


@pytest.mark.engines
def test_three_runs_and_a_rollback(tmp_path):
    data, work = write_learnable(tmp_path / "volume/data"), tmp_path / "volume/work"
    arguments = ["--target", "kfp", "--image", "parts:1", "--pipeline-root", "minio://mlpipeline/v2", "--workdir", work]
    arguments += sets(f"cloud.volumes={{shared: {tmp_path / 'volume'}}}", "cloud.fail_if_rejected=true")
    command_json("kubeflow", *arguments, "--out", tmp_path / "spec.yaml")
    spec, _ = yaml.safe_load_all((tmp_path / "spec.yaml").read_text())

    def run(name, **model):
        settings = json.dumps(QUICK | {"model": QUICK["model"] | model})
        statuses = run_spec(spec, "kfp", tmp_path / "objects", name, data=str(data), settings=settings)
        return statuses["Report"], json.loads((work / "runs" / name / "result.json").read_bytes())["result"]

    status, first = run("first", input_size=16)
    assert (status, first["status"], first["version"]) == (0, "pushed", 1)
    status, second = run("second")
    assert (status, second["version"], second["baseline"], second["baseline_metrics"]) == (0, 2, 1, first["metrics"])
    assert "Pushed as version 2" in (work / "runs/second/report.html").read_text()

    assert command_json("rollback", "--workdir", work)["restores"] == 1
    status, third = run("third")
    assert (status, third["status"], third["baseline"]) == (3, "rejected", 3)
    assert "a rollback withdrew it" in third["reasons"][0]
    assert load_model(work).card.geometry.size == (16, 16)
    assert "the platform's own metadata" in command("runs", "--workdir", work).stderr
