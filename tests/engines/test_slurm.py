import json

import pytest

from tests.engines.slurm import running_slurm
from tests.jobs import log_of
from tests.processes import wait_until
from tests.samples import MASKLINE, command_json, save, write_learnable

pytestmark = pytest.mark.engines
SETTINGS = "--set model.depth=2 --set model.width=8 --set train.learning_rate=0.01"


def test_a_job_of_two_tasks_is_preempted_resumes_and_is_pushed(tmp_path):
    write_learnable(tmp_path / "data")
    script = f"#!/bin/sh\nsrun {MASKLINE} run --data data --time-budget 30s {SETTINGS} --verbose --json > result.json\n"

    def log(kind):
        return [
            entry for file in tmp_path.glob("maskline-work/training/*/log.jsonl") for entry in log_of(file.parent, kind)
        ]

    with running_slurm() as slurm:
        options = ["--parsable", "--chdir", tmp_path, "--ntasks=2", "--open-mode=append"]
        job = slurm("sbatch", *options, "--requeue", "--output=job.log", save(tmp_path / "job.sh", script))

        def has_ended():
            return not slurm("squeue", "--noheader", "--jobs", job)

        wait_until(lambda: any(entry["seconds"] > 8 for entry in log("train")) or has_ended())
        slurm("sbatch", *options, "--partition=urgent", "--exclusive", "--wrap=sleep 1")
        wait_until(has_ended, 600)
        state, output = slurm("scontrol", "show", "job", job), (tmp_path / "job.log").read_text()

    assert "Restarts=1" in state and "JobState=COMPLETED" in state, output
    assert json.loads((tmp_path / "result.json").read_text())["status"] == "pushed"
    (resumed,) = log("resume")
    assert resumed["seconds"] > 8 and f"Saved step {resumed['step']}." in output
    assert [(entry["strategy"], entry["replicas"], entry["threads"]) for entry in log("start")] == [
        ("multi_worker", 2, 1)
    ] * 2
    assert "each of the 2 devices gets" in output
    assert [record["status"] for record in command_json("runs", cwd=tmp_path)] == ["interrupted", "pushed"]
