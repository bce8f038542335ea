"""Two machines, as far as one can be two: each has its own network, name and cache, and they share only the workdir."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.cloud.platforms import container_environment
from tests.jobs import log_of
from tests.processes import running, wait_until
from tests.samples import MASKLINE, QUICK, save, sets, write_learnable

pytestmark = pytest.mark.engines
HOSTS = {"node-a": "192.0.2.1", "node-b": "192.0.2.2"}  # only their own cable leads there
JOBS, WORKERS = 8099, 50000


@pytest.fixture
def nodes(tmp_path):
    """For each host, the words that run a command on it."""
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no network namespaces")
    lines = [f"{address} {name}\n" for name, address in {**HOSTS, "localhost": "127.0.0.1"}.items()]
    hosts, cache = save(tmp_path / "hosts", "".join(lines)), tmp_path / "cache"
    cache.mkdir()
    with ExitStack() as stack:
        holders = {}
        for name in HOSTS:
            script = f"hostname {name}; mount --bind {hosts} /etc/hosts; mount -t tmpfs none {cache}; exec sleep 3600"
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", script]
            holders[name] = stack.enter_context(running(command, tmp_path / "nodes.log"))
        wait_until(lambda: all(holder.name() == "sleep" for holder in holders.values()), 30)
        enter = {
            name: ["nsenter", f"-t{holder.pid}", "-n", "-u", "-m", f"--wd={tmp_path}"]
            for name, holder in holders.items()
        }
        ends = [["cable", "netns", str(holder.pid)] for holder in holders.values()]
        if subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1]]).returncode:
            pytest.skip("this machine can't join two network namespaces")
        for name, address in HOSTS.items():
            script = f"ip address add {address}/24 dev cable; ip link set cable up; ip link set lo up"
            subprocess.run([*enter[name], "sh", "-ec", script], check=True)
        yield enter


def test_workers_with_networks_and_caches_of_their_own_train_from_an_archive(nodes, tmp_path):
    shutil.make_archive(tmp_path / "parts", "zip", write_learnable(tmp_path / "unpacked"))
    shutil.rmtree(tmp_path / "unpacked")
    cache = tmp_path / "cache"
    environment = container_environment(tmp_path) | {"MASKLINE_CACHE": str(cache), "PMI_SIZE": "2"}
    environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
    beam = {
        "jobs": ["apache_beam.runners.portability.local_job_service_main", "--port", JOBS, "--staging_dir", tmp_path],
        "workers": ["apache_beam.runners.worker.worker_pool_main", "--service_port", WORKERS],
    }
    options = f"--runner=PortableRunner, '--job_endpoint=localhost:{JOBS}', --environment_type=EXTERNAL"
    options += f", '--environment_config=localhost:{WORKERS}', --sdk_location=container"
    arguments = ["run", "--data", "parts.zip", *QUICK, *sets(f"runtime.beam_options=[{options}]"), "--json"]

    with ExitStack() as stack:
        for name, server in beam.items():  # they talk only on loopback, so they get just a third cache
            own_cache = ["unshare", "--mount", "sh", "-ec", f'mount -t tmpfs none {cache}; exec "$@"', "sh"]
            command = [*nodes["node-a"], *own_cache, sys.executable, "-m", *server]
            stack.enter_context(running(command, tmp_path / f"{name}.log", env=environment))
        wait_until(lambda: subprocess.check_output([*nodes["node-a"], "ss", "-Hlt"]).count(b"\n") >= 2, 60)
        second = [*nodes["node-b"], MASKLINE, *arguments]
        worker = stack.enter_context(running(second, tmp_path / "second.log", env=environment | {"PMI_RANK": "1"}))
        chief = subprocess.run(
            [*nodes["node-a"], MASKLINE, *arguments],
            env=environment | {"PMI_RANK": "0"},
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert (chief.returncode, worker.wait(60)) == (0, 0), chief.stderr

    assert json.loads(chief.stdout)["status"] == "pushed"
    (trained,) = tmp_path.glob("maskline-work/training/*/log.jsonl")
    assert [(entry["strategy"], entry["replicas"]) for entry in log_of(trained.parent, "start")] == [
        ("multi_worker", 2)
    ]
    assert "Starting worker with command" in (tmp_path / "workers.log").read_text()
    cached = [subprocess.check_output([*enter, "ls", cache], text=True) for enter in nodes.values()]
    assert ["archives" in path for path in cached] == [True, False] and not os.listdir(cache)
    assert not os.listdir(tmp_path / "maskline-work/sources")
