"""What a spec says of its pods and containers, and the image that they run."""

import json
import os
import re
import subprocess

import pytest
import yaml

from maskline import InputError, load_config
from maskline.modules.config.cloud import CloudConfig
from maskline.pipeline.cluster.compiling import as_text, compile_job
from maskline.pipeline.cluster.requirements import obstacles, require_compilable, unset_variables
from maskline.pipeline.cluster.task import run_id_of
from maskline.pipeline.steps import STEPS
from tests.samples import ROOT, save

PODS = """
cloud:
  image: parts:1
  workdir: /shared/work
  environment: {AWS_ENDPOINT_URL: 'http://minio:9000', TZ: $(HOME)}
  secrets: {AWS_ACCESS_KEY_ID: s3/id, AWS_SECRET_ACCESS_KEY: s3/key}
  pull_secrets: registry
  node_selector: {kubernetes.io/arch: amd64}
  resources:
    Trainer:
      accelerator: NVIDIA_L4
      node_selector: {cloud.google.com/gke-accelerator: nvidia-l4}
      tolerations:
        - {key: nvidia.com/gpu, effect: noschedule}
        - {key: spot, value: 'true', effect: NoExecute, tolerationSeconds: 60}
"""


def config_with(*settings):
    return load_config(overrides=["cloud.image=parts:1", "cloud.workdir=gs://shop/work", *settings])


