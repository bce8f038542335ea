"""A Hugging Face Hub on loopback, which serves random ResNet-18 weights or fails."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import safetensors.numpy

from tests.encoders import timm_weights


@contextmanager
def fake_hub():
    """Set its `status` to 200 to make it work. `requests` lists the paths that were asked for."""
    content = safetensors.numpy.save(timm_weights())

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            status = server.status if "resnet18" in self.path else 404
            self.send_response(status)
            self.send_header("Content-Length", str(len(content) * (status == 200)))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            return status

        def do_GET(self):
            if self.do_HEAD() == 200:
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.requests, server.address = 403, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
