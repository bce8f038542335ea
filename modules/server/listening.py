"""Takes connections until the server is told to stop, and drops those whose clients have stalled."""

import asyncio
import ipaddress
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

from maskline.modules.errors import InputError
from maskline.modules.server.admission import STALL_SECONDS, TRANSFER_SECONDS, Admission
from maskline.modules.server.live_model import LiveModel

_LOOK_SECONDS = 0.5  # between looks at the serving folder
_STOP_SECONDS = 25  # for requests under way; Kubernetes and Vertex AI wait 30
_MOST_CONNECTIONS = 400  # with a form's temporary file for each, that is within the usual limit of 1,024 open files


class _Connection(H11Protocol):
    """Uvicorn itself waits for ever, both for the rest of a header and for a client to read its reply."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._is_open, self._began, self._moved = True, self.loop.time(), self.loop.time()
        if len(self.connections) > _MOST_CONNECTIONS:
            others = (other for other in self.connections if isinstance(other, _Connection) and other._is_open)
            min(others, key=_Connection._claim)._drop()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._is_open = False

    def resume_writing(self) -> None:
        super().resume_writing()
        self._moved = self.loop.time()

    def on_response_complete(self) -> None:
        self._began = self._moved = self.loop.time()
        super().on_response_complete()

    def _is_with_app(self) -> bool:
        return bool(self.cycle) and not (self.cycle.response_started or self.flow.write_paused)

    def _claim(self) -> tuple[bool, float]:
        """Is least for the client that has kept the server waiting for longest."""
        return self._is_with_app() and not self.cycle.more_body, self._began

    def _watch(self) -> None:
        now = self.loop.time()
        if not (self._is_with_app() or (now - self._moved < STALL_SECONDS and now - self._began < TRANSFER_SECONDS)):
            self._drop()
        elif self._is_with_app() and not self.cycle.more_body:
            self._began = self._moved = now
        elif self._is_with_app():  # which has its own limits on an upload
            self._moved = now
        if self._is_open:
            self.loop.call_later(1, self._watch)

    def _drop(self) -> None:
        self._is_open = False
        self.transport.abort()


class _Server(uvicorn.Server):
    def __init__(self, app: Starlette, admission: Admission) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=_Connection,
                ws="none",
                lifespan="off",
                log_level="warning",
                timeout_graceful_shutdown=_STOP_SECONDS + 2,
            )
        )
        self._admission = admission

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._admission.stop)
        await super().shutdown(sockets)


def listen(
    live: LiveModel, app: Starlette, admission: Admission, host: str, port: int, ready: Callable[[str], None]
) -> None:
    """Serves until it is stopped. `ready` gets the address, once connections are accepted."""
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
            _Server(app, admission).run([listener])
        finally:
            stopped.set()
            follower.join(1)  # a bucket may be slow to answer


def is_loopback(host: str) -> bool:
    """Says whether only this machine can reach a server that listens there."""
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
