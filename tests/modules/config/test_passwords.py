import base64
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskline import InputError, load_config
from maskline.modules.config.passwords import conceal, redacted, reveal
from maskline.modules.data.sources.downloads import download
from maskline.modules.events import ignore
from maskline.pipeline.beam_options import beam_options, revealed_options
from maskline.pipeline.cluster.requirements import as_parameters, from_parameters, withheld
from tests.samples import command, sets


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@given(st.text("az09@:/?#&%$ {}=", max_size=12))
def test_any_password_leaves_the_config_and_comes_back_whole(password):
    address = f"postgresql://me:x{password}Z@db.example:5432/runs"
    config = load_config(overrides={"runtime.metadata_store": address})
    assert "Z@" not in config.model_dump_json() + repr(config)
    assert reveal(config.runtime.metadata_store) == address


@pytest.mark.parametrize(
    "plain",
    [
        "https://host:8080/a@b.zip",
        "https://cdn.example/repo@v1/a.zip",
        "sqlite:///a:b@c.db",
        "a:b@c",
        "gs://parts/a@b/c",
        "s3://parts/root?region=eu-west-1",
        "https://me:${PASSWORD}@files/r@v1/a.zip?sig=${SIG}",
    ],
)
def test_what_holds_no_secret_stays(plain):
    assert conceal(plain) == plain


def test_two_sources_keep_their_own_tokens_and_a_saved_config_asks_for_them():
    addresses = ["https://host/a.zip?v=2&X-Amz-Signature=first", "https://host/b.zip?v=2&X-Amz-Signature=second"]
    paths = [source.path for source in load_config(overrides={"data.sources": addresses}).data.sources]
    assert list(map(reveal, paths)) == addresses and conceal(paths) == paths
    os.environ.clear()
    with pytest.raises(InputError, match=r"Set MASKLINE_SECRET_\w+, or give the setting again"):
        reveal(paths[0])


@pytest.mark.parametrize(
    "arguments",
    [
        sets("runtime.metadata_store=oracle://me:hunter2@db/runs"),
        sets("runtime.store=mysql://me:hunter2@db/runs"),
        sets("mysql://me:hunter2@db/runs"),
        sets("data.sources=[https://me:hunter2@host/a.zip"),
        ["mysql://me:hunter2@db/runs"],
    ],
)
def test_a_mistake_does_not_show_the_password(arguments):
    done = command("runs", "--json", *arguments)
    assert done.returncode == 2 and "hunter2" not in done.stdout + done.stderr


def test_a_download_sends_the_password_and_the_token():
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, base64.b64decode(self.headers["Authorization"].split()[1])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"content")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        address = conceal(f"http://me:p%40ss@127.0.0.1:{server.server_port}/a.zip?token=t0")
        assert download(address, None, ignore).read_bytes() == b"content"
    assert requests == [("/a.zip?token=t0", b"me:p@ss")]


@pytest.mark.parametrize(
    "address",
    [
        "http://hunter2@host/a.zip",
        "https://hunter2:x-oauth-basic@files.example/a.zip",
        "https://me:hunter2/hunter2@files.example/a.zip",
        "https://me:123/hunter2@files.example/a.zip",
        "https://hunter2/hunter2@files.example:8080/a.zip",
        "https://me:p@ss/hunter2?hunter2#hunter2@host/a.zip?v=hunter2",
        "https://${USER}:hunter2@host/a.zip",
        "https://files.example/a.zip?auth=hunter2&code=hunter2",
        "https://files.example/a.zip?hunter2",
        "https://files/a.zip?mail=a@b&code=hunter2",
        "https://files.example/a.zip?next=https://hunter2.example/",
    ],
)
def test_all_user_info_and_query_values_are_hidden(address):
    os.environ["USER"] = "me"
    config = load_config(overrides={"data.sources": [address], "runtime.mlflow": address, "cloud.host": address})
    assert "hunter2" not in config.model_dump_json()
    assert reveal(config.data.sources[0].path) == reveal(address)
    assert load_config(overrides=config.model_dump(mode="json", exclude_defaults=True)) == config
    assert "hunter2" not in redacted(f"Not http://other.example/a but {address} failed.")


def test_variables_and_beam_options_are_hidden_unless_known_to_be_harmless():
    variables = {"AUTHORIZATION": "Bearer hunter2", "NCCL_AUTH": "hunter2", "NCCL_DEBUG": "INFO", "MY_SWITCH": "1"}
    variables |= {"NCCL_BUFFSIZE": "4194304", "HEADER": "Bearer ${MINE}", "SITE": "plant-7"}
    options = ["--s3_secret_access_key=hunter2", "--direct_num_workers=12", "--job_endpoint=http://hunter2@jobs"]
    stated = {"environment": variables, "beam_options": options, "not_secret": "SITE"}
    config = load_config(overrides={"runtime": stated})
    assert "hunter2" not in json.dumps(as_parameters(config))
    hidden = [name for name, value in config.runtime.environment.items() if value != variables[name]]
    assert hidden == ["AUTHORIZATION", "NCCL_AUTH"] and config.runtime.beam_options[1] == options[1]
    assert [fault.split()[0] for fault in withheld(config)] == ["runtime.environment", "runtime.beam_options"]
    assert reveal(config.runtime.environment["AUTHORIZATION"]) == "Bearer hunter2"
    assert redacted("It said 'Bearer hunter2'.") == "It said '***'."

    for_tfx = beam_options(config.runtime.beam_options)
    assert not any("hunter2" in str(option if isinstance(option, str) else option.encode()) for option in for_tfx)
    assert set(options) <= set(revealed_options(for_tfx, config.runtime.beam_options))


@pytest.mark.parametrize(
    "setting",
    [
        "runtime.environment=AUTH=hunter2",
        "runtime.environment={AUTH: hunter2",
        "runtime.enviroment={AUTH: hunter2}",
        "runtime.beam_options=[--s3_secret_access_key, hunter2]",
        "runtime.beam_options=--runner=direct --key=hunter2",
    ],
)
def test_a_faulty_setting_that_may_hold_a_secret_is_not_quoted(setting):
    with pytest.raises(InputError, match=r"runtime\.") as raised:
        load_config(overrides=setting)
    assert "hunter2" not in str(raised.value)


def test_what_a_compiled_spec_holds_in_the_open_stays_so_for_other_machines():
    runtime = {"environment": {"SITE": "plant-7"}, "beam_options": ["--own=abc"], "mlflow": "https://me@track?team=ab"}
    config = from_parameters(json.dumps({"runtime": runtime}), "https://files/a.zip?token=hunter2", "{}")
    assert config.runtime.model_dump(mode="json", exclude_defaults=True) == runtime
    assert "hunter2" not in config.model_dump_json()


def test_addresses_that_differ_only_in_hidden_values_stay_apart():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        addresses = [f"http://127.0.0.1:{server.server_port}/get?id={number}" for number in (5, 6)]
        try:
            for address in addresses:  # as two commands, which give the value the same variable
                with mock.patch.dict(os.environ):
                    assert address.endswith(download(conceal(address), None, ignore).read_text())
        finally:
            server.shutdown()
    assert list(map(reveal, conceal(addresses))) == addresses
