"""A training process. It talks to whoever started it in JSON lines, so ssh carries it as a pipe does.

It reserves and reports a port, and then sends a heartbeat and events. It is sent its orders, and later perhaps `stop`.
When its standard input closes, it ends at once: nothing outlives its launcher.
"""

import gc
import json
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Listener

MARK = "maskline-worker "  # a login shell may print lines of its own


def main() -> None:
    gc.set_threshold(200_000, 50, 100)
    channel, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)  # what libraries print goes to the log
    stop, orders = threading.Event(), queue.Queue[dict[str, Any]]()

    def report(event: Mapping[str, Any]) -> None:
        with lock:
            channel.write(f"{MARK}{json.dumps(event)}\n")
            channel.flush()

    def listen() -> None:
        for line in sys.stdin:
            stop.set() if line.strip() == "stop" else orders.put(json.loads(line))
        os._exit(1)

    def beat() -> None:
        while True:
            report({"kind": "heartbeat"})
            time.sleep(1)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    for target in (listen, beat):
        threading.Thread(target=target, daemon=True).start()
    held = ExitStack()  # for as long as the process lives
    try:
        from maskline.modules.training.distribution.cluster import reserved_port

        report({"kind": "hello", "port": held.enter_context(reserved_port()), "machine": socket.gethostname()})
        _carry_out(orders.get(), report, stop.is_set)
        report({"kind": "finished"})
    except KeyboardInterrupt:
        report({"kind": "stopped"})
    except Exception as error:
        logging.exception("The worker failed.")
        explained = isinstance(error, InputError | RunError)
        report(
            {"kind": "failed", "bad_input": isinstance(error, InputError), "message": str(error) if explained else ""}
        )
    # Leaving would look like a crash to TensorFlow in the other workers, so the launcher ends them all together.
    while True:
        time.sleep(60)


def _carry_out(orders: dict[str, Any], report: Listener, asked_to_stop: Callable[[], bool]) -> None:
    from maskline.modules.training.distribution.cluster import Cluster
    from maskline.modules.training.job import Job

    job, cluster, rank = Job.model_validate(orders["job"]), Cluster.model_validate(orders["cluster"]), orders["rank"]
    os.environ.pop("TF_CONFIG", None)
    if len(cluster.addresses) > 1:
        os.environ["TF_CONFIG"] = cluster.tf_config(rank)
    os.environ.update(orders["variables"])

    from maskline.modules.training.loop import train_and_export  # only now: TensorFlow reads the variables as it loads

    train_and_export(job, cluster, rank, report, asked_to_stop)


if __name__ == "__main__":
    main()
