"""The far end of the Kubeflow Pipelines API, on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

_KEYS = {"experiments": ("experiments", "experiment_id"), "runs": ("runs", "run_id")}
_KEYS["recurringruns"] = ("recurringRuns", "recurring_run_id")


def _answer(fake, verb, path, query, body):
    kind, _, name = path.removeprefix("/apis/v2beta1/").partition("/")
    if kind == "healthz":
        return {"multi_user": False}
    (listed, id_key), things = _KEYS[kind], fake.things[kind]
    if verb == "POST" and not name:
        fake.made += 1
        things[f"id-{fake.made}"] = body | {id_key: f"id-{fake.made}"}
        return things[f"id-{fake.made}"]
    if not name:  # one to a page
        at, every = int(query.get("page_token", ["0"])[0]), list(things.values())
        return {listed: every[at : at + 1], "next_page_token": str(at + 1) if every[at + 1 :] else ""}
    if verb == "DELETE":
        del things[name]
    elif verb == "POST":
        things[name.removesuffix(":terminate")]["state"] = "CANCELED"
    else:
        state, steps = fake.course.pop(0) if fake.course[1:] else fake.course[0]
        details = {"task_details": [{"display_name": step, "state": step_state} for step, step_state in steps.items()]}
        error = {"message": "out of memory" * (state == "FAILED")}
        return {"run_id": things[name]["run_id"], "state": state, "run_details": details, "error": error}
    return {}


@contextmanager
def serving_kubeflow():
    # `faults` is by verb and kind: statuses, each used once. With 504 the work is done all the same.
    fake = SimpleNamespace(things={kind: {} for kind in _KEYS}, made=0, faults={}, course=[("SUCCEEDED", {})])

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            address, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length") or 0))
            status = (fake.faults.get(f"{self.command} {address.path.split('/')[3]}") or [200]).pop(0)
            request = self.command, address.path, parse_qs(address.query), json.loads(body or "{}")
            reply = json.dumps(_answer(fake, *request) if status in (200, 504) else {"error": "no"}).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = do_DELETE = respond

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        fake.settings = {"host": f"http://127.0.0.1:{server.server_port}", "poll_interval": 0.3}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield fake
        finally:
            server.shutdown()
