"""Progress, from the process that does the work to the one that shows it, as JSON lines in a file."""

import json
import os
from collections.abc import Callable
from typing import Any

EVENTS_VARIABLE = "MASKLINE_EVENTS"

Event = dict[str, Any]
Listener = Callable[[Event], None]


def emit(kind: str, **fields: Any) -> None:
    """Does nothing where nobody listens, as on a cluster."""
    if path := os.environ.get(EVENTS_VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")


def ignore(event: Event) -> None:
    """The listener for callers who want no progress."""
