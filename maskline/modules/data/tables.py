"""Reads a table the same however a spreadsheet or a person saved it."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

from maskline.modules.errors import InputError
from maskline.modules.text_files import read_text

Row = tuple[int, list[str]]  # line number, cells


def read_rows(path: Path) -> list[Row]:
    """Every row that isn't empty, with its cells trimmed."""
    text = read_text(path)
    try:
        return max((_split(text, delimiter) for delimiter in ",;\t|"), key=_regularity)
    except csv.Error as error:
        raise InputError(f"{path} can't be read as a table: {error}.\nSave it again as CSV.") from error


def heading(cell: str) -> str:
    """`Image Path`, `image_path` and `ImagePath` are one heading."""
    return re.sub(r"[\W_]+", "", cell.casefold())


def _split(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells) and cells[0].lower() != "sep="]


def _regularity(rows: list[Row]) -> tuple[int, int]:
    """The right delimiter gives the most rows of one width, and then the widest."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
