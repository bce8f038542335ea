"""Every task of the compiled spec, run as Kubeflow Pipelines would, with artifacts copied in and out."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from maskline.pipeline.steps import STEPS
from tests.cloud.platforms import OnKubeflow
from tests.releases import RELEASES, THE_OLD_COMMAND, source_of
from tests.samples import QUICK_CONFIG, command, save, sets, write_learnable

LENIENT = {"gate": {"max_drop": 1, "max_class_drop": 1, "undecided": "push"}}


def sized(side):
    return QUICK_CONFIG | LENIENT | {"model": QUICK_CONFIG["model"] | {"input_size": side}}


@pytest.mark.slow
def test_every_command_works_in_the_workdir_of_a_run_that_the_platform_gave_no_id(tmp_path):
    data, cluster = write_learnable(tmp_path / "volume/data"), OnKubeflow(tmp_path)
    mask = np.array(Image.open(data / "masks/part0.png"))
    mask[0, 0] = 7
    save(data / "masks/part0.png", mask)
    states = {}

    def look(task):
        states[task] = task == "Trainer" and cluster.ask("runs")[0]["status"]

    logs = cluster.run("first", data, QUICK_CONFIG, names_runs=False, before=look).ended_well().logs
    first = cluster.result("first")
    assert (first["status"], first["version"], states["Trainer"]) == ("pushed", 1, "running")
    assert "No test image has class_7" in first["warnings"][0] and first["warnings"][0] in logs["Ingest"]
    assert "No test image has class_7" in Path(first["report"]).read_text()
    assert "train.batch_size=8" in logs["Trainer"] and Path(first["plan"]).exists()

    cluster.run("again", data, QUICK_CONFIG).ended_well()
    assert (cluster.result("again")["status"], cluster.result("again")["metrics"]) == ("unchanged", first["metrics"])
    assert [path.stem for path in (cluster.work / "runs/again/steps").iterdir()] == ["Ingest"]

    shutil.rmtree(tmp_path / "objects")
    assert [(record["run_id"], record["status"]) for record in cluster.ask("runs")] == [
        ("first", "pushed"),
        ("again", "unchanged"),
    ]
    lineage = cluster.ask("lineage")
    assert (lineage["run_id"], lineage["pairs"], lineage["plan"]["train"]["steps"]) == ("first", 40, 80)
    assert "Pushed as version 1" in Path(cluster.ask("report")["report"]).read_text()
    assert cluster.ask("tune")["curve"]
    assert "candidate models" in {item["kind"] for item in cluster.ask("clean", "--yes", "--keep-runs", 0)["items"]}
    assert cluster.ask("lineage") == lineage
    assert "maskline kubeflow" in command("run", "--data", data, "--workdir", cluster.work).stderr


@pytest.mark.engines
def test_two_runs_that_start_at_once_take_turns(tmp_path):
    data, cluster = write_learnable(tmp_path / "volume/data"), OnKubeflow(tmp_path)
    runs = ThreadPoolExecutor(2).map(lambda side: cluster.run(f"at-{side}", data, sized(side)).ended_well(), (16, 32))
    assert sum("Waiting for run at-" in run.logs["Ingest"] for run in runs) == 1
    first, second = sorted(map(cluster.result, ("at-16", "at-32")), key=lambda result: result["version"])
    assert [(result["version"], result["baseline"]) for result in (first, second)] == [(1, None), (2, 1)]
    assert second["baseline_metrics"] == first["metrics"] != second["metrics"]


@pytest.mark.engines
def test_a_crash_is_no_rejection(tmp_path):
    data = write_learnable(tmp_path / "volume/data")
    cluster = OnKubeflow(tmp_path, *sets("cloud.fail_if_rejected=true"))

    def lose_the_scores(task):
        if task == "Report":
            shutil.rmtree(next(tmp_path.glob("objects/**/Evaluator")))

    statuses = cluster.run("first", data, QUICK_CONFIG, before=lose_the_scores)
    assert (statuses["Report"], "Verdict" in statuses, cluster.result("first")["status"]) == (1, False, "pushed")
    (record,) = cluster.ask("runs")
    assert record["status"] == "pushed" and record["warnings"][-1].startswith("Report failed.")

    assert cluster.run("second", tmp_path / "volume/absent", QUICK_CONFIG) == {"Ingest": 2}
    record = cluster.ask("runs")[1]
    assert record["status"] == "failed" and "absent does not exist" in record["reasons"][0]
    asking = {"cloud": {"resources": {"Ingest": {"accelerator": "nvidia.com/gpu"}}}}
    assert "asks for 1 GPU, but TensorFlow sees none" in cluster.run("third", data, asking).logs["Ingest"]
    assert not list((cluster.work / "turns").iterdir())


@pytest.mark.engines
@pytest.mark.parametrize("release", RELEASES)
def test_the_workdir_of_an_earlier_release_goes_on_with_a_spec_that_is_compiled_again(tmp_path, release):
    old = {"PYTHONPATH": str(source_of(release, tmp_path / "source"))}

    def old_command(*arguments):
        subprocess.run(
            [sys.executable, "-c", THE_OLD_COMMAND, *arguments], env=os.environ | old, cwd=tmp_path, check=True
        )

    arguments = ["--pipeline-root", "minio://mlpipeline/v2", *sets("cloud.fail_if_rejected=true")]
    data, cluster = (
        write_learnable(tmp_path / "volume/data"),
        OnKubeflow(tmp_path, *arguments, compile_with=old_command),
    )
    cluster.run(
        "old", data, QUICK_CONFIG | {"model": QUICK_CONFIG["model"] | {"input_size": 16}}, variables=old
    ).ended_well()

    cluster = OnKubeflow(tmp_path, *arguments)
    assert list(cluster.run("new", data, QUICK_CONFIG).ended_well()) == [*STEPS, "Verdict"]
    assert [(record["run_id"], record["version"], record["baseline"]) for record in cluster.ask("runs")] == [
        ("old", 1, None),
        ("new", 2, 1),
    ]
    assert cluster.ask("lineage", 1)["miou"] == cluster.result("old")["metrics"]["miou"]
    cluster.ask("rollback")
    assert cluster.run("again", data, QUICK_CONFIG)["Verdict"] == 3
