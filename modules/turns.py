"""Lets runs on several machines take turns on one workdir, where no lock holds: in a bucket, or between two pods.

A run's ticket is an empty file, whose name says whose it is and when it lapses. A run has the turn once it has put its
ticket down and then sees no other. That needs only what every bucket gives: a listing that shows what was just made.
"""

import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maskline.modules import events
from maskline.modules.events import Listener

_LAPSE = 120  # seconds after which the ticket of a killed process no longer counts
_RENEWAL = 15
_LOOK = 2.0


class Turns:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _tickets(self) -> list[tuple[Path, int, str]]:
        """Lists the tickets, each with the time at which it lapses, and its run."""
        with suppress(FileNotFoundError):
            names = [name.partition("_") for name in os.listdir(self._folder)]
            return [(self._folder / "".join(name), int(name[0]), name[2]) for name in names if name[0].isdigit()]
        return []

    def holders(self) -> set[str]:
        return {run for _, until, run in self._tickets() if until > time.time()}

    def _put_down(self, run: str, seconds: float) -> None:
        """Renews a run's ticket, the new one first so that it always has one. With no seconds, it gives the turn up."""
        ticket = self._folder / f"{math.ceil(time.time() + seconds)}_{run}" if seconds else None
        if ticket:
            self._folder.mkdir(parents=True, exist_ok=True)
            ticket.touch()
        for path, until, owner in self._tickets():
            if path != ticket and (owner == run or until < time.time()):
                path.unlink(missing_ok=True)

    def _wait(self, run: str, listener: Listener) -> None:
        awaited: set[str] = set()
        while True:
            if not (others := self.holders() - {run}):
                self._put_down(run, _LAPSE)
                if not (others := self.holders() - {run}):
                    return
            self._put_down(run, 0)
            for other in others - awaited:
                listener(events.note(f"Waiting for run {other} in {self._folder.parent} to end."))
            awaited |= others
            listener({"kind": "tick"})
            time.sleep(random.uniform(0.5, 1.5) * _LOOK)  # so that two which came together part

    @contextmanager
    def taken(self, run: str, listener: Listener, kept_for: Callable[[], float] = lambda: 0) -> Iterator[None]:
        """Waits for the turn. If all goes well, it stays the run's for `kept_for` seconds more, for its next step."""
        over, seconds = threading.Event(), 0.0

        def renew() -> None:
            while not over.wait(_RENEWAL):
                with suppress(OSError):  # a network disk may come back before the ticket lapses
                    self._put_down(run, _LAPSE)

        self._wait(run, listener)
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
            seconds = kept_for()
        finally:
            over.set()
            renewer.join()
            self._put_down(run, seconds)
