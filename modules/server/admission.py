"""Bounds the server's memory: the bytes of requests and replies that it holds, and the work that it does at once."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 64 * 2**20
MAX_HELD_BYTES = 384 * 2**20  # of all requests and replies
MAX_REQUESTS = 32  # that have arrived whole and wait or are worked on; as many again may be large
STALL_SECONDS, TRANSFER_SECONDS = 10, 60  # with no progress; for a whole request or reply
_LARGE_BYTES, _LARGE_PIXELS = 16 * 2**20, 13_000_000  # a phone's photo is not large
_PIECE_BYTES = 2**18

Work = Callable[[], Response]


class _LargeWorkError(Exception):
    """The work must start again, in the queue for large requests."""


@dataclass
class Turn:
    """One request's share of the server. Large ones are worked on singly, beside the others."""

    held_bytes: int = 0
    is_large: bool = False
    is_abandoned: bool = False

    def make_room(self, pixels: float) -> None:
        """Is called before anything is decoded."""
        if pixels > _LARGE_PIXELS and not self.is_large:
            raise _LargeWorkError

    def stop_if_abandoned(self) -> None:
        if self.is_abandoned:
            raise ClientDisconnect


class Admission:
    def __init__(self, workers: int) -> None:
        self._pool, self._stopped = ThreadPoolExecutor(workers + 1), asyncio.Event()
        self._workers = {False: asyncio.Semaphore(workers), True: asyncio.Semaphore(1)}  # by whether the work is large
        self._queued = {False: 0, True: 0}
        self.admitted = self.held_bytes = 0

    def stop(self) -> None:
        self._stopped.set()

    async def answer(self, request: Request, turn: Turn, read: Callable[[Request], Awaitable[Work]]) -> Response:
        """`read` receives the request, and gives the work to do. What the headers rule out is refused before that."""
        _require_small(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "Compressed requests are not read. Send it as it is.")

        async def read_and_work() -> Response:
            work = await read(self._limited(request, turn))
            return await _unless(_disconnect_of(request), self._work(work, turn))

        self.admitted += 1
        try:
            return await _unless(self._stop(), read_and_work())
        finally:
            self.admitted -= 1
            self._release(turn)

    def sender_of(self, response: Response, turn: Turn) -> ASGIApp:
        """Counts the reply until the client has taken it."""
        body = memoryview(response.body)
        self._hold(turn, len(body))

        async def reply(_: Scope, __: Receive, send: Send) -> None:
            try:
                await send(
                    {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
                )
                for at in range(0, len(body), _PIECE_BYTES):  # each waits until the one before has gone out
                    await send(
                        {"type": "http.response.body", "body": bytes(body[at : at + _PIECE_BYTES]), "more_body": True}
                    )
                    await asyncio.sleep(0)  # or a client that has gone would not be noticed
                await send({"type": "http.response.body"})
            finally:
                self._release(turn)

        return reply

    def _hold(self, turn: Turn, size: int) -> None:
        # Whoever holds much must leave room for those who hold little.
        if self.held_bytes + size > MAX_HELD_BYTES - min(turn.held_bytes + size, MAX_HELD_BYTES // 4):
            self._release(turn)  # at once, or all that arrive together would be refused together
            raise _busy("large requests")
        self.held_bytes += size
        turn.held_bytes += size

    def _release(self, turn: Turn) -> None:
        self.held_bytes, turn.held_bytes = self.held_bytes - turn.held_bytes, 0

    def _limited(self, request: Request, turn: Turn) -> Request:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + TRANSFER_SECONDS

        async def receive() -> Message:
            try:
                message = await asyncio.wait_for(request.receive(), min(STALL_SECONDS, deadline - loop.time()))
            except asyncio.TimeoutError as error:
                reason = f"The request paused for {STALL_SECONDS} seconds, or took over {TRANSFER_SECONDS} to arrive."
                raise HTTPException(408, reason, {"Connection": "close"}) from error
            size = len(message.get("body", b""))
            _require_small(turn.held_bytes + size)
            self._hold(turn, size)
            turn.is_large = turn.held_bytes > _LARGE_BYTES
            return message

        return Request(request.scope, receive)

    async def _work(self, work: Work, turn: Turn) -> Response:
        if self._queued[turn.is_large] >= MAX_REQUESTS:
            raise _busy(f"{MAX_REQUESTS} requests")
        self._queued[turn.is_large] += 1
        try:
            async with self._workers[turn.is_large]:
                job = asyncio.get_running_loop().run_in_executor(self._pool, work)
                try:
                    return await asyncio.shield(job)
                except asyncio.CancelledError:  # the worker and its memory are taken until the thread notices
                    turn.is_abandoned = True
                    await asyncio.gather(job, return_exceptions=True)
                    raise
        except _LargeWorkError:
            pass
        finally:
            self._queued[turn.is_large] -= 1
        turn.is_large = True
        return await self._work(work, turn)

    async def _stop(self) -> NoReturn:
        await self._stopped.wait()
        raise HTTPException(503, "The server is stopping. Send the request again.", {"Retry-After": "1"})


async def _disconnect_of(request: Request) -> NoReturn:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


async def _unless(failure: Coroutine[Any, Any, Response], answer: Coroutine[Any, Any, Response]) -> Response:
    """Waits for whichever comes first, and ends the other."""
    tasks = [asyncio.create_task(answer), asyncio.create_task(failure)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return min(done, key=tasks.index).result()


def _busy(load: str) -> HTTPException:
    return HTTPException(429, f"The server is busy with {load}. Try again in a moment.", {"Retry-After": "1"})


def _require_small(size: int) -> None:
    if size > MAX_BODY_BYTES:
        reason = f"The request is past the limit of {MAX_BODY_BYTES >> 20} MiB. For such files, use `maskline predict`."
        raise HTTPException(413, reason)
