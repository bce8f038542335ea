"""Failure and outside launchers, through the real command."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.jobs import log_of
from tests.processes import free_port, wait_until, wait_until_gone, workers_below
from tests.samples import MASKLINE, command_json, sets, write_learnable

QUICK = sets("model.depth=1", "model.width=8", "train.learning_rate=0.01", "gate.max_drop=1", "runtime.log_every=1")


@pytest.fixture
def home(tmp_path):
    return write_learnable(tmp_path / "data").parent


@pytest.fixture
def task(home):
    started = []

    def start(verb, *settings, prefix=(), **environment):
        arguments = [*prefix, MASKLINE, verb, "--data", "data", "--json", *QUICK, *sets(*settings)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(arguments, cwd=home, env=os.environ | environment, **pipes))
        return started[-1]

    def log(kind):
        logs = list(home.glob("maskline-work/training/*/log.jsonl"))
        return log_of(logs[0].parent, kind) if logs else []

    yield SimpleNamespace(start=start, log=log)
    for process in started:
        process.kill()


def finish(process, status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return SimpleNamespace(output=output, errors=errors, json=lambda: json.loads(output))


def descendants(*processes):
    return [child for process in processes for child in psutil.Process(process.pid).children(recursive=True)]


@pytest.mark.slow
def test_after_kill_9_the_same_command_trains_for_the_rest_and_pushes(task, home):
    settings = ["train.time_budget=12s", "runtime.checkpoint_interval=0.5s"]  # however slow the disk is
    first = task.start("run", *settings)
    wait_until(lambda: any(entry["seconds"] > 6 for entry in task.log("train")))
    children = descendants(first)
    first.kill()
    wait_until_gone(children)
    before = task.log("train")

    second = finish(task.start("run", *settings))
    assert second.json()["status"] == "pushed"
    (resume,) = task.log("resume")
    assert f"Resuming from step {resume['step']}" in second.errors
    assert resume["seconds"] > before[-1]["seconds"] / 2
    after = task.log("train")[len(before) :]
    assert after[0]["step"] == resume["step"] + 1
    assert after[-2]["seconds"] < 12 <= after[-1]["seconds"]
    assert [run["status"] for run in command_json("runs", cwd=home)] == ["interrupted", "pushed"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first(task, home, number):
    process = task.start("train", f"train.steps={10**6 + number}")
    wait_until(lambda: len(task.log("train")) > 5)
    children = descendants(process)
    process.send_signal(number)
    if number == signal.SIGTERM:  # as Slurm does
        time.sleep(0.02)
        process.send_signal(number)
    errors = finish(process, 128 + number).errors
    step = task.log("train")[-1]["step"]
    assert f"Saved step {step}." in errors
    assert list(home.glob(f"maskline-work/training/*/checkpoints/step-{step:09}.npz"))
    wait_until_gone(children)


@pytest.mark.slow
def test_train_stops_before_the_gate_and_is_watched_and_run_reuses_its_model(task, home):
    # The watcher must load TensorFlow in this time.
    settings = ["train.time_budget=30s", "seed=1", "train.validation_until=1"]
    training = task.start("train", *settings)
    wait_until(lambda: task.log("start"))
    watched = command_json("evaluate", "--watch", "--timeout", "2m", cwd=home)["checkpoints"]
    trained = finish(training).json()
    assert (trained["status"], trained["version"], "Evaluator" in trained["seconds"]) == ("trained", None, False)
    assert Path(trained["model"], "saved_model.pb").exists()
    assert not list(home.glob("maskline-work/serving/*"))
    assert len(watched) > 1
    assert watched[-1]["step"] == task.log("train")[-1]["step"]
    assert watched[-1]["metrics"]["miou"] == pytest.approx(task.log("validation")[-1]["miou"], abs=1e-3)

    pushed = finish(task.start("run", *settings)).json()
    assert (pushed["status"], "Trainer" in pushed["cached_steps"]) == ("pushed", True)


@pytest.mark.engines
def test_mpirun(task):
    mpirun = [
        "mpirun",
        "-n",
        "2",
        "--oversubscribe",
        "--bind-to",
        "none",
        *(["--allow-run-as-root"] * (os.geteuid() == 0)),
    ]
    result = finish(task.start("run", "train.steps=60", prefix=mpirun)).json()
    assert result["status"] == "pushed"
    assert [(entry["strategy"], entry["replicas"]) for entry in task.log("start")] == [("multi_worker", 2)]


@pytest.mark.slow
def test_under_tf_config_a_dead_rank_is_named_and_a_new_start_resumes(task):
    def start():
        cluster = {"chief": [f"localhost:{free_port()}"], "worker": [f"localhost:{free_port()}"]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": kind, "index": 0}}) for kind in cluster]
        settings = ["train.time_budget=10s", "runtime.checkpoint_interval=0.5s"]
        return [task.start("train", *settings, TF_CONFIG=config) for config in configs]

    chief, worker = start()
    wait_until(lambda: any(entry["seconds"] > 5 for entry in task.log("train")))
    children = descendants(chief, worker)
    assert len(workers_below(chief.pid)) == len(workers_below(worker.pid)) == 1
    worker.kill()
    assert "Worker 1 has died. The end of" in finish(chief, 1).errors
    wait_until_gone(children)

    chief, worker = start()
    assert finish(chief).json()["status"] == "trained"
    finish(worker)
    assert task.log("resume")[0]["step"] > 0


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_starts_is_named(task, rank):
    variables = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"}
    errors = finish(task.start("train", "runtime.start_timeout=1", **variables), 1).errors
    assert f"Worker {1 - rank} did not start within 1 s" in errors


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("train.class_weights={clas_90: 2}", "Did you mean class_90?"),
        ("model.thresholds.clas_90=0.3", "Did you mean class_90?"),
        ("train.best_metric=iou", "Did you mean miou?"),
        ("train.initial_weights=lost", "no model or checkpoint"),
        ("runtime.hostfile=lost", "lost can't be read"),
        ("runtime.workers=9; train.steps=5", "train.batch_size is 8, for 9 workers"),
        ("train.augment.zom=0.1", "Did you mean train.augment.zoom?"),
        ("train.loss=dise", "train.loss is 'dise', but should be 'cross_entropy'"),
    ],
)
def test_a_training_setting_that_cannot_work_is_refused_before_the_pipeline(task, setting, expected):
    errors = finish(task.start("train", *setting.split("; ")), 2).errors
    assert expected in errors and "Starting the pipeline" not in errors
