"""Reads text, JSON and YAML the same however an editor or an operating system saved them."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from maskline.modules.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
MAX_NESTING = 32


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.\nCheck its path and permissions.") from error


def read_text(path: Path) -> str:
    data = read_bytes(path)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:64]:  # UTF-16 with no byte order mark
        encoding = "utf-16-le" if data[1:64:2].count(0) > data[:64:2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what Windows calls ANSI
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "").replace("\0", "")).rstrip("\x1a")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}.\nCorrect it at that place, or export it again."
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
    """Scalars stay text, or None: YAML's own guesses turn a class `no` into False and `010` into 8."""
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
    """A quick look at what kind of file this is, without parsing it."""
    text = read_text(path)
    return all(word in text for word in words)
