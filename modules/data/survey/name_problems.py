"""Warnings about names that may not be what their author meant."""

import os
import re
import unicodedata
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
    yield from _similar_labels(found, place)
    yield from _legacy_text(found)


def _similar_labels(found: Discovery, place: str) -> Iterator[Problem]:
    if not (found.table and found.table.shapes):
        return
    series = defaultdict(list)
    for name in dict.fromkeys(entry.name for entry in found.table.entries if entry.name != "__ignore__"):
        series[re.sub(r"(?<=[^\W\d_])[-_ ]?\d+$|(?<=\w)[.,;:]+$", "", unicodedata.normalize("NFKC", name))].append(name)
    if alike := next((names for names in series.values() if len(names) > 1), None):
        finding = f"The labels {', '.join(alike[:3])} are nearly the same, but each is read as a class of its own."
        merged = as_mapping({names[0] if len(names) == 1 else stem: names for stem, names in series.items()})
        fix = offer("If they are one class, as where numbers count objects", f"data.classes={merged}")
        yield Problem("similar labels", place, finding, fix, "warning")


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
