"""Real worker processes, on this machine."""

import getpass
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf

from maskline import InputError, load_model
from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.errors import RunError
from maskline.modules.events import ignore
from maskline.modules.training.distribution.cluster import Membership, detect_membership
from maskline.modules.training.distribution.launcher import WorkerProcess, launch
from maskline.modules.training.distribution.roster import Roster
from maskline.pipeline.local.runner import leading
from maskline.pipeline.workdir import Workdir
from tests.jobs import final_weights, job_in, largest_difference, log_of, train_here
from tests.processes import free_port, wait_until, wait_until_gone, workers_below
from tests.samples import photo, save

pytestmark = pytest.mark.integration

SGD = ["train.optimiser=sgd", "train.learning_rate=0.05", "train.clip_norm=1", "runtime.log_every=1", "model.depth=2"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Ten steps of SGD with batch normalisation, cross-entropy and Dice, on one device."""
    job = job_in(tmp_path_factory.mktemp("alone"), *SGD)
    start = job_in(tmp_path_factory.mktemp("start"), *SGD, "train.learning_rate=0")
    train_here(job), train_here(start)
    kernels = [{k: v for k, v in final_weights(trained).items() if k.endswith("kernel")} for trained in (job, start)]
    assert largest_difference(*kernels) > 1e-2
    return job


def assert_exported(job, strategy, replicas):
    assert [(entry["strategy"], entry["replicas"]) for entry in log_of(job.folder, "start")][-1] == (strategy, replicas)
    assert load_model(job.export_folder, "tensorflow")(photo(0)).mask.shape == (32, 40)
    assert not workers_below(os.getpid())


def assert_same_training(job, alone):
    assert largest_difference(final_weights(job), final_weights(alone)) < 1e-4
    for kind, name in (("train", "loss"), ("validation", "loss"), ("validation", "miou")):
        ours, theirs = (log_of(trained.folder, kind)[-1][name] for trained in (job, alone))
        assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "strategy", "replicas"),
    [
        (["runtime.cpu_devices=3", "runtime.steps_per_loop=4"], "mirrored", 3),
        (["runtime.workers=2", "runtime.collective=ring", "runtime.pack_bytes=1000"], "multi_worker", 2),
        (["runtime.eager=true", "runtime.threads=1", "runtime.gpus=0"], "one_device", 1),
    ],
)
def test_any_strategy_trains_the_same_model(alone, tmp_path, settings, strategy, replicas):
    job = job_in(tmp_path, *SGD, *settings)
    launch(job, ignore)
    assert_exported(job, strategy, replicas)
    assert_same_training(job, alone)


def test_every_other_option_works_on_several_devices(tmp_path):
    settings = ["runtime.cpu_devices=2", "model.dropout=0.1", "train.average_decay=0.9", "runtime.precision=float16"]
    job = job_in(tmp_path, *settings, "runtime.xla=true", "train.steps=40", "runtime.profile_steps=3,4")
    launch(job, ignore)
    assert log_of(job.folder, "validation")[-1]["miou"] > 0.8
    assert list(Path(job.path("tensorboard")).rglob("*.xplane.pb"))


@pytest.mark.slow
def test_parameter_servers(tmp_path):
    job = job_in(tmp_path, "runtime.workers=2", "runtime.parameter_servers=1", "train.steps=30")
    launch(job, ignore)
    assert_exported(job, "parameter_server", 2)
    assert log_of(job.folder, "validation")[-1]["miou"] > 0.8


@pytest.mark.parametrize(
    "settings",
    [["runtime.workers=2"], ["train.input.service_before_batching=true"], ["train.input.service_shared=true"]],
)
def test_a_data_service(tmp_path, settings):
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    job = job_in(tmp_path, f"train.input.service={dispatcher.target}", "train.steps=30", *settings)
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.removeprefix("grpc://")))
    tasks = []
    if "runtime.workers=2" in settings:
        launch(job, lambda event: tasks.append(worker._num_tasks()))
        assert_exported(job, "multi_worker", 2)
    else:
        train_here(job, lambda event: tasks.append(worker._num_tasks()))
    assert max(tasks) == 1
    assert log_of(job.folder, "validation")[-1]["miou"] > 0.8


@pytest.mark.slow
def test_a_killed_worker_ends_the_run_and_a_new_start_resumes(tmp_path):
    settings = [*SGD, "train.steps=40", "runtime.checkpoint_interval=0.01"]
    job, unbroken = job_in(tmp_path, *settings, "runtime.workers=2"), job_in(tmp_path / "unbroken", *settings)

    def kill_worker_1(event):
        if event["kind"] == "training" and event["done"] == 0.25:
            workers_below(os.getpid())[1].kill()

    with pytest.raises(RunError, match=r"Worker 1 was killed.* The end of .*worker-1\.log"):
        launch(job, kill_worker_1)
    assert not workers_below(os.getpid())
    launch(job, ignore)
    assert 9 <= log_of(job.folder, "resume")[0]["step"] < 40
    assert_exported(job, "multi_worker", 2)
    train_here(unbroken)
    assert largest_difference(final_weights(job), final_weights(unbroken)) < 1e-2


def test_a_frozen_worker_ends_the_run(tmp_path):
    def freeze(event):
        workers_below(os.getpid())[0].suspend()

    with pytest.raises(RunError, match="Worker 0 did not start within 1 s"):
        launch(job_in(tmp_path, "runtime.start_timeout=1"), freeze)
    assert not workers_below(os.getpid())


def assert_reserved(port):
    with socket.socket() as rival, pytest.raises(OSError, match="Address already in use"):
        rival.bind(("127.0.0.1", port))


def test_a_worker_that_waits_for_its_job_holds_its_port(tmp_path):
    worker = WorkerProcess(0, None, RuntimeConfig(), tmp_path / "log")
    try:
        assert_reserved(wait_until(lambda: worker.relay(ignore) or worker.hello)["port"])
    finally:
        worker.end()


def test_a_launchers_rank_holds_the_port_that_it_announces(tmp_path):
    with Roster(tmp_path, Membership("mpirun", 1, 2), RuntimeConfig()).attending():
        assert_reserved(json.loads((tmp_path / "1.json").read_text())["port"])


@pytest.mark.parametrize(("cores", "sharers"), [([[0], [1]], (1, 1)), ([[0], [0]], (2, 2))])
def test_the_chief_learns_who_shares_cores_and_warns_of_idle_ones(tmp_path, monkeypatch, cores, sharers):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    workdir, told = Workdir(tmp_path), []
    monkeypatch.setattr("os.sched_getaffinity", lambda _: cores[1])
    with Roster(tmp_path / "ranks/job", Membership("srun", 1, 2), RuntimeConfig()).attending():
        monkeypatch.setattr("os.sched_getaffinity", lambda _: cores[0])
        with leading(Membership("srun", 0, 2, launch="job"), RuntimeConfig(), workdir, told.append) as (_, tf_config):
            assert detect_membership({"TF_CONFIG": tf_config}).cluster.sharers == sharers
    assert "1 of the machine's 64 cores" in told[0]["text"] and "--cpus-per-task" in told[0]["text"]


def test_a_setting_that_the_machine_cannot_meet_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"runtime\.gpus is 64"):
        launch(job_in(tmp_path, "runtime.gpus=64"), ignore)


@pytest.fixture
def ssh(tmp_path):
    """The ssh command that reaches an sshd of this test's own, on loopback."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    port = free_port()
    options = [
        f"Port={port}",
        "ListenAddress=127.0.0.1",
        f"AuthorizedKeysFile={tmp_path}/user.pub",
        "StrictModes=no",
        "PidFile=none",
    ]
    command = [shutil.which("sshd", path="/usr/sbin:/usr/local/sbin"), "-D", "-f", "/dev/null", "-h", tmp_path / "host"]
    with subprocess.Popen([*command, *(f"-o{option}" for option in options)]) as server:

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(listening)
            known = save(tmp_path / "known", f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
            yield f"ssh -F /dev/null -p {port} -i {tmp_path}/user -o BatchMode=yes -o UserKnownHostsFile={known}"
        finally:
            server.terminate()


@pytest.mark.engines
def test_workers_over_ssh(alone, tmp_path, ssh):
    hosts = save(tmp_path / "hosts", f"{getpass.getuser()}@127.0.0.1 slots=2")
    job, seen = job_in(tmp_path, *SGD, f"runtime.hostfile={hosts}", f"runtime.ssh_command={ssh}"), set()
    launch(job, lambda event: seen.update(workers_below(os.getpid())))
    assert len(seen) == 2
    wait_until_gone(seen)
    assert_exported(job, "multi_worker", 2)
    assert_same_training(job, alone)

    (tmp_path / "user.pub").write_text("")
    with pytest.raises(RunError, match=r"(?s)Worker \d on .*127.0.0.1 did not start.*Permission denied"):
        launch(job, ignore)
