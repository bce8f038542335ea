"""Looking at the processes that a test has started."""

import socket
import time
from contextlib import contextmanager, suppress

import psutil

from maskline.modules.training.distribution.cluster import reserved_port

WORKER = ["-m", "maskline.modules.training.distribution.worker"]


def free_port():
    """For a server that starts at once."""
    with reserved_port() as port:
        return port


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextmanager
def running(command, log, **options):
    """A server, which ends with all its children when the block does."""
    with open(log, "ab") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            family = [*process.children(recursive=True), process]
            for member in family:
                with suppress(psutil.Error):
                    member.kill()
            process.wait()


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def workers_below(pid):
    """In the order in which they started."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            # A worker's own child looks like it until it has started its program.
            if process.cmdline()[1:] == WORKER != process.parent().cmdline()[1:]:
                found.append(process)
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def wait_until_gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(alive, processes)), 30)
