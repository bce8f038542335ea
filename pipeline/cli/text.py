"""Keeps secrets off the terminal, and users' text from acting on it."""

import os
import re
import sys

from maskline.modules.cache import with_addresses
from maskline.modules.config.passwords import redacted
from maskline.modules.errors import one_line

_LONGEST_NAME = 255


def printable(text: str) -> str:
    """Makes a message safe to print: secrets are hidden, and control characters are shown and not obeyed."""
    text = redacted(text)
    for name in _names_with_line_breaks(text) if "\n" in text else ():
        text = re.sub(re.escape(name).replace("\n", "\n *"), one_line(name).replace("\\", "\\\\"), text)
    return "\n".join(map(one_line, with_addresses(text).split("\n")))


def _names_with_line_breaks(text: str) -> list[str]:
    """Finds names that hold a line break: those that the user typed, and those that a file has."""
    names = {part for word in sys.argv[1:] for part in word.split("/") if "\n" in part.strip("\n")}
    for found in re.finditer(rf"/([^/\n]{{0,{_LONGEST_NAME}}})\n", text):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start() + 1]
        folders = [before[word.start() :] for word in re.finditer(r"(?<![^\s(])\S", before)]
        after = re.sub("\n +", "\n", text[found.end() - 1 : found.end() + _LONGEST_NAME]).partition("/")[0]
        for end in re.finditer(r"[\s.,:;)]|$", after[1:]):
            name = found[1] + after[: end.start() + 1]
            if any(os.path.lexists(folder + name) for folder in folders):
                names.add(name)
    return sorted(names, key=len, reverse=True)
