"""Carries a step's notes and progress from its container to the user: to the container's log, and to a file.

A bucket can't be appended to cheaply. So the file is written whole, seldom, and with only the latest progress.
"""

import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from maskline.modules.config.passwords import redacted
from maskline.modules.events import EVENTS_VARIABLE, Event, Listener, RelayedEvents
from maskline.modules.files import write_atomically

_LOOK_SECONDS, _PROGRESS_SECONDS = 2, 15
_LASTING, _PASSING = ("note", "warning", "job", "failure"), ("progress", "training")


class Recorder:
    def __init__(self, incoming: IO[bytes], file: Path) -> None:
        self._incoming, self._file = RelayedEvents(incoming), file
        self._events: list[Event] = []
        self._progress: Event | None = None
        self._written, self._lock = time.monotonic(), threading.Lock()

    def warnings(self) -> list[str]:
        self.catch_up()
        return [event["text"] for event in self._events if event["kind"] == "warning"]

    def catch_up(self) -> None:
        with self._lock:
            self._catch_up()

    def _catch_up(self) -> None:
        events = self._incoming.new()
        news = [_redacted(event) for event in events if event["kind"] in _LASTING]
        self._events += news
        if time.monotonic() - self._written > _PROGRESS_SECONDS:
            news += [event for event in events if event["kind"] in _PASSING][-1:]
        if not news:
            return
        self._progress = news[-1] if news[-1]["kind"] in _PASSING else self._progress
        self._written = time.monotonic()
        for line in (line for event in news for line in _lines(event)):
            print(line, file=sys.stderr, flush=True)
        with suppress(OSError):  # no message is worth the step
            write_atomically(self._file, json.dumps({"events": self._events, "progress": self._progress}))


def _redacted(event: Event) -> Event:
    return cast(Event, {key: redacted(value) if isinstance(value, str) else value for key, value in event.items()})


def _lines(event: Event) -> list[str]:
    match event["kind"]:
        case "note" | "warning":
            return [event["text"]]
        case "job":
            return [*(f"{choice}: {reason}" for choice, reason in event["reasons"]), *event["remarks"]]
        case "training":
            return [f"Training: {event['done']:.0%}, {event['note']}"]
        case "progress":
            return [f"{event['task']}: {event['done']:,} of {event['total']:,}"]
    return []


@contextmanager
def recorded_in(file: Path) -> Iterator[Recorder]:
    """Listens to `events.relay` until the block ends."""
    over = threading.Event()
    with tempfile.NamedTemporaryFile() as incoming:
        recorder = Recorder(incoming, file)

        def follow() -> None:
            while not over.wait(_LOOK_SECONDS):
                recorder.catch_up()

        os.environ[EVENTS_VARIABLE] = incoming.name
        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield recorder
        finally:
            over.set()
            follower.join()
            del os.environ[EVENTS_VARIABLE]
            recorder.catch_up()


class Replay:
    """Tells a listener what is new in one such file."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._told = listener, 0

    def __call__(self, content: bytes | None) -> None:
        try:
            messages = json.loads(content or b"")
        except ValueError:  # there is none yet, or a mount's cache shows half of it
            return
        for event in filter(None, [*messages["events"][self._told :], messages["progress"]]):
            self._listener(event)
        self._told = len(messages["events"])
