import base64
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskline import InputError, load_config
from maskline.modules.config.passwords import conceal, reveal
from maskline.modules.data.sources.downloads import download
from maskline.modules.events import ignore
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


@pytest.mark.parametrize("plain", ["https://host:8080/a@b.zip", "https://host/get?id=5", "sqlite:///a:b@c.db", "a:b@c"])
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
