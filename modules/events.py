"""Progress, from the process that does the work to the one that shows it, as JSON lines in a file."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

EVENTS_VARIABLE = "MASKLINE_EVENTS"

Item = TypeVar("Item")
Event = dict[str, Any]
Listener = Callable[[Event], None]


def emit(kind: str, **fields: Any) -> None:
    """Does nothing where nobody listens."""
    if path := os.environ.get(EVENTS_VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")


def relay(event: Event) -> None:
    """The listener for code inside a step."""
    if event["kind"] != "tick":
        emit(**event)


def ignore(event: Event) -> None:
    """The listener for callers who want no progress."""


def warning(text: str) -> Event:
    """Makes the event for something that belongs in the command's result, and not only in its progress."""
    return {"kind": "warning", "text": text}


class Warnings:
    """A listener that collects the warnings for a result, and passes each on once."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.texts: list[str] = []

    def __call__(self, event: Event) -> None:
        if event["kind"] == "warning":
            if event["text"] in self.texts:
                return
            self.texts.append(event["text"])
        self._listener(event)


def with_progress(items: Iterable[Item], task: str, total: int, listener: Listener) -> Iterator[Item]:
    for done, item in enumerate(items, start=1):
        yield item
        listener({"kind": "progress", "task": task, "done": done, "total": total})
