"""`maskline kubeflow`, with the real clients and each platform's far end on loopback."""

import json
from dataclasses import asdict

import grpc
import pytest
import yaml
from click.testing import CliRunner

from maskline import InputError, load_config
from maskline.modules.errors import RunError
from maskline.pipeline.cli.main import maskline
from maskline.pipeline.cluster.requirements import as_parameters, from_parameters
from maskline.pipeline.cluster.vertex import Vertex
from maskline.pipeline.runs import RunResult
from maskline.pipeline.steps import STEPS
from tests.cloud.kubeflow import serving_kubeflow
from tests.cloud.vertex import serving_vertex
from tests.samples import save, sets

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


def kubeflow(*arguments, **cloud):
    words = ["kubeflow", "--json", "--image", "parts:1", *sets(f"cloud={json.dumps(cloud)}"), *map(str, arguments)]
    done = CliRunner().invoke(maskline, words, standalone_mode=False, catch_exceptions=False)
    return done.return_value, json.loads(done.stdout[done.stdout.index("{") :])


@pytest.fixture
def vertex(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLINE_MOUNTS", str(tmp_path))
    (tmp_path / "gcs/shop/root").mkdir(parents=True)  # so that no real bucket is opened
    with serving_vertex() as fake:
        place = ["--target", "vertex", "--pipeline-root", "gs://shop/root", "--data", "gs://shop/parts"]
        fake.command = lambda *more, **cloud: kubeflow(*place, *more, **fake.settings | cloud)
        yield fake


@pytest.fixture
def kfp(tmp_path):
    with serving_kubeflow() as fake:
        place = ["--target", "kfp", "--pipeline-root", "minio://mlpipeline/v2", "--data", tmp_path / "parts"]
        settings = fake.settings | {"volumes": {"shared": str(tmp_path)}, "workdir": str(tmp_path / "work")}
        fake.command = lambda *more, **cloud: kubeflow(*place, *more, **settings | cloud)
        yield fake


def test_compiling_takes_local_paths_and_needs_no_project(tmp_path):
    resources = {"Trainer": {"cpu": 8, "memory_gb": 32, "accelerator": "NVIDIA_L4"}}
    place = ["--pipeline-root", tmp_path, "--data", "parts", "--time-budget", "1h", "--out", tmp_path / "job.json"]
    assert kubeflow("--target", "vertex", *place, resources=resources)[1]["status"] == "compiled"
    spec = json.loads((tmp_path / "job.json").read_text())["pipelineSpec"]
    defaults = {
        name: parameter["defaultValue"] for name, parameter in spec["root"]["inputDefinitions"]["parameters"].items()
    }
    assert defaults == {"data": "parts", "settings": '{"train": {"time_budget": 3600.0}}'}
    assert (spec["schemaVersion"], sorted(spec["root"]["dag"]["tasks"])) == ("2.1.0", sorted(STEPS))
    sized = {
        name: executor["container"]["resources"]
        for name, executor in spec["deploymentSpec"]["executors"].items()
        if "resources" in executor["container"]
    }
    assert sized == {
        "Trainer_executor": {"cpuLimit": 8, "memoryLimit": 32, "accelerator": {"type": "NVIDIA_L4", "count": "1"}}
    }


def test_the_parameters_give_the_config_back_and_a_new_path_keeps_its_source_settings():
    sources = [{"path": "a", "weight": 2}, {"path": "b", "split": "test"}]
    config = load_config(
        overrides=[{"data.sources": sources, "train.steps": 5}, "data.classes=[no, 010]", "gate.min_miou=0.5"]
    )
    fixed, defaults = as_parameters(config)
    assert from_parameters(fixed, **defaults).model_dump() == config.model_dump()
    later = from_parameters(fixed, "c", "train: {time_budget: 1h}")
    assert [(source.path, source.weight) for source in later.data.sources] == [("c", 2)]
    assert (later.train.steps, later.train.time_budget, later.gate.min_miou) == (None, 3600, 0.5)


@pytest.mark.parametrize(
    ("more", "cloud", "words"),
    [
        (["--data", "parts"], {}, "parts, is a path that Vertex can't reach"),
        (["--pipeline-root", "/tmp/root"], {}, "is a local path"),
        (["--workdir", "work"], {}, "The workdir, work"),
        (sets("train.initial_weights=/models/1"), {}, "train.initial_weights"),
        (["--data", "https://me:pw@files/a.zip"], {}, "never sent"),
        ([], {"project": None, "region": None}, "No project is named.*\n.*No region"),
        ([], {"resources": {"Trainor": {"cpu": 1}}}, "Did you mean Trainer"),
        ([], {"volumes": {"a": "/b"}}, "only for --target kfp"),
        ([], {"training": {"job_spec": {"pools": []}}}, "not a CustomJobSpec"),
        (["--schedule", "weekly"], {}, "five fields"),
    ],
)
def test_what_could_not_run_is_refused_before_anything_is_sent(vertex, more, cloud, words):
    with pytest.raises(InputError, match=words):
        vertex.command("--submit", *more, **cloud)
    assert vertex.calls == []


def test_vertex_gets_one_job_with_its_settings_through_lost_replies(vertex):
    vertex.faults = {"CreatePipelineJob": [UNAVAILABLE, "lost"], "GetPipelineJob": [UNAVAILABLE]}
    vertex.course = [("PENDING", {}), ("RUNNING", {})]
    stated = {
        "service_account": "job@shop.example",
        "network": "projects/1/global/networks/a",
        "labels": {"team": "qa"},
    }
    run_id = vertex.command("--submit", **stated, experiment="parts", continue_on_failure=False)[1]["run_id"]
    (job,) = vertex.all("pipelineJobs")
    assert job.name == f"projects/shop/locations/europe-west4/pipelineJobs/{run_id}"
    assert (job.service_account, job.network, job.labels["team"]) == (
        stated["service_account"],
        stated["network"],
        "qa",
    )
    assert job.runtime_config.failure_policy.name.endswith("FAIL_FAST")
    assert job.runtime_config.parameter_values["data"] == "gs://shop/parts"
    assert vertex.requests("AddContextChildren")[0].context.endswith("/contexts/parts")
    vertex.command("--cancel", run_id)
    assert job.state.name == "PIPELINE_STATE_CANCELLED"


def leave(monkeypatch, tmp_path, files):
    """Has the next run leave these files in its folder."""

    def submit(platform, job, real=Vertex.submit):
        run_id = real(platform, job)
        for name, content in files.items():
            save(tmp_path / f"gcs/shop/root/runs/{run_id}/{name}", json.dumps(content))
        return run_id

    monkeypatch.setattr(Vertex, "submit", submit)


@pytest.mark.parametrize(("status", "exit_status"), [("pushed", 0), ("unchanged", 0), ("rejected", 3)])
def test_waiting_gives_the_messages_the_verdict_and_its_exit_status(
    vertex, tmp_path, monkeypatch, capfd, status, exit_status
):
    messages = {"events": [{"kind": "note", "text": "Two images are alike."}], "progress": None}
    leave(
        monkeypatch,
        tmp_path,
        {"result.json": {"result": asdict(RunResult("", status, ""))}, "messages/Ingest.json": messages},
    )
    vertex.course = [("RUNNING", {"Ingest": "RUNNING"}), ("RUNNING", {"Ingest": "SUCCEEDED"}), ("SUCCEEDED", {})]
    returned, result = vertex.command("--wait")
    assert (returned, result["status"], len(vertex.requests("GetPipelineJob"))) == (exit_status, status, 3)
    assert capfd.readouterr().err.count("Two images are alike.") == 1


def test_a_crash_after_the_push_is_a_warning_and_bad_data_is_bad_input(vertex, tmp_path, monkeypatch):
    failure = {"state": "failed", "error": "a.png has no mask.", "bad_input": True}
    leave(
        monkeypatch,
        tmp_path,
        {"result.json": {"result": asdict(RunResult("", "pushed", ""))}, "steps/Ingest.json": failure},
    )
    vertex.course = [("FAILED", {"Pusher": "SUCCEEDED", "Report": "FAILED"})]
    returned, result = vertex.command("--wait", fail_if_rejected=True)
    assert (returned, result["warnings"]) == (0, ["The verdict stands, but Report failed: out of memory"])
    vertex.course = [("FAILED", {"Ingest": "FAILED"})]
    with pytest.raises(InputError, match="has no mask"):
        vertex.command("--wait")


@pytest.mark.parametrize("platform", ["vertex", "kfp"])
def test_a_failed_run_is_an_error_and_a_rejection_shows_even_where_the_workdir_is_out_of_reach(request, platform):
    fake = request.getfixturevalue(platform)
    fake.course = [("FAILED", {"Ingest": "SUCCEEDED", "Trainer": "FAILED"})]
    with pytest.raises(RunError, match=r"failed in Trainer\. out of memory"):
        fake.command("--wait", fail_if_rejected=True)
    fake.course = [("FAILED", {"Pusher": "SUCCEEDED", "Report": "FAILED"})]
    with pytest.raises(RunError, match=r"(?s)failed in Report.*may be live"):
        fake.command("--wait", fail_if_rejected=True)
    fake.course = [("FAILED", {"Report": "SUCCEEDED", "Verdict": "FAILED"})]
    assert fake.command("--wait", fail_if_rejected=True)[0] == 3
    fake.course = [("SUCCEEDED", {})]
    with pytest.raises(RunError, match="which this machine can't read"):
        fake.command("--wait")


def test_vertex_errors_that_last_are_told_apart(vertex):
    vertex.faults = {"CreatePipelineJob": [grpc.StatusCode.PERMISSION_DENIED, *[UNAVAILABLE] * 999]}
    with pytest.raises(InputError, match="refused the request"):
        vertex.command("--submit")
    with pytest.raises(RunError, match="could not be reached"):
        vertex.command("--submit", poll_interval=0.03)


def test_a_schedule_on_vertex_replaces_its_own_and_no_other(vertex):
    vertex.command("--schedule", "0 1 * * *", name="other")
    vertex.command("--schedule", "0 2 * * *")
    vertex.faults = {"CreateSchedule": ["lost"], "ListSchedules": [UNAVAILABLE]}
    vertex.command("--schedule", "0 3 * * 1")
    assert [(schedule.display_name, schedule.cron) for schedule in vertex.all("schedules")] == [
        ("other", "0 1 * * *"),
        ("maskline", "0 3 * * 1"),
    ]
    assert "Trainer" in vertex.all("schedules")[1].create_pipeline_job_request.pipeline_job.pipeline_spec["components"]


def test_kubeflow_gets_one_run_with_its_volumes_through_lost_replies(kfp, tmp_path):
    kfp.command("--submit", experiment="parts")
    kfp.faults = {"POST runs": [503, 504], "GET runs": [200, 429]}
    run_id = kfp.command("--submit", "--out", tmp_path / "a.yaml", experiment="parts", service_account="runner")[1][
        "run_id"
    ]
    assert list(kfp.things["runs"])[1:] == [run_id] and len(kfp.things["experiments"]) == 1
    run, (_, platforms) = kfp.things["runs"][run_id], yaml.safe_load_all((tmp_path / "a.yaml").read_text())
    assert (run["service_account"], run["runtime_config"]["parameters"]["data"]) == ("runner", str(tmp_path / "parts"))
    assert run["pipeline_spec"]["platform_spec"] == platforms
    pod = platforms["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["Pusher_executor"]
    assert pod == {"pvcMount": [{"constant": "shared", "mountPath": str(tmp_path)}]}
    kfp.command("--cancel", run_id)
    assert run["state"] == "CANCELED"

    kfp.faults = {"POST runs": [403]}
    with pytest.raises(InputError, match="403"):
        kfp.command("--submit", experiment="parts")
    with pytest.raises(InputError, match="on no volume"):
        kfp.command("--submit", workdir=None)


def test_kubeflow_needs_no_pipeline_root(kfp):
    kfp.command("--submit", "--pipeline-root", "")
    (run,) = kfp.things["runs"].values()
    assert "minio" not in json.dumps(run) and not run["runtime_config"].get("pipeline_root")


def test_a_schedule_on_kubeflow_replaces_its_own_and_no_other(kfp):
    for name, cron in (("other", "0 1 * * *"), ("maskline", "0 2 * * *"), ("maskline", "0 3 * * 1")):
        kfp.faults = {"POST recurringruns": [504] * (name == "maskline")}
        kfp.command("--schedule", cron, name=name)
    found = [
        (schedule["display_name"], schedule["trigger"]["cron_schedule"]["cron"])
        for schedule in kfp.things["recurringruns"].values()
    ]
    assert found == [("other", "0 0 1 * * *"), ("maskline", "0 0 3 * * 1")]
