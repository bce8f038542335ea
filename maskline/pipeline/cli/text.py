"""Keeps users' text from acting on the terminal."""

import re


def printable(text: str) -> str:
    """A file or class name may hold escape sequences; they are shown, not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
