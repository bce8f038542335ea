"""Runs the server until it is told to stop."""

import ipaddress
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.applications import Starlette

from maskline.modules.errors import InputError
from maskline.modules.server.live_model import LiveModel

_LOOK_SECONDS = 0.5  # between looks at the serving folder
_STOP_SECONDS = 25  # for requests under way; Kubernetes and Vertex AI wait 30


def listen(live: LiveModel, app: Starlette, host: str, port: int, ready: Callable[[str], None]) -> None:
    """`ready` gets the address, once connections are accepted."""
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=_STOP_SECONDS
    )
    stopped = threading.Event()

    def follow() -> None:
        while not stopped.wait(_LOOK_SECONDS):
            with suppress(OSError):  # a network disk may come back
                live.refresh()

    with _socket(host, port) as listener:
        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
            uvicorn.Server(config).run([listener])
        finally:
            stopped.set()
            follower.join(_STOP_SECONDS)  # a bucket may be slow to answer


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a server that listens there."""
    with suppress(OSError, ValueError):  # `listen` says what is wrong with it
        return ipaddress.ip_address(host if ":" in host else socket.gethostbyname(host)).is_loopback
    return False


def _socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise InputError(
            f"The server can't listen on {host}, port {port}: {cause}.\n"
            "Choose another --port or --host, or stop the program that uses it."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply's body waits 40 ms for its head
    return listener
