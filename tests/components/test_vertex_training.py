import os
import signal
import sys
import threading
from pathlib import Path

import grpc
import pytest
from tfx.dsl.component.experimental import placeholders as at
from tfx.orchestration import metadata, pipeline
from tfx.orchestration.kubeflow.v2.kubeflow_v2_dag_runner import KubeflowV2DagRunner, KubeflowV2DagRunnerConfig
from tfx.orchestration.local.local_dag_runner import LocalDagRunner
from tfx.types import standard_artifacts

from maskline import create_vertex_training
from maskline.modules.cloud.vertex import deploy_live, job_spec_for, run_custom_job
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.errors import RunError
from tests.cloud.vertex import serving_vertex
from tests.processes import wait_until

PLACE = {"project": "shop", "region": "europe-west4", "image": "tool:1"}


@pytest.fixture
def vertex():
    with serving_vertex(dict(os.environ)) as fake:
        fake.cloud = CloudConfig(**fake.settings, image="tool:1", training={"machine_type": "n1-standard-4"})
        yield fake


def run_python(vertex, code, step="a"):
    run_custom_job(vertex.cloud, "job", job_spec_for(vertex.cloud, [sys.executable, "-c", code]), step)


def test_containers_pass_artifacts_and_parameters_in_a_real_pipeline(vertex, tmp_path):
    script = "import sys; _, out, word, *files = sys.argv\n"
    script += "print(word, *(open(file).read() for file in files), end='', file=open(out, 'w'))"
    usual = PLACE | {
        "command": [sys.executable, "-c", script],
        "cloud": vertex.settings,
        "outputs": {"model": standard_artifacts.Model},
    }
    written = at.ConcatPlaceholder([at.OutputUriPlaceholder("model"), "/text"])
    first = create_vertex_training(
        "First", args=[written, at.InputValuePlaceholder("rate")], parameters={"rate": 0.5}, **usual
    )
    read = at.ConcatPlaceholder([at.InputUriPlaceholder("start"), "/text"])
    second = create_vertex_training(
        "Second",
        args=[written, "after", read],
        inputs={"start": first.outputs["model"]},
        labels={"team": "qa"},
        **usual,
    )
    store = metadata.sqlite_metadata_connection_config(str(tmp_path / "store"))
    graph = pipeline.Pipeline("two", str(tmp_path), store, [first, second])
    LocalDagRunner().run(graph)
    assert [path.read_text() for path in tmp_path.glob("Second/model/*/text")] == ["after 0.5"]
    assert [job.labels.get("team") for job in vertex.all("customJobs")] == [None, "qa"]
    compiled = KubeflowV2DagRunner(KubeflowV2DagRunnerConfig(default_image="parts:1")).run(graph, write_out=False)
    assert compiled["pipelineSpec"]["root"]["dag"]["tasks"]["Second"]["dependentTasks"] == ["First"]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"image": None}, ValueError),
        ({"region": None}, ValueError),
        ({"args": [at.InputUriPlaceholder("lost")]}, ValueError),
        ({"parameters": {"sizes": [1]}}, TypeError),
        ({"args": [3]}, TypeError),
    ],
)
def test_mistakes_show_when_the_step_is_made(change, error):
    with pytest.raises(error):
        create_vertex_training("Step", **PLACE | change)


def test_pools_are_in_vertex_order_and_a_stated_spec_keeps_what_it_says():
    training = {
        "machine_type": "g2",
        "accelerator": "NVIDIA_L4",
        "workers": 3,
        "parameter_servers": 2,
        "parameter_server_machine_type": "n1",
    }
    pools = job_spec_for(CloudConfig(**PLACE, training=training), ["go"]).worker_pool_specs
    found = [
        (pool.replica_count, pool.machine_spec.machine_type, pool.machine_spec.accelerator_count) for pool in pools
    ]
    assert found == [(1, "g2", 1), (3, "g2", 1), (2, "n1", 0)]
    stated = {
        "workerPoolSpecs": [{"replicaCount": "1", "containerSpec": {"args": ["true"]}}],
        "enable_web_access": "true",
    }
    spec = job_spec_for(CloudConfig(**PLACE, service_account="me", training={"job_spec": stated}), ["go"], ["ours"])
    container = spec.worker_pool_specs[0].container_spec
    assert (container.image_uri, container.args, spec.enable_web_access, spec.service_account) == (
        "tool:1",
        ["true"],
        True,
        "me",
    )


def test_transient_errors_and_a_retried_step_start_one_job_and_a_failed_one_is_started_anew(vertex):
    with pytest.raises(RunError, match=r"JOB_STATE_FAILED\. The replicas exited with \[7\]"):
        run_python(vertex, "exit(7)")
    vertex.faults = {"CreateCustomJob": ["lost"], "GetCustomJob": [grpc.StatusCode.UNAVAILABLE] * 2}
    vertex.faults["ListCustomJobs"] = [grpc.StatusCode.RESOURCE_EXHAUSTED]
    for _ in range(2):
        run_python(vertex, "pass")
    assert [job.state.name for job in vertex.all("customJobs")] == ["JOB_STATE_FAILED", "JOB_STATE_SUCCEEDED"]


def test_a_cancelled_step_cancels_its_job(vertex):
    threading.Thread(
        target=lambda: wait_until(lambda: vertex.requests("GetCustomJob")) and os.kill(os.getpid(), signal.SIGTERM)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        run_python(vertex, "import time; time.sleep(600)")
    assert [job.state.name for job in vertex.all("customJobs")] == ["JOB_STATE_CANCELLED"]


def test_the_endpoint_follows_the_serving_folder_through_lost_replies(vertex, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLINE_MOUNTS", str(tmp_path))
    cloud, serving = (
        CloudConfig(**vertex.settings, serving={"model": "parts", "endpoint": "line-1"}),
        Path(tmp_path, "gcs/shop/serving"),
    )
    for version in (1, 2, 2):
        vertex.faults = {"UploadModel": ["lost"], "DeployModel": [grpc.StatusCode.UNAVAILABLE, "lost"]}
        (serving / str(version)).mkdir(parents=True, exist_ok=True)
        deploy_live(serving, cloud)
        assert vertex.served() == f"gs://shop/serving/{version}"
    assert len(vertex.requests("UploadModel")) == 2
