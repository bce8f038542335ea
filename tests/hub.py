"""A Hugging Face Hub on loopback, which serves random ResNet-18 weights or fails."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import safetensors.numpy

from tests.encoders import timm_weights


@contextmanager
def fake_hub():
    """Set its `status` to 200 to make it work, and `revisions` to those that it has.

    `requests` lists the paths that were asked for, and `agents` who asked.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            server.agents.append(self.headers["User-Agent"])
            is_known = "resnet18" in self.path and any(f"/resolve/{at}" in self.path for at in server.revisions)
            status = server.status if is_known else 404
            self.send_response(status)
            self.send_header("Content-Length", str(len(server.content) * (status == 200)))
            self.send_header("ETag", hashlib.sha256(server.content).hexdigest())
            self.send_header("X-Repo-Commit", next(iter(re.findall("[0-9a-f]{40}", self.path)), "0" * 40))
            self.end_headers()
            return status

        def do_GET(self):
            if self.do_HEAD() == 200:
                self.wfile.write(server.content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.requests, server.address = 403, [], f"http://127.0.0.1:{server.server_port}"
        server.agents, server.revisions, server.content = [], [""], safetensors.numpy.save(timm_weights())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
