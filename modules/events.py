"""What a command tells its listener, and how that travels from a child process, as JSON lines in a file."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, Literal, TypedDict, TypeVar

from maskline.modules.errors import InputError

EVENTS_VARIABLE = "MASKLINE_EVENTS"

Item = TypeVar("Item")


class Note(TypedDict):
    kind: Literal["note"]
    text: str


class Alert(TypedDict):
    """A warning. It belongs in the command's result, and not only in its progress."""

    kind: Literal["warning"]
    text: str


class Progress(TypedDict):
    kind: Literal["progress"]
    task: str
    done: float
    total: int  # 0 if it is not known
    note: str


class Training(TypedDict):
    kind: Literal["training"]
    task: str
    done: float  # a share
    left: float | None  # seconds
    note: str


class Step(TypedDict):
    kind: Literal["step"]
    name: str
    finished: bool
    seconds: float  # once it is finished


class Launch(TypedDict):
    kind: Literal["launch"]
    log: str


class Surveyed(TypedDict):
    """It never leaves its process."""

    kind: Literal["survey"]
    survey: Any
    with_splits: bool


class Planned(TypedDict):
    kind: Literal["job"]
    path: str
    reasons: Sequence[tuple[str, str]]  # each choice, and why it was made
    remarks: Sequence[str]


class Failure(TypedDict):
    kind: Literal["failure"]
    bad_input: bool
    message: str


class Tick(TypedDict):
    """Nothing has happened. It lets a listener draw, or look at something else."""

    kind: Literal["tick"]


Event = Note | Alert | Progress | Training | Step | Launch | Surveyed | Planned | Failure | Tick
Listener = Callable[[Event], None]


def note(text: str) -> Note:
    return {"kind": "note", "text": text}


def warning(text: str) -> Alert:
    return {"kind": "warning", "text": text}


def progress(task: str, done: float = 0, total: int = 0, note: str = "") -> Progress:
    return {"kind": "progress", "task": task, "done": done, "total": total, "note": note}


def step(name: str, finished: bool = False, seconds: float = 0.0) -> Step:
    return {"kind": "step", "name": name, "finished": finished, "seconds": seconds}


def failure(error: Exception, message: str) -> Failure:
    return {"kind": "failure", "bad_input": isinstance(error, InputError), "message": message}


def ignore(event: Event) -> None:
    """Does nothing: the listener for callers who want no progress."""


def relay(event: Event) -> None:
    """Passes an event from inside a step to the process that listens, if there is one."""
    if event["kind"] != "tick" and (path := os.environ.get(EVENTS_VARIABLE)):
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")


class RelayedEvents:
    """Reads the file that `relay` writes, while it grows."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._unfinished = file, b""

    def new(self) -> list[Event]:
        *lines, self._unfinished = (self._unfinished + self._file.read()).split(b"\n")
        return list(map(json.loads, lines))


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
        listener(progress(task, done, total))
