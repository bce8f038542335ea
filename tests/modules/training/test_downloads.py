"""A download of pretrained weights that fails, and later works."""

import json
import os
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from huggingface_hub import constants

from maskline.modules.training.checkpoints import list_checkpoints
from tests.hub import fake_hub
from tests.jobs import job_in, train_here
from tests.samples import command, sets, write_learnable

pytestmark = pytest.mark.integration

PLANNED = ["train.steps=2", "model.input_size=16x24", "model.width=4", "train.calibration_batches=0"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with fake_hub() as server:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        yield server


def test_the_cause_is_shown_and_each_run_tries_again(hub, tmp_path):
    events = []
    first = job_in(tmp_path, base=PLANNED, listener=events.append, model="first")
    assert first.plan.model.encoder == "none"
    assert "403 Forbidden" in events[-1]["text"] and "trains from scratch" in events[-1]["text"]
    train_here(first)

    hub.requests.clear()
    second = job_in(tmp_path, base=PLANNED, model="second")
    assert hub.requests and (second.plan, second.folder, second.card) == (first.plan, first.folder, first.card)

    hub.status = 200
    restarted = job_in(tmp_path, base=PLANNED, model="second")
    assert (restarted.plan, restarted.folder) == (first.plan, first.folder)

    third = job_in(tmp_path, base=PLANNED, model="third")
    assert third.plan.model.encoder == "resnet18" and Path(third.encoder_weights).is_file()
    assert third.card.fingerprint != first.card.fingerprint
    assert list_checkpoints(first.path("checkpoints")) and not list_checkpoints(third.path("checkpoints"))
    assert third.card == job_in(tmp_path / "never failed", base=PLANNED).card


@pytest.mark.parametrize(("status", "encoder"), [(403, "none"), (200, "resnet18")])
def test_a_replica_that_starts_first_waits_for_the_chiefs_new_attempt(hub, tmp_path, status, encoder):
    job_in(tmp_path, base=PLANNED, model="first")
    hub.status = status
    with ThreadPoolExecutor(1) as pool:
        replica = pool.submit(job_in, tmp_path, base=PLANNED, model="second", is_chief=False)
        wait([replica], timeout=1)
        chief = job_in(tmp_path, base=PLANNED, model="second")
    assert chief.plan.model.encoder == encoder
    assert (replica.result().plan, replica.result().folder) == (chief.plan, chief.folder)


def test_a_smaller_encoder_that_stands_in_is_announced(hub, tmp_path):
    hub.status, events = 200, []
    job = job_in(tmp_path, base=["train.time_budget=100000h"], listener=events.append)
    assert job.plan.model.encoder == "resnet18"
    assert all(part in events[-1]["text"] for part in ("resnet50", "404", "uses resnet18 instead"))


@pytest.mark.slow
def test_a_run_is_unchanged_while_the_download_fails_and_trains_again_once_it_works(hub, tmp_path):
    data, variables = write_learnable(tmp_path / "data"), {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0"}
    variables["HF_HUB_CACHE"] = str(tmp_path / "hub")
    settings = sets("train.steps=60", "model.input_size=32", "model.width=8", "train.learning_rate=0.01")
    settings += sets("model.max_latency=10s")  # or the pretrained network might be too slow to follow the first

    def run():
        done = command("run", "--data", data, "--json", *settings, cwd=tmp_path, env=os.environ | variables)
        assert done.returncode in (0, 3), done.stderr
        return json.loads(done.stdout), done.stderr

    for status in ("pushed", "unchanged"):
        result, errors = run()
        assert result["status"] == status and "403 Forbidden" in errors

    hub.status = 200
    result, errors = run()
    assert result["status"] in ("pushed", "rejected") and "so a new model is trained" in errors
    assert "encoder: resnet18" in Path(result["plan"]).read_text()