def test_kubeflow_gets_variables_secrets_and_placement_and_chooses_the_root_itself(tmp_path):
    config = load_config(save(tmp_path / "pods.yaml", PODS))
    require_compilable(config.cloud, "kfp")
    spec, platforms = yaml.safe_load_all(as_text(compile_job(config, "kfp"), config.cloud, "kfp", tmp_path / "a.yaml"))
    assert "defaultPipelineRoot" not in spec
    container = spec["deploymentSpec"]["executors"]["Trainer_executor"]["container"]
    assert container["resources"]["accelerator"] == {"type": "nvidia.com/gpu", "count": "1"}
    assert container["env"] == [
        {"name": "AWS_ENDPOINT_URL", "value": "http://minio:9000"},
        {"name": "TZ", "value": "$$(HOME)"},
    ]

    pods = platforms["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    keys = [{"secretKey": "id", "envVar": "AWS_ACCESS_KEY_ID"}, {"secretKey": "key", "envVar": "AWS_SECRET_ACCESS_KEY"}]
    assert pods["Ingest_executor"] == {
        "secretAsEnv": [{"secretName": "s3", "keyToEnv": keys}],
        "imagePullSecret": [{"secretName": "registry"}],
        "nodeSelector": {"labels": {"kubernetes.io/arch": "amd64"}},
    }
    assert pods["Trainer_executor"] == pods["Ingest_executor"] | {
        "nodeSelector": {"labels": {"kubernetes.io/arch": "amd64", "cloud.google.com/gke-accelerator": "nvidia-l4"}},
        "tolerations": [
            {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"},
            {"key": "spot", "operator": "Equal", "value": "true", "effect": "NoExecute", "tolerationSeconds": 60},
        ],
    }


def test_on_vertex_the_root_is_the_workdir_and_only_the_last_task_fails_a_rejection():
    job = compile_job(config_with("cloud.fail_if_rejected=true"), "vertex")
    assert job["runtimeConfig"]["gcsOutputDirectory"] == "gs://shop/work"
    tasks = job["pipelineSpec"]["root"]["dag"]["tasks"]
    configs = {name: task["inputs"]["parameters"]["config"]["runtimeValue"]["constant"] for name, task in tasks.items()}
    assert [name for name, text in configs.items() if json.loads(text)["cloud"].get("fail_if_rejected")] == ["Verdict"]
    assert (set(tasks), tasks["Verdict"]["dependentTasks"]) == ({*STEPS, "Verdict"}, ["Report"])


@pytest.mark.parametrize(
    ("target", "setting", "words"),
    [
        ("kfp", "cloud.environment={API_KEY: hunter2}", "API_KEY a value that may be a secret"),
        ("kfp", "cloud.secrets={API_KEY: hunter2}", "Write SECRET/KEY"),
        ("vertex", "cloud.secrets={API_KEY: hunter2}", "if cloud.project is set"),
        ("vertex", "cloud.pull_secrets=registry", "only for --target kfp"),
        ("vertex", "cloud.resources={Trainer: {tolerations: {key: a}}}", "only for --target kfp"),
        ("kfp", "cloud.tolerations={effect: never}", "should be one of NoSchedule"),
        ("kfp", "cloud.workdir=", "No workdir is named"),
    ],
)
def test_what_no_spec_can_carry_is_refused_without_quoting_a_secret(target, setting, words):
    with pytest.raises(InputError, match=words) as refusal:
        require_compilable(config_with(setting).cloud, target)
    assert "hunter2" not in str(refusal.value)


def test_what_the_steps_may_lack_is_told():
    config = config_with(
        "runtime.mlflow=https://me:${PASS}@${HOST}/", "cloud.secrets={PASS: a}", "data.sources=s3://a/b"
    )
    assert [line.split()[3] for line in unset_variables(config)] == ["${HOST}."]
    assert not list(obstacles(config, "vertex"))
    (obstacle,) = obstacles(config_with("cloud.resources={Trainer: {accelerator: nvidia.com/gpu}}"), "vertex")
    assert "such as NVIDIA_L4" in obstacle


def test_every_step_finds_one_id_for_a_run_that_the_platform_did_not_name():
    run = "0b9c1e2a-5f0d-4a57-9d3e-8c1f6a7b2d40"
    for place in ("Ingest/records", "LiveModel/3f2a/model", "verdict/report"):
        assert run_id_of("{{$.pipeline_job_uuid}}", [f"minio://mlpipeline/v2/report/{run}/{place}"]) == run
    with pytest.raises(InputError, match=r"2\.5 or later"):
        run_id_of("{{$.pipeline_job_uuid}}", ["minio://mlpipeline/records"])


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ([], {}, "maskline --help"),
        ([], {"AIP_HTTP_PORT": "8080"}, "maskline serve"),
        (["--id=1", "--control_endpoint=a b"], {}, "boot --id=1 --control_endpoint=a b"),
        (["maskline", "runs"], {"AIP_HTTP_PORT": "8080"}, "maskline runs"),
    ],
)
def test_the_image_is_a_step_a_worker_and_a_server(tmp_path, arguments, variables, expected):
    for name in ("maskline", "boot"):
        save(tmp_path / name, f'#!/bin/sh\necho {name} "$@"').chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "BEAM_BOOT": str(tmp_path / "boot"), **variables}
    entry = ROOT / "scripts/container_entry.sh"
    assert subprocess.check_output([entry, *arguments], env=environment, text=True).strip() == expected


def test_the_image_has_the_locked_beam_a_numeric_user_and_the_drivers_folder():
    dockerfile = (ROOT / "Dockerfile").read_text()
    beam = re.search(r"apache/beam_python[\d.]+_sdk:(\S+)", dockerfile)[1]
    assert beam == max(re.findall(r'name = "apache-beam"\nversion = "(.+)"', (ROOT / "uv.lock").read_text()))
    assert re.search(r"^ARG USER=[1-9]\d*\nUSER \$USER$", dockerfile, re.MULTILINE)
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in dockerfile


def test_only_vertex_refuses_the_labels_of_kubernetes():
    cloud = CloudConfig(image="a", workdir="/work", labels={"kueue.x-k8s.io/queue-name": "Night"})
    require_compilable(cloud, "kfp")
    with pytest.raises(InputError, match="which Google refuses"):
        require_compilable(cloud, "vertex")
