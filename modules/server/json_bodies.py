"""Reads and writes JSON that may hold millions of numbers.

As Python objects they would take gigabytes, and while they were made no other request could be answered.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
from starlette.exceptions import HTTPException

MAX_ITEMS = 1_000_000  # beside the pixel values
_PIECE_BYTES, _PIECE_VALUES = 2**17, 2**16  # between pieces, other threads get their turn
_MOST_AXES = 8
# A tensor is a list of numbers and lists, under one of the names that the protocols give it.
_TENSOR = re.compile(
    rb'("(?:inputs|instances|image|data)"\s*:\s*)(\[[\s\[]*[-\d][-+\d.eE,\s\[\]]*\])(?=\s*(?:\}|,\s*"))'
)
_NOT_STRUCTURE, _NO_BRACKETS = b"-+0123456789.eE \t\r\n", bytes.maketrans(b"[]", b"  ")


def bad_request(reason: str) -> HTTPException:
    return HTTPException(400, reason)


class Numbers:
    """A tensor's text. Its shape is known before any number is read."""

    def __init__(self, text: bytes) -> None:
        self._text, structure = text, text.translate(None, _NOT_STRUCTURE)
        axes = len(start := structure[:_MOST_AXES]) - len(start.lstrip(b"["))
        self.shape: tuple[int, ...] = ()
        expected = b""
        for depth in range(1, axes + 1):  # from the inside, by the first list of each depth
            length = structure.find(b"]" * depth) + depth - (axes - depth)
            count = max(0, length - 1) // (len(expected) + 1)
            self.shape, expected = (count, *self.shape), b"[" + ((expected + b",") * count)[:-1] + b"]"
        if structure != expected:
            raise bad_request("The image's rows differ in length.")

    def pieces(self) -> Iterator[np.ndarray]:
        start = 0
        while start < len(self._text):
            if (end := self._text.find(b",", start + _PIECE_BYTES)) < 0:
                end = len(self._text)
            if not (values := _loaded(b"[%b]" % self._text[start:end].translate(_NO_BRACKETS), parse_int=float)):
                raise bad_request("The request is not valid JSON: a number is missing.")
            yield np.array(values, float)
            start = end + 1


def _loaded(text: bytes, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except (ValueError, RecursionError) as error:
        raise bad_request(f"The request is not valid JSON: {error}.") from error


def parse_json(body: bytes) -> dict[str, Any]:
    """Gives the tensors as `Numbers`."""
    tensors: dict[str, Numbers] = {}

    def take_out(found: re.Match[bytes]) -> bytes:
        tensors[key := f"\0{len(tensors)}"] = Numbers(found[2])
        return found[1] + orjson.dumps({key: 0})

    _require_few(body, b"{:")
    _require_few(rest := _TENSOR.sub(take_out, body), b"[,")
    content = _loaded(rest, object_hook=lambda found: tensors.get(next(iter(found), ""), found))
    if not isinstance(content, dict):
        raise bad_request("The request must be a JSON object.")
    return content


def _require_few(text: bytes, marks: bytes) -> None:
    if sum(map(text.count, marks)) > MAX_ITEMS:
        raise HTTPException(413, f"The request has over {MAX_ITEMS:,} items that are no pixel values. Send fewer.")


def to_json(content: dict[str, Any]) -> bytes:
    """Takes arrays too, if their values lie in order."""
    return orjson.dumps(content, default=_in_pieces)


def _in_pieces(values: np.ndarray) -> orjson.Fragment:
    step = max(1, _PIECE_VALUES * len(values) // values.size)
    pieces = (values[at : at + step] for at in range(0, len(values), step))
    return orjson.Fragment(
        b"[%b]" % b",".join(orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1] for piece in pieces)
    )
