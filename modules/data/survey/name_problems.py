"""Warnings about names that may not be what their author meant."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from maskline.modules.data.authority import offer
from maskline.modules.data.labels.named_classes import as_mapping
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.problems import Problem
from maskline.modules.data.sources.tree import TEXT_EXTENSIONS, extension
from maskline.modules.text_files import legacy_encoding


def name_problems(found: Discovery, place: str) -> Iterator[Problem]:
    yield from _numbered_objects(found, place)
    yield from _legacy_text(found)


def _numbered_objects(found: Discovery, place: str) -> Iterator[Problem]:
    if not (found.table and found.table.shapes):
        return
    series = defaultdict(list)
    for name in dict.fromkeys(entry.name for entry in found.table.entries if entry.name != "__ignore__"):
        series[re.sub(r"(?<=[^\W\d_])[-_ ]?\d+$", "", name)].append(name)
    if numbered := next((names for names in series.values() if len(names) > 1), None):
        finding = f"The labels {', '.join(numbered[:3])} differ only in a number. Each is read as a class of its own."
        fix = offer("If the numbers count objects", f"data.classes={as_mapping(dict(series))}")
        yield Problem("numbered labels", place, finding, fix, "warning")


def _legacy_text(found: Discovery) -> Iterator[Problem]:
    """Bytes alone can't tell one code page from another, but a person sees at once if a word is garbled."""
    names = [entry.name for entry in found.table.entries] if found.table else []
    names += [text for pair in found.pairs for text in (pair.group or "", *pair.slices)]
    files = [problem.file for problem in found.problems if problem.kind == "unreadable file"]
    if not all(text.isascii() and text.isprintable() for text in (*names, *(own.finding for own in found.problems))):
        files += [*found.used, *(pair.mask.path for pair in found.pairs if pair.mask)]
    for path in dict.fromkeys(files):
        is_guessed = extension(path) in TEXT_EXTENSIONS and extension(path) != "xml"  # which states its own
        if is_guessed and os.access(path, os.R_OK) and (legacy := legacy_encoding(Path(path))):
            finding = "{} is not in UTF-8. It is read as {}, which gives words such as {}.".format(path, *legacy)
            fix = "If that looks wrong, the file has another encoding, such as GBK or Shift-JIS. Save it as UTF-8."
            yield Problem("text encoding", path, finding, fix, "warning")
