"""The Beam runner, with workers in this process, in others, and behind a real job server."""

import subprocess
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import maskline
from maskline.pipeline.beam_options import beam_options
from tests.cloud.platforms import container_environment
from tests.processes import free_port, is_listening, running, wait_until
from tests.samples import QUICK, ROOT, command, command_json, package_files, save, sets, write_learnable

WARNING = "No test image has class_7"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One class is in a single mask, which the check of the data warns of."""
    folder = write_learnable(tmp_path_factory.mktemp("data"))
    mask = np.array(Image.open(folder / "masks/part0.png"))
    mask[0, 0] = 7
    save(folder / "masks/part0.png", mask)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    def run(*more):
        return command_json("run", "--data", data, "--workdir", tmp_path_factory.mktemp("work"), *QUICK, *more)

    return run


@pytest.fixture(scope="module")
def local(run):
    return run()


@pytest.mark.slow
def test_local_and_beam_give_the_same_metrics(run, local):
    beam = run("--runner", "beam")
    assert (beam["status"], beam["metrics"]) == ("pushed", local["metrics"])
    assert beam["seconds"].keys() == local["seconds"].keys()
    assert beam["warnings"] == local["warnings"] and WARNING in Path(beam["report"]).read_text()


@pytest.mark.slow
def test_a_warning_about_the_data_reaches_the_json_the_report_python_and_the_terminal(data, local):
    assert WARNING in local["warnings"][0] and WARNING in Path(local["report"]).read_text()
    again = maskline.run(maskline.load_config(overrides=[{"data.sources": str(data)}, *QUICK[1::2]]), local["workdir"])
    assert (again.status, again.warnings) == ("unchanged", local["warnings"][:1])
    printed = command("run", "--data", data, "--workdir", local["workdir"], *QUICK)
    assert (printed.stdout + printed.stderr).count(WARNING) == 1
    assert all(WARNING in record["warnings"][0] for record in command_json("runs", "--workdir", local["workdir"]))


@pytest.mark.engines
def test_so_do_workers_in_other_processes_behind_a_job_server(run, local, tmp_path):
    jobs, workers = free_port(), free_port()
    servers = {
        jobs: ["apache_beam.runners.portability.local_job_service_main", "--port", jobs, "--staging_dir", tmp_path],
        workers: ["apache_beam.runners.worker.worker_pool_main", "--service_port", workers],
    }
    with ExitStack() as stack:
        for port, arguments in servers.items():
            options = {"cwd": tmp_path, "env": container_environment(tmp_path)}
            stack.enter_context(running([sys.executable, "-m", *arguments], tmp_path / f"{port}.log", **options))
        wait_until(lambda: all(map(is_listening, servers)))
        options = f"--runner=PortableRunner, '--job_endpoint=localhost:{jobs}', --environment_type=EXTERNAL"
        options += f", '--environment_config=localhost:{workers}', --sdk_location=container"
        portable = run("--runner", "beam", *sets(f"runtime.beam_options=[{options}]"))
    assert portable["metrics"] == local["metrics"]
    assert (tmp_path / f"{workers}.log").read_text().count("Starting worker with command") >= 5


def test_remote_workers_get_this_copy_of_the_package_unless_an_image_brings_it(tmp_path):
    assert not [
        option for option in beam_options(["--runner=FlinkRunner", "--sdk_container_image=mine"]) if "extra" in option
    ]
    with tarfile.open(beam_options(["--runner=FlinkRunner"])[-1].removeprefix("--extra_package=")) as archive:
        archive.extractall(tmp_path, filter="data")
    (folder,) = tmp_path.iterdir()
    subprocess.run(
        [sys.executable, "setup.py", "-q", "build", "--build-lib", "../built", "egg_info"], cwd=folder, check=True
    )
    assert package_files(tmp_path / "built") == package_files(ROOT)
    assert "tfx" in (folder / "maskline.egg-info/requires.txt").read_text()
