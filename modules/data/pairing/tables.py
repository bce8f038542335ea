"""Reads a table the same however a spreadsheet or a person saved it."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

from maskline.modules.data.decoding import codes
from maskline.modules.data.sources.tree import is_image
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_text

Row = tuple[int, list[str]]  # line number, cells

_OPEN_QUOTE = (
    'has a quote (") that is not closed at the end of its cell, so the text after it would be read as part of '
    'that cell.\nRemove the quote, or close it. Inside quoted text, write a quote twice: "a 5"" screw".'
)
_HUGE_CELL = (
    f"has a cell that is past the limit of {csv.field_size_limit():,} characters.\n"
    "Shorten the cell, or remove its column."
)


class BrokenTableError(InputError):
    def __init__(self, message: str, rows: list[Row] | None = None) -> None:
        super().__init__(message)
        self.rows = rows or []  # roughly split: only good for telling what kind of table this is


def read_rows(path: Path) -> list[Row]:
    """Every row that isn't empty, with its cells trimmed."""
    lines = io.StringIO(read_text(path)).readlines()
    rows, fault = max((_split(lines, delimiter) for delimiter in ",;\t|"), key=lambda split: _regularity(split[0]))
    if fault:
        raise BrokenTableError(f"{path}, {fault}", rows)
    return rows


def heading(cell: str) -> str:
    """`Image Path`, `image_path` and `ImagePath` are one heading."""
    return re.sub(r"[\W_]+", "", cell.casefold())


def _split(lines: list[str], delimiter: str) -> tuple[list[Row], str]:
    """The rows, and what is wrong with the first broken one. From there on, quotes are disregarded."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    done, fault = 0, ""
    try:
        for cells in reader:
            if _has_open_quote(lines[done : reader.line_num], delimiter):
                fault = _OPEN_QUOTE
                break
            rows.append((done + 1, [cell.strip() for cell in cells]))
            done = reader.line_num
    except csv.Error:
        fault = _OPEN_QUOTE if reader.line_num > done + 1 else _HUGE_CELL
    rows += [(number, _rough_cells(line, delimiter)) for number, line in enumerate(lines[done:], done + 1)]
    rows = [(line, cells) for line, cells in rows if any(cells) and cells[0].lower() != "sep="]
    return rows, fault and f"line {done + 1}, {fault}"


def _rough_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in line.replace('"', "").split(delimiter)]


def _has_open_quote(lines: list[str], delimiter: str) -> bool:
    """Takes the lines that were read as one row."""
    # Strict reading alone would also refuse a space after a closing quote.
    if sum(line.count('"') for line in lines) % 2:
        try:
            list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return True
    # Two stray quotes close each other. A cell may span lines, but those don't look like rows of files or classes.
    for cells in (_rough_cells(line, delimiter) for line in lines[1:]):
        if len(cells) > 1 and any(map(is_image, cells)):
            return True
        if len(cells) == lines[0].count(delimiter) + 1 > 1 and any(codes.parse(cell) is not None for cell in cells):
            return True
    return False


def _regularity(rows: list[Row]) -> tuple[int, int]:
    """The right delimiter gives the most rows of one width, and then the widest."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
