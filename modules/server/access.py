"""Who may ask: whoever has the token, or else the server's own page and programs that are not browsers."""

import base64
import hmac
import ipaddress
import os
import re
import socket
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from maskline.modules.errors import InputError

TOKEN_VARIABLE = "MASKLINE_TOKEN"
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


def stated_token() -> str | None:
    """Leaves out the space around it, such as the last line break of a secret's file. No header could carry that."""
    if not (stated := os.environ.get(TOKEN_VARIABLE)):
        return None
    if not re.fullmatch(r"[ -~]+", token := stated.strip()):
        raise InputError(
            f"{TOKEN_VARIABLE} is blank, or has a character that clients can't all send in a header.\n"
            "Use only the letters A to Z, digits and punctuation."
        )
    return token


def require_token(request: Request, token: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":  # all that Label Studio can send; the token is the password
        with suppress(ValueError):
            scheme, given = "bearer", base64.b64decode(given).decode("latin-1").partition(":")[2]
    if token and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), token.encode())):
        reason = "This server needs its token, in the header `Authorization: Bearer TOKEN`."
        raise HTTPException(401, "That token is wrong." if given else reason, {"WWW-Authenticate": "Bearer"})
