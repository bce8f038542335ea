"""Pretrained weights: they are the pinned ones, or the command stops. Nothing stands in for them."""

import hashlib
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants

from maskline import InputError, load_config
from maskline.modules.config.model import ModelConfig
from maskline.modules.events import ignore
from maskline.modules.exports.saved_model import export_model
from maskline.modules.models.encoders import all_encoders, resnet
from maskline.modules.models.pretrained import fetch_encoder, fetch_weights
from maskline.modules.planning.fingerprint import fingerprint
from tests.hub import fake_hub
from tests.jobs import job_in, train_here
from tests.samples import command, sets, write_learnable

PLANNED = ["train.steps=2", "model.input_size=16x24", "model.width=4", "train.calibration_batches=0"]
RESNET = "timm/resnet18.a1_in1k"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It serves this process and its children."""
    with fake_hub() as server:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        yield server


@pytest.fixture
def pinned(hub, monkeypatch):
    """A hub that works, and whose random weights are the pinned ones."""
    first, *others = resnet.ENCODERS
    pin = first.pin._replace(sha256=hashlib.sha256(hub.content).hexdigest())
    monkeypatch.setattr(resnet, "ENCODERS", [replace(first, pin=pin), *others])
    hub.status = 200
    return pin


@pytest.mark.integration
@pytest.mark.parametrize(
    "words",
    [
        ["run", "--time-budget", "20s"],
        ["train", *sets("train.steps=2")],
        ["benchmark", "--warmup", 1, "--iterations", 1],
        ["audit", "--time-budget", "10s"],
        ["cross-validate", *sets("train.steps=2")],
        ["suggest", "data/images", "--count", 1, "--out", "next"],
    ],
    ids=lambda words: words[0],
)
def test_a_command_that_gets_no_weights_stops_at_once_and_says_what_to_do(hub, tmp_path, words):
    done = command(*words, "--data", write_learnable(tmp_path / "data"), cwd=tmp_path)
    assert done.returncode == 2
    said = " ".join(done.stderr.split())
    assert "403 Forbidden" in said and "model.encoder_weights=FILE" in said and "model.encoder=none" in said
    assert "Starting the pipeline" not in said and "Fold 1" not in said
    assert not list(tmp_path.glob("*/serving/*")) and not (tmp_path / "next").exists()


@pytest.mark.integration
def test_under_any_runner_the_trainer_refuses_and_its_advice_works(hub, tmp_path):
    with pytest.raises(InputError, match="403 Forbidden") as error:
        job_in(tmp_path, base=PLANNED)
    (brought := tmp_path / "brought.safetensors").write_bytes(hub.content)
    encoder, weights, none = re.findall(r"--set (\S+)", str(error.value))
    job = job_in(tmp_path, encoder, weights.replace("FILE", str(brought)), base=PLANNED)
    assert job.plan.model.encoder == "resnet18" and Path(job.encoder_weights).read_bytes() == hub.content
    assert job_in(tmp_path, none, base=PLANNED).encoder_weights is None


def test_a_file_that_is_brought_to_the_named_place_needs_no_hub_and_no_setting(hub, pinned):
    def refusal():
        with pytest.raises(InputError, match="403 Forbidden") as error:
            fetch_weights(RESNET, ignore)
        return str(error.value)

    hub.status = 403
    assert "damaged" not in refusal()
    (place := Path(re.search("to this machine, as (.*)", refusal())[1])).parent.mkdir(parents=True, exist_ok=True)
    place.write_text("<html>Please log in</html>")
    assert "The file that is there now is damaged, or is another one." in refusal()
    place.write_bytes(hub.content)
    hub.requests.clear()
    assert fetch_weights(RESNET, ignore) == place and not hub.requests


@pytest.mark.integration
def test_good_parts_alone_are_offered_no_setting_that_would_still_need_the_download(hub, tmp_path):
    done = command("run", "--good", write_learnable(tmp_path / "data") / "images", cwd=tmp_path)
    said = "".join(done.stderr.split())
    assert done.returncode == 2 and "Startingthepipeline" not in said
    assert "models--timm--vit_small_patch14_dinov2.lvd142m" in said and "--set" not in said


def test_without_its_fine_stage_the_hybrid_offers_dinov2_alone(hub, tmp_path):
    (brought := tmp_path / "brought.safetensors").write_bytes(hub.content)
    with pytest.raises(InputError, match="resnet18") as error:
        fetch_encoder(ModelConfig(encoder="dinov2-hybrid", encoder_weights=str(brought)), ignore)
    assert re.findall(r"--set (\S+)", str(error.value)) == ["model.encoder=dinov2-small"]


@pytest.mark.integration
def test_no_smaller_encoder_stands_in(hub, tmp_path):
    hub.status = 200
    with pytest.raises(InputError, match=r"resnet50.* can't be downloaded"):
        job_in(tmp_path, base=["train.time_budget=100000h"])


@pytest.mark.integration
@pytest.mark.parametrize("settings", [[], ["train.initial_weights=live"]])
def test_a_substitute_that_an_earlier_release_published_holds_no_plan_back(pinned, tmp_path, settings):
    scratch = job_in(tmp_path, "model.encoder=none", base=PLANNED)
    card = scratch.card.model_copy(update={"weights_fingerprint": None})  # as that release marked it
    export_model(train_here(scratch).network, card, str(tmp_path / "serving/1"))
    job = job_in(tmp_path, *settings, base=PLANNED)
    assert job.plan.model.encoder == "resnet18" and job.encoder_weights


def test_every_encoder_is_pinned():
    for encoder in all_encoders().values():
        assert re.fullmatch("[0-9a-f]{40} [0-9a-f]{64}", " ".join(encoder.pin))


def test_other_weights_than_the_pinned_ones_are_refused_each_time(hub):
    hub.status = 200
    for _ in range(2):
        with pytest.raises(InputError, match=f"SHA-256 is {hashlib.sha256(hub.content).hexdigest()}"):
            fetch_weights(RESNET, ignore)


@pytest.mark.parametrize("only_main", [False, True])
def test_the_pinned_file_is_downloaded_once_even_from_a_mirror_of_the_main_branch(hub, pinned, only_main):
    hub.revisions = ["main" if only_main else pinned.revision]
    assert fetch_weights(RESNET, ignore).read_bytes() == hub.content
    hub.requests.clear()
    assert fetch_weights(RESNET, ignore).read_bytes() == hub.content and not hub.requests


def test_a_damaged_copy_in_the_cache_is_replaced(hub, pinned):
    fetch_weights(RESNET, ignore).write_bytes(hub.content[:-4] + b"rot!")
    assert fetch_weights(RESNET, ignore).read_bytes() == hub.content


def test_the_fingerprint_follows_the_content_of_named_weights(hub, tmp_path, monkeypatch):
    hub.status, config = 200, load_config(overrides="model.encoder_weights=someone/resnet18")
    before = fingerprint("data", config)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "on another machine"))
    assert fingerprint("data", config) == before
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "a year later"))
    hub.content += b"trained further"
    assert fingerprint("data", config) != before


@pytest.mark.parametrize("settings", [[], ["model.encoder=resnet18"], ["train.initial_weights=live"]])
def test_the_fingerprint_follows_the_pin_with_no_download(hub, request, settings):
    configs = load_config(overrides=settings), load_config(overrides="model.encoder=none")
    before = [fingerprint("data", config) for config in configs]
    request.getfixturevalue("pinned")
    assert [fingerprint("data", config) == old for config, old in zip(configs, before, strict=True)] == [False, True]
    assert not hub.requests


@pytest.mark.integration
@pytest.mark.parametrize("first", ["", "import huggingface_hub.constants"], ids=["alone", "after the Hub's client"])
def test_python_tells_the_hub_nothing_but_the_file_that_it_wants(hub, tmp_path, first):
    write_learnable(tmp_path / "data")
    script = f"{first}\nimport maskline\n"
    script += "maskline.run(maskline.load_config(overrides=['data.sources=data', 'model.encoder=resnet18']))"
    plain = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and name != "DO_NOT_TRACK"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=plain, capture_output=True, text=True)
    assert "403 Forbidden" in done.stderr
    assert hub.requests and all(path.endswith("/model.safetensors") for path in hub.requests)
    assert not any("agent/" in agent for agent in hub.agents)
