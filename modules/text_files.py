"""Reads text, JSON and YAML the same however an editor or an operating system saved them."""

import codecs
import itertools
import json
import re
from pathlib import Path
from typing import Any

import yaml

from maskline.modules.errors import InputError

MAX_NESTING = 32
MAX_TEXT_BYTES = 2 * 2**30
_NO_TEXT = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# A JSON text's strings, and all else but its brackets.
_NO_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^][{}"]+')


def require_within_limit(path: Path) -> None:
    if path.is_file() and path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is past the limit of {MAX_TEXT_BYTES >> 30} GiB for a text file.\nExport it in several parts."
        )


def read_bytes(path: Path) -> bytes:
    try:
        require_within_limit(path)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.\nCheck its path and permissions.") from error


def _decoded(path: Path) -> tuple[str, str]:
    """Gives the text, and its encoding: that of a byte order mark, or UTF-8, or what Windows calls ANSI."""
    from bs4 import UnicodeDammit  # detectors that go by statistics misread some short UTF-8 files

    if (content := read_bytes(path)) in _NO_TEXT:  # which the library takes for a failure to decode
        return "", "utf-8"
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"


def read_text(path: Path) -> str:
    return re.sub(r"\r+\n?", "\n", _decoded(path)[0].replace("\ufeff", "").replace("\0", "")).rstrip("\x1a")


def legacy_encoding(path: Path) -> tuple[str, str] | None:
    """Gives the guessed encoding and a word as it was read, if the file's letters depend on that guess."""
    text, encoding = _decoded(path)
    if encoding.startswith("utf") and "\0" not in text:
        return None
    text = text.replace("\0", "")
    word = re.search(r"\w{0,20}[^\t-\r -~][^\s,;:\"']{0,20}", text)
    return (encoding, word[0]) if word else None


def read_json(path: Path) -> Any:
    text = read_text(path)
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in _NO_BRACKET.sub("", text))
    if max(depths, default=0) > MAX_NESTING:
        raise InputError(f"{path} is nested too deeply: past the limit of {MAX_NESTING} levels.\nExport it again.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(
            f"{path} is not valid JSON: {error}.\nCorrect it at that place, or export it again in UTF-8."
        ) from error


def read_yaml(path: Path) -> Any:
    # Web pages indent and separate with no-break spaces, which YAML takes for text.
    text = re.sub(r"(?m)(^|[:-])[ \xa0]+", lambda found: found[0].replace("\xa0", " "), read_text(path))
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids
    try:
        return parse_yaml(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}," if mark else ""
        raise InputError(
            f"{path}{line} is not valid YAML or JSON: {getattr(error, 'problem', error)}.\n"
            "Indent with spaces, and put single quotes around text that holds ':', '#' or '\\'."
        ) from error


def parse_yaml(text: str) -> Any:
    """Parses YAML, and leaves scalars as text or None. YAML's own guesses turn a class `no` into False and `010` into
    8."""
    try:
        return _plain(yaml.compose(text, Loader=yaml.SafeLoader), depth=0, budget=[1_000_000])
    except RecursionError as error:
        raise yaml.YAMLError("it is nested too deeply") from error


def _plain(node: yaml.Node | None, depth: int, budget: list[int]) -> Any:
    budget[0] -= 1  # aliases can expand a few lines into billions of values
    if depth > MAX_NESTING or budget[0] < 0:
        raise yaml.YAMLError("it is nested too deeply, or holds more than a million values")
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1, budget) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        inherited: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for key, item in node.value:
            name, value = str(key.value).strip(), _plain(item, depth + 1, budget)
            if name in mapping:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
            if key.tag.endswith(":merge") and isinstance(value, dict):
                inherited.update(value)
            else:
                mapping[name] = value
        return inherited | mapping
    return node.value


def mentions(path: Path, *words: str) -> bool:
    """Says whether a file holds all these words: a quick look at what kind of file it is."""
    data = read_bytes(path).replace(b"\0", b"")  # the words are ASCII, which UTF-16 only pads
    return all(word.encode() in data for word in words)
