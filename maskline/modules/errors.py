"""The two ways in which Maskline fails on purpose."""

import difflib
from collections.abc import Iterable

DISK_FULL = (
    "The disk is full. Nothing that was published is lost: free some space, as `maskline clean` does, and run again."
)


class InputError(Exception):
    """Bad data or settings. The message names the file, the finding and the fix. Exit status 2."""


class RunError(Exception):
    """A step crashed. The message says which, and where its log is. Exit status 1."""


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(typed, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
