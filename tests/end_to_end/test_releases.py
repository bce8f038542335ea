"""The story of a weekly job, through the real command and real TFX runs.

Each stage is a fixture that builds on the one before, and each test starts from the stage that it names.
"""

import csv
import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from maskline import load_model
from maskline.modules.exports.card import model_digest
from maskline.modules.releases.publishing import holding
from tests.processes import wait_until, wait_until_gone
from tests.samples import MASKLINE, ROOT, command, command_json, random_for, save, sets, write_learnable
from tests.snapshots import Snapshot

pytestmark = pytest.mark.slow

CLASSES = ["background", "<script>", "=1+1 [red]\x1b[2J"]
WEEKLY = sets(
    "model.depth=2",
    "model.width=8",
    "model.max_latency=10s",  # so that no plan depends on how busy this machine is
    "train.steps=80",
    "train.learning_rate=0.01",
    f"data.classes={json.dumps(CLASSES)}",
)
COARSE = sets("model.input_size=16x16")


def write_manifest(data, numbers, splits=("train", "train", "test", "train", "validation")):
    with (data / "manifest.csv").open("w", newline="") as file:
        rows = [(f"images/part{n}.jpg", f"masks/part{n}.png", splits[n % 5], f"<b>{n // 5 % 2}") for n in numbers]
        csv.writer(file).writerows([("image", "mask", "split", "line"), *rows])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    home = tmp_path_factory.mktemp("weekly")
    data, work = write_learnable(home / "data", count=50), home / "maskline-work"

    def ask(*arguments, status=0):
        return command_json(*arguments, status=status, cwd=home)

    def run(*more, status=0, data=data):
        return ask("run", "--data", data, *WEEKLY, *more, status=status)

    def start(*more):
        arguments = [MASKLINE, "run", "--data", data, "--json", *WEEKLY, *sets("gate.max_drop=1"), *more]
        return subprocess.Popen(arguments, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def served(version):
        return model_digest(work / "serving" / str(version))

    return SimpleNamespace(home=home, data=data, work=work, ask=ask, run=run, start=start, served=served)


@pytest.fixture(scope="module")
def no_runs(job):
    return Snapshot(job.home)


@pytest.fixture(scope="module")
def first(job, no_runs):
    no_runs.restore()
    write_manifest(job.data, range(48))
    return Snapshot(job.home, job.run(*COARSE))


@pytest.fixture(scope="module")
def second(job, first):
    first.restore()
    write_manifest(job.data, range(1, 50))
    manifest = (job.data / "manifest.csv").read_text()
    for number, split in ((3, "test"), (8, "validation"), (48, "test")):
        manifest = manifest.replace(f"part{number}.png,train", f"part{number}.png,{split}")
    (job.data / "manifest.csv").write_text(manifest)
    mask = np.array(Image.open(job.data / "masks/part5.png"))
    mask[0, 0] = 90 if mask[0, 0] != 90 else 0
    save(job.data / "masks/part5.png", mask)
    return Snapshot(job.home, job.run())


@pytest.fixture(scope="module")
def third(job, second):
    second.restore()
    shuffled = shutil.copytree(job.data, job.home / "shuffled")
    learned = [number for number in range(50) if number % 5 != 2 and number not in (3, 48)]
    for size in range(6):  # the pairs of one size
        numbers = [number for number in learned if number % 6 == size]
        for number, other in zip(numbers, np.roll(numbers, random_for(size).integers(1, 4)), strict=True):
            shutil.copy(job.data / f"masks/part{other}.png", shuffled / f"masks/part{number}.png")
    return Snapshot(job.home, job.run(data=shuffled, status=3))


@pytest.fixture(scope="module")
def rolled_back(job, third):
    third.restore()
    return Snapshot(job.home, job.ask("rollback", "--reason", "misses <script>"))


@pytest.fixture(scope="module")
def run_again(job, rolled_back):
    rolled_back.restore()
    return Snapshot(job.home, job.run(status=3))


@pytest.fixture(scope="module")
def promoted(job, run_again):
    done = job.ask("promote", run_again.restore()["run_id"], "--reason", "it was the lamp")
    return Snapshot(job.home, (done, job.run()))


def test_a_first_model_is_pushed(first):
    assert (first.result["status"], first.result["version"]) == ("pushed", 1)
    assert "this verdict rests on 10 test images" in first.result["warnings"][0]


def test_a_better_one_replaces_it(job, second):
    second = second.restore()
    assert (second["status"], second["version"], second["baseline"]) == ("pushed", 2, 1)
    assert second["difference"]["low"] > 0 and second["decision"] == "passed"
    assert "mIoU on the earlier test images" in [check["measure"] for check in second["checks"]]
    assert second["metrics"]["images"] == 11  # part48 is new; version 1 has learned from part3, which is left out

    # TFMA's sums for each slice equal those made outside the pipeline, one image at a time.
    for version, metrics in ((1, second["baseline_metrics"]), (2, second["metrics"])):
        alone = job.ask("evaluate", "--data", job.data, "--model", version, "--split", "test", *WEEKLY)["metrics"]
        assert list(metrics["slices"]) == ["line=<b>0", "line=<b>1"]
        for name, of_slice in metrics["slices"].items():
            np.testing.assert_allclose(of_slice["confusion_matrix"], alone["slices"][name]["confusion_matrix"], atol=2)
            assert of_slice["regions"] == alone["slices"][name]["regions"]


def test_one_trained_on_shuffled_labels_is_rejected(third):
    third = third.restore()
    assert any("worse than the live model: its mIoU is" in reason for reason in third["reasons"])
    page = Path(third["report"]).read_text()
    assert "Rejected" in page and "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page
    assert "The largest regressions" in page and "images/part" in page


def test_a_rollback_restores_the_first(job, rolled_back):
    done = rolled_back.restore()
    assert (done["status"], done["version"], done["restores"]) == ("rolled_back", 3, 1)
    assert job.served(3) == job.served(1) != job.served(2)


def test_the_weekly_job_runs_again_and_the_withdrawn_model_stays_out(job, run_again):
    again = run_again.restore()
    assert (again["status"], again["version"], again["cached_steps"]) == ("rejected", None, [])
    assert again["decision"] == "withdrawn"
    assert again["withdrawn_files"] == ["images/part48.jpg", "images/part49.jpg", "images/part5.jpg"]
    assert "a rollback withdrew it (misses <script>)" in again["reasons"][0]
    assert "a rollback withdrew it (misses &lt;script&gt;)" in Path(again["report"]).read_text()
    assert not (job.work / "serving/4").exists()


def test_promote_brings_it_back(job, second, promoted):
    done, next_run = promoted.restore()
    assert command("promote", second.result["run_id"], "--reason", " ", cwd=job.home).returncode == 2
    assert (done["status"], done["version"], done["run_id"], done["withdrawn"]) == (
        "promoted",
        4,
        second.result["run_id"],
        [],
    )
    assert job.served(4) == job.served(2)
    assert next_run["status"] == "unchanged"


def test_lineage_shows_all_of_it(job, first, second, third, promoted):
    promoted.restore()
    found, run_1, run_2 = job.ask("lineage"), first.result["run_id"], second.result["run_id"]
    assert [
        (entry["action"], entry["run_id"], entry["baseline"], entry["reason"], entry["live"])
        for entry in found["history"]
    ] == [
        ("push", run_1, None, None, False),
        ("push", run_2, 1, None, False),
        ("rollback", run_1, 2, "misses <script>", False),
        ("promote", run_2, 3, "it was the lamp", True),
    ]
    two = job.ask("lineage", 2)
    assert two["changes"] == {
        "added": ["images/part48.jpg", "images/part49.jpg"],
        "removed": ["images/part0.jpg", "images/part3.jpg"],
        "relabelled": ["images/part5.jpg"],
        "replaced": [],
        "moved": ["images/part8.jpg"],
    }
    assert two["data_digest"] == load_model(job.work).card.data_digest != job.ask("lineage", 1)["data_digest"]
    assert (two["config"]["train"]["steps"], two["plan"]["train"]["batch_size"], two["pairs"]) == (80, 8, 48)
    assert (two["evaluation"]["metrics"]["miou"], two["evaluation"]["baseline"]) == (
        second.result["metrics"]["miou"],
        1,
    )
    assert len(two["code"]["digest"]) == 64 and two["report"] == second.result["report"]
    runs = [(run["status"], run["versions"]) for run in job.ask("runs")]
    assert runs == [("pushed", [1, 3]), ("pushed", [2, 4]), ("rejected", []), ("rejected", []), ("unchanged", [])]
    assert job.ask("report", third.result["run_id"][-4:])["report"] == third.result["report"]


def test_the_plain_client_of_the_manual_reads_it_too(job, promoted):
    promoted.restore()
    script = (ROOT / "docs/releases.md").read_text().split("```python")[1].split("```")[0]
    lines = subprocess.check_output([sys.executable, "-c", script], cwd=job.home, text=True).splitlines()
    assert [line for line in lines if line[0] != " "][2:] == ["3 rollback misses <script>", "4 promote it was the lamp"]
    assert any("/Trainer/model/" in line for line in lines)


def test_names_stay_text_in_the_terminal(job, promoted):
    promoted.restore()
    for arguments in (["lineage"], ["run", "--data", job.data, *WEEKLY]):
        done = command(*arguments, cwd=job.home)
        assert done.returncode == 0 and "\x1b" not in done.stdout + done.stderr
        assert "<script>" in done.stdout and "=1+1 [red]" in done.stdout


def test_clean_shows_first_and_leaves_all_that_a_rollback_or_a_promotion_needs(job, first, third, promoted):
    promoted.restore()
    before = set(job.work.rglob("*"))
    shown = job.ask("clean")
    assert not shown["removed"] and set(job.work.rglob("*")) == before
    assert {item["kind"] for item in shown["items"]} == {
        "records",
        "candidate models",
        "copies of served models",
        "checkpoints",
    }
    assert job.ask("clean", "--yes")["items"] == shown["items"]
    assert not any(Path(item["path"]).exists() for item in shown["items"])
    assert job.ask("clean")["items"] == []

    done = job.ask("promote", third.result["run_id"], "--reason", "to see")
    assert (done["version"], done["overruled"]) == (5, third.result["reasons"])
    assert job.ask("rollback")["restores"] == 4
    job.ask("clean", "--yes", "--keep-runs", 0, "--keep-versions", 1)
    assert sorted(path.name for path in (job.work / "serving").iterdir()) == ["3", "6"]
    assert job.ask("lineage", 2)["changes"]["removed"] == ["images/part0.jpg", "images/part3.jpg"]
    assert Path(job.ask("report", first.result["run_id"])["report"]).exists()


def test_two_runs_at_once_and_kills_leave_a_loadable_model_and_a_true_history(job, no_runs):
    no_runs.restore()
    write_manifest(job.data, range(50))
    runs = [job.start(*sets(f"seed={seed}")) for seed in (1, 2)]
    results = sorted((json.loads(run.communicate(timeout=900)[0]) for run in runs), key=lambda entry: entry["version"])
    assert [(result["version"], result["baseline"]) for result in results] == [(1, None), (2, 1)]

    with holding(job.work / "serving"):  # so the Pusher waits, and is killed before it can publish
        run = job.start(*sets("seed=3", "gate.reference=1"))
        wait_until(lambda: list(job.work.glob("artifacts/Pusher/pushed_model/*"))[2:])
        assert job.ask("runs")[-1]["status"] == "running"
        kill(run)
    assert job.ask("runs")[-1]["status"] == "interrupted"

    run = job.start(*sets("seed=3", "gate.reference=1"))
    wait_until((job.work / "serving/3").exists)
    kill(run)
    assert [record["status"] for record in job.ask("runs")] == ["pushed", "pushed", "interrupted", "pushed"]
    assert job.ask("lineage")["evaluation"]["reference"] == 1
    assert load_model(job.work)(job.data / "images/part1.jpg").mask.any()
    assert job.run(*sets("seed=3"))["status"] == "unchanged"


def test_unrelated_data_goes_live_only_with_a_recorded_reason(job, second):
    second.restore()
    other = ["--data", write_learnable(job.home / "other", (0, 7)), *WEEKLY, *sets("data.classes=[ground, pebble]")]
    assert "--start-anew" in job.ask("run", *other, status=2)["error"]
    result = job.ask("run", *other, "--start-anew", "new product")
    assert (result["status"], result["baseline_metrics"]) == ("pushed", None)
    assert result["metrics"]["thresholds"][3]["tpr"] == 1
    assert job.ask("lineage")["reason"] == "new product"


def kill(run):
    children = psutil.Process(run.pid).children(recursive=True)
    for process in (*children, run):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    run.wait()
    wait_until_gone(children)
