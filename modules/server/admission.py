"""Which requests are let in, and how many are worked on at once."""

import asyncio
import base64
import hmac
import ipaddress
import re
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 64 * 2**20
MAX_REQUESTS = 32  # being received, waiting or worked on
_UPLOAD_SECONDS = 60  # or stalled clients would keep every place
# No web site can have these names. By the last two, a container calls the machine that it runs on.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class SameOriginOnly:
    """Keeps other sites' pages out of a server that has no token. They could use it through their visitor's browser."""

    def __init__(self, app: ASGIApp, loopback_host: str | None) -> None:
        """`loopback_host` is None if other machines may connect, which know the server by names that it can't guess."""
        self._app = app
        self._names = {*_LOCAL_NAMES, loopback_host.lower(), socket.gethostname().lower()} if loopback_host else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._why_refused(Request(scope))
        await (JSONResponse({"error": reason}, 403) if reason else self._app)(scope, receive, send)

    def _why_refused(self, request: Request) -> str | None:
        host, origin, site = (request.headers.get(name, "").lower() for name in ("host", "origin", "sec-fetch-site"))
        if host and not self._is_known(re.sub(r":\d*$", "", host).removesuffix(".")):
            return (
                "The request's Host header names another site, and this server has no token. "
                "Call it as localhost. To use another name, such as behind a proxy, start it with MASKLINE_TOKEN set."
            )
        # Older browsers send only Origin, and other programs send neither.
        is_foreign = site not in ("same-origin", "none") if site else origin and origin.partition("://")[2] != host
        follows_link = request.method == "GET" and request.headers.get("sec-fetch-mode") == "navigate"
        if is_foreign and not follows_link:
            return (
                "The request comes from another site's page, and this server has no token. "
                "Use the server's own page, or start it with MASKLINE_TOKEN set and send that token."
            )
        return None

    def _is_known(self, name: str) -> bool:
        """Says whether a request names this server. Any site can point its own name at 127.0.0.1, to fool a browser."""
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name.strip("[]")))
        return self._names is None or name in self._names or name.endswith(".localhost")


class Admission:
    def __init__(self, workers: int, token: str | None) -> None:
        self._pool, self._turns, self._token = ThreadPoolExecutor(workers), asyncio.Semaphore(workers), token
        self.admitted = 0

    def require_token(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":  # all that Label Studio can send; the token is the password
            with suppress(ValueError):
                scheme, given = "bearer", base64.b64decode(given).decode("latin-1").partition(":")[2]
        if self._token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._token.encode())
        ):
            reason = "This server needs its token, in the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})

    @contextmanager
    def place_for(self, request: Request) -> Iterator[Request]:
        """Gives the same request, with limits on its body. Refuses from the headers alone where it can."""
        self.require_token(request)
        _require_small(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "Compressed requests are not read. Send it as it is.")
        if self.admitted >= MAX_REQUESTS:
            reason = f"The server is busy with {MAX_REQUESTS} requests. Try again in a moment."
            raise HTTPException(429, reason, {"Retry-After": "1"})
        self.admitted += 1
        try:
            yield _limited(request)
        finally:
            self.admitted -= 1

    async def work(self, request: Request, answer: Callable[[], Response]) -> Response:
        async with self._turns:
            if await request.is_disconnected():  # after an overload, most of those who wait have given up
                raise ClientDisconnect
            return await asyncio.get_running_loop().run_in_executor(self._pool, answer)


def _require_small(size: int) -> None:
    if size > MAX_BODY_BYTES:
        reason = f"The request is past the limit of {MAX_BODY_BYTES >> 20} MiB. For such files, use `maskline predict`."
        raise HTTPException(413, reason)


def _limited(request: Request) -> Request:
    loop, size = asyncio.get_running_loop(), 0
    deadline = loop.time() + _UPLOAD_SECONDS

    async def receive() -> Message:
        nonlocal size
        try:
            message = await asyncio.wait_for(request.receive(), deadline - loop.time())
        except asyncio.TimeoutError as error:
            raise HTTPException(408, f"The request did not arrive within {_UPLOAD_SECONDS} seconds.") from error
        _require_small(size := size + len(message.get("body", b"")))
        return message

    return Request(request.scope, receive)
