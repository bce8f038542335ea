"""The history in a real PostgreSQL server that demands a password."""

import glob
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from tests.processes import free_port
from tests.samples import QUICK, command, command_json, save, sets, write_learnable

pytestmark = pytest.mark.engines
PASSWORD = "hunter2 'p@ss/"


@pytest.fixture(scope="module")
def server():
    initdb = max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=shutil.which("initdb"))
    assert initdb, "install PostgreSQL"
    port, user = free_port(), "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o777)

        def call(program, *arguments):
            done = subprocess.run(
                [Path(initdb).with_name(program), *arguments],
                cwd=home,
                user=user,
                env=os.environ | {"PGPASSWORD": PASSWORD, "LC_ALL": "C"},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        save(Path(home, "password"), PASSWORD)
        call("initdb", "-D", "data", "-U", "keeper", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8")
        call("pg_ctl", "-D", "data", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k {home}", "-w", "start")
        try:
            yield SimpleNamespace(
                address=f"postgresql://keeper:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/history",
                dump=lambda: call("pg_dump", "-h", "127.0.0.1", "-p", str(port), "-U", "keeper", "history"),
            )
        finally:
            call("pg_ctl", "-D", "data", "-m", "immediate", "stop")


def test_a_run_is_recorded_there_and_the_password_nowhere(server, tmp_path):
    write_learnable(tmp_path / "data")
    store = sets(f"runtime.metadata_store={server.address}")
    names = ["background", "\\'); DROP TABLE context; --", 'é "x"']
    done = command("run", "--data", "data", *QUICK, *store, *sets(f"data.classes={json.dumps(names)}"), cwd=tmp_path)
    assert done.returncode == 0 and "Connecting" not in done.stderr, done.stderr
    assert not (tmp_path / "maskline-work/metadata.sqlite").exists()

    # Later commands remember the address, and need only the password.
    environment = os.environ | {"PGPASSWORD": PASSWORD}
    assert [run["status"] for run in command_json("runs", cwd=tmp_path, env=environment)] == ["pushed"]
    found = command_json("lineage", *store, cwd=tmp_path)
    assert (found["version"], found["pairs"], found["config"]["train"]["steps"]) == (1, 40, 80)
    assert list(found["evaluation"]["metrics"]["iou"]) == names
    assert command_json("clean", "--yes", "--keep-runs", 0, *store, cwd=tmp_path)["bytes"]
    wrong = command(
        "runs", *sets(f"runtime.metadata_store={server.address.replace('hunter2', 'hunter2x')}"), cwd=tmp_path
    )
    assert wrong.returncode == 2 and "PGPASSWORD" in wrong.stderr

    dump, listed = server.dump(), command("list", "settings", *store).stdout
    assert "maskline.Trainer" in dump and "keeper" not in listed
    assert "hunter2" not in done.stdout + done.stderr + wrong.stderr + str(found) + dump + listed
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    other = command("run", "--data", "data", "--workdir", "other", *QUICK, *store, cwd=tmp_path)
    assert other.returncode == 2 and "the history of another workdir" in other.stderr
