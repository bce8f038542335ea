"""The history in real MariaDB and MySQL 8 servers that demand a password."""

import getpass
import os
import subprocess
import tempfile
from pathlib import Path

import ml_metadata as mlmd
import pytest
from ml_metadata.proto import metadata_store_pb2 as schema

from maskline.pipeline.steps import STEPS
from tests.modules.data.test_real_tools import TOOLS
from tests.processes import free_port, is_listening, running, wait_until
from tests.samples import QUICK, command, command_json, save, sets, write_learnable

pytestmark = pytest.mark.engines
PASSWORD = "hunter2-p@ss"
MYSQL = TOOLS / "mysql/bin/mysqld"
SERVERS = {  # the command that makes the files, the server, and its accounts
    "mariadb": (
        ["mariadb-install-db", "--no-defaults"],
        ["mariadbd", "--no-defaults"],
        f"""DELETE FROM mysql.global_priv WHERE User = '';
        FLUSH PRIVILEGES;
        CREATE USER keeper@'%' IDENTIFIED BY '{PASSWORD}';
        GRANT ALL ON history.* TO keeper@'%';""",
    ),
    "mysql": (
        [MYSQL, "--no-defaults", "--initialize-insecure"],
        [MYSQL, "--no-defaults", "--mysqlx=OFF"],
        f"""CREATE USER keeper@'%' IDENTIFIED WITH mysql_native_password BY '{PASSWORD}';
        CREATE USER usual@'%' IDENTIFIED BY '{PASSWORD}';
        GRANT ALL ON history.* TO keeper@'%', usual@'%';""",
    ),
}


@pytest.fixture(params=SERVERS)
def port(request):
    install, server, accounts = SERVERS[request.param]
    port, environment = free_port(), os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    with tempfile.TemporaryDirectory() as home:
        options = [f"--datadir={home}/data", f"--user={getpass.getuser()}"]
        subprocess.run([*install, *options], env=environment, check=True, capture_output=True)
        options += [f"--port={port}", "--bind-address=127.0.0.1", f"--socket={home}/socket"]
        options += [f"--init-file={save(Path(home, 'account.sql'), accounts)}", "--character-set-server=utf8mb4"]
        with running([*server, *options], Path(home, "log"), env=environment):
            wait_until(lambda: is_listening(port), 60)
            yield port


def test_a_run_is_recorded_there_and_a_plain_client_reads_its_lineage(port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_learnable(tmp_path / "data")
    store = sets(f"runtime.metadata_store=mysql://keeper:{PASSWORD.replace('@', '%40')}@localhost:{port}/history")
    names = sets(r"""data.classes=[background, '\''); DROP TABLE Context; --', 'é "x" 🔧']""")
    result = command_json("run", "--data", "data", *QUICK, *store, *names)
    assert result["status"] == "pushed" and not Path("maskline-work/metadata.sqlite").exists()

    # Later commands remember the address, and need only the password.
    assert "MYSQL_PWD" in command("runs").stderr
    lineage = command_json("lineage", env=os.environ | {"MYSQL_PWD": PASSWORD})
    assert list(lineage["evaluation"]["metrics"]["iou"]) == list(result["metrics"]["iou"])
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    account = {"host": "127.0.0.1", "port": port, "database": "history", "user": "keeper", "password": PASSWORD}
    client = mlmd.MetadataStore(schema.ConnectionConfig(mysql=account))
    run = client.get_context_by_type_and_name("pipeline_run", result["run_id"])
    states = [execution.last_known_state for execution in client.get_executions_by_context(run.id)]
    assert states == [schema.Execution.COMPLETE] * len(STEPS)
    (served,) = client.get_artifacts_by_type("maskline.ServedModel")
    (release,) = client.get_events_by_artifact_ids([served.id])
    events = client.get_events_by_execution_ids([release.execution_id])
    (model,) = client.get_artifacts_by_id([event.artifact_id for event in events if event.type == event.INPUT])
    assert served.uri == result["model"] and Path(model.uri, "Format-Serving/saved_model.pb").exists()


@pytest.mark.parametrize("port", ["mysql"], indirect=True)
def test_a_user_of_the_default_kind_is_told_the_way_out(port, tmp_path):
    store = sets(f"runtime.metadata_store=mysql://usual@127.0.0.1:{port}/history")
    words = ["run", "--data", write_learnable(tmp_path / "data"), *QUICK, *store]
    done = command(*words, cwd=tmp_path, env=os.environ | {"MYSQL_PWD": PASSWORD})
    assert done.returncode == 2 and "IDENTIFIED WITH mysql_native_password" in done.stderr, done.stderr
