"""Reads tables however a spreadsheet or a person saved them, and the files that list classes."""

import csv
import io
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding import codes
from maskline.modules.data.pairing.pairs import BACKGROUND_NAME, ClassTable, TableEntry
from maskline.modules.data.problems import Question
from maskline.modules.data.sources.tree import Tree, extension, is_image
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_json, read_text

Row = tuple[int, list[str]]  # line number, cells

_OPEN_QUOTE = (
    'has a quote (") that is not closed at the end of its cell, so the text after it would be read as part of '
    'that cell.\nRemove the quote, or close it. Inside quoted text, write a quote twice: "a 5"" screw".'
)
_HUGE_CELL = (
    f"has a cell that is past the limit of {csv.field_size_limit():,} characters.\n"
    "Shorten the cell, or remove its column."
)

_FILE_NAMES = (
    r"_?(classes|class[-_ ]?(names|dict|list|map|labels|colou?rs)(_seg)?|label[-_ ]?(map|names|colou?rs)"
    r"|(mask_)?(colou?r|grayscale)[-_ ]?(map|table)|colou?rs|palette|id2label|codes)\.(txt|csv|tsv|json|names)"
)
_NAME = {
    "name",
    "names",
    "class",
    "classes",
    "classname",
    "classnames",
    "label",
    "labels",
    "labelname",
    "title",
    "category",
}
_VALUE = {"value", "pixelvalue", "id", "index", "classid", "labelid", "grey", "gray", "pixel"}
_COLOUR = {"colour", "color", "rgb", "hex", "colorrgb", "rgbvalues"}
_CHANNELS = ({"r", "red"}, {"g", "green"}, {"b", "blue"})
_PADDING = " \t,;\xa0"
_LONGEST_LINE = 2000  # characters; the patterns below take time in the square of a line's length
_FIX = (
    "Write one class on each line, as `name`, `value,name` or `name,red,green,blue`.\n"
    "Or give the classes with their values in data.classes, such as {background: 0, crack: 255}."
)


class BrokenTableError(InputError):
    def __init__(self, message: str, rows: list[Row] | None = None) -> None:
        super().__init__(message)
        self.rows = rows or []  # roughly split: only good for telling what kind of table this is


def read_rows(path: Path) -> list[Row]:
    """Reads every row that isn't empty, with its cells trimmed."""
    lines = io.StringIO(read_text(path)).readlines()
    rows, fault = max((_split(lines, delimiter) for delimiter in ",;\t|"), key=lambda split: _regularity(split[0]))
    if fault:
        raise BrokenTableError(f"{path}, {fault}", rows)
    return rows


def heading(cell: str) -> str:
    """Normalises a heading, so that `Image Path`, `image_path` and `ImagePath` are one."""
    return re.sub(r"[\W_]+", "", cell.casefold())


def _split(lines: list[str], delimiter: str) -> tuple[list[Row], str]:
    """Gives the rows, and what is wrong with the first broken one. From there on, quotes are disregarded."""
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
    """Rates a delimiter. The right one gives the most rows of one width, and then the widest."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def find_class_table(tree: Tree, settings: LayoutSettings) -> ClassTable | None:
    files = tree.matching(_FILE_NAMES) or [f for f in tree.matching(r"labels\.txt") if "/" not in f]
    files = files or tree.mentioning(tree.matching(r"dataset_meta\.json"), '"label_map"')
    if settings.class_table:
        files = [file for file in [chosen_table(tree, settings)] if extension(file) not in ("yaml", "yml")]
    top = min((file.count("/") for file in files), default=0)
    tables = [read_class_table(Path(tree.path(file))) for file in files if file.count("/") == top]
    if not tables:
        return None
    # One table may list the names and another their colours too.
    fullest = max(tables, key=lambda table: (table.entries[0].colour is not None, len(table.entries)))
    for table in tables:
        if _disagrees(table, fullest):
            names = (tree.name_of(rival.origin) for rival in (table, fullest))
            finding = f"{table.origin} and {fullest.origin} list different classes. If each is right for its own "
            finding += "part of the data, give each part as a source of its own."
            raise Question(finding, {f"For {name}": f"data.class_table={name}" for name in names}).error()
    return replace(fullest, copies=tuple(table.origin for table in tables))


def _disagrees(table: ClassTable, fullest: ClassTable) -> bool:
    meanings = {(entry.name.casefold(), value) for entry in fullest.entries for value in (entry.value, None)}
    if fullest.entries[0].value is not None and any(
        (e.name.casefold(), e.value) not in meanings for e in table.entries
    ):
        return True
    names = {entry.colour: entry.name.casefold() for entry in fullest.entries if entry.colour is not None}
    by_colour = {entry.colour: entry.name.casefold() for entry in table.entries if entry.colour is not None}
    return any(by_colour[colour] != names[colour] for colour in by_colour.keys() & names.keys())


def chosen_table(tree: Tree, settings: LayoutSettings) -> str:
    if not (path := tree.locate(settings.class_table or "")):
        raise InputError(
            f"data.class_table is {settings.class_table}, but {tree.root} has no such file.\n"
            "Give the file's path inside the data."
        )
    return tree.name_of(path)


def read_class_table(path: Path) -> ClassTable:
    lines: list[str] = []
    header = ""
    if extension(path.name) == "json":
        content = _classes_in(read_json(path))
        entries = _from_json(content, path)
        lines = content if isinstance(content, list) and all(isinstance(item, str) for item in content) else []
    else:
        try:
            rows = read_rows(path)
        except BrokenTableError as error:
            if any(heading(cell) in _NAME for _, cells in error.rows[:20] if len(cells) > 1 for cell in cells):
                raise
            rows = []  # with no header it is read line by line, where a quote can do no harm
        if not (entries := _under_header(rows, path)):
            entries, lines = _from_lines(text := read_text(path), path)
            first = text.strip().partition("\n")[0].strip(_PADDING)
            header = first if heading(first) in _NAME and lines and first != lines[0] else ""
    if len(lines) > 1 and heading(lines[0]) in _VALUE and all(line.isdigit() for line in lines[1:]):
        raise InputError(f"{path} has the classes' values, but no names.\n{_FIX}")
    if not entries:
        raise InputError(f"{path} lists no classes.\n{_FIX}")
    return ClassTable(str(path), tuple(entries), in_order=entries == numbered(lines), lines=tuple(lines), header=header)


def numbered(names: list[str]) -> list[TableEntry]:
    """Numbers names in their order. LabelMe starts its list with `__ignore__`, which takes no value."""
    names = [name for name in names if name != "__ignore__"]
    names = ["background", *names] if len(names) == 1 else names
    return [TableEntry(name, value) for value, name in enumerate(names)]


def _under_header(rows: list[Row], path: Path) -> list[TableEntry]:
    for at, (_, cells) in enumerate(rows[:20]):
        titles = [heading(cell) for cell in cells]
        name, value, colour, *rgb = (
            next((column for column, title in enumerate(titles) if title in known), None)
            for known in (_NAME, _VALUE, _COLOUR, *_CHANNELS)
        )
        # With both `class` and `name`, the first is often the number.
        names = [column for column, title in enumerate(titles) if title in _NAME]
        if (
            len(names) > 1
            and value is None
            and all(row[name].isdigit() for _, row in rows[at + 1 :] if name is not None and name < len(row))
        ):
            value, name = names[:2]
        colours = [colour] if colour is not None else [] if None in rgb else rgb
        if name is not None and (value is not None or colours):
            if not rows[at + 1 :]:
                raise InputError(f"{path} has a header, but no classes after line {rows[at][0]}.\n{_FIX}")
            return [_entry(row, name, value, colours, path) for row in rows[at + 1 :] if not row[1][0].startswith("# ")]
    return []


def _plain_number(cell: str) -> str:
    """Spreadsheets write 200 as 200.0 or 2.00E+02."""
    return f"{float(cell):g}" if re.fullmatch(r"\d+(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)", cell) else cell


def _entry(row: Row, name: int, value: int | None, colours: list[Any], path: Path) -> TableEntry:
    line, cells = row[0], defaultdict(str, enumerate(row[1]))
    number = None if value is None else codes.parse(_plain_number(cells[value]))
    typed = ",".join(_plain_number(cells[column]) for column in colours)
    colour = codes.parse(f"#{typed}" if re.fullmatch(r"[0-9a-fA-F]{6}", typed) else typed)
    if not cells[name] or (value is not None and number is None) or (colours and colour is None):
        raise InputError(f"{path}, line {line}, is not a class: {', '.join(row[1])}.\n{_FIX}")
    return TableEntry(cells[name], number, colour)


def _from_lines(text: str, path: Path) -> tuple[list[TableEntry], list[str]]:
    """Gives the entries, and the lines if each could be a name as it stands."""
    lines = [line.strip(_PADDING) for line in text.split("\n")]
    lines = [line for line in lines if line and not re.match(r"#(?![0-9a-fA-F]{6}\b)|sep=?$", line)]
    if too_long := next((line for line in lines if len(line) > _LONGEST_LINE), None):
        raise InputError(
            f"{path}, line {_line_number(text, too_long)}, is too long for a class: "
            f"it has more than {_LONGEST_LINE:,} characters.\n{_FIX}"
        )
    parsed = [_parse_line(line) for line in lines]
    names = [line.strip('"') for line in lines]
    if 2 * sum(entry is not None for entry in parsed) <= len(parsed) or _are_names(parsed, names):
        headers = [
            at
            for at, name in enumerate(names[:3])
            if heading(name) in {"name", "names", "class", "classes", "classname", "classnames"}
        ]
        names = names[headers[-1] + 1 :] if headers else names
        return numbered(names), names
    first = next(at for at, entry in enumerate(parsed) if entry)  # anything above is a title
    for line, entry in zip(lines[first:], parsed[first:], strict=True):
        if entry is None:
            raise InputError(f"{path}, line {_line_number(text, line)}, is not a class: {line}\n{_FIX}")
    entries = [entry for entry in parsed if entry]
    coloured = [entry for entry in entries if entry.colour is not None]
    return coloured or entries, [] if coloured or re.search(r"[,;:=|\t]", "".join(names[first:])) else names


def _line_number(text: str, line: str) -> int:
    return [line.strip(_PADDING) for line in text.split("\n")].index(line) + 1


def _are_names(parsed: list[TableEntry | None], lines: list[str]) -> bool:
    """Says whether lines are plain names, such as `grade 1` and `grade 2`, or all that follows a lone `background`."""
    entries = [entry for entry in parsed if entry]
    one_series = len({entry.name for entry in entries}) == 1
    return entries[0].colour is None and (one_series or bool(BACKGROUND_NAME.fullmatch(lines[0])))


def _parse_line(line: str) -> TableEntry | None:
    line = line.replace('"', "")
    gap = r"[\s,;:=|]+"
    colour = rf"#[0-9a-fA-F]{{6}}|[(\[]?\d+{gap}\d+{gap}\d+[)\]]?"
    for pattern in (
        r"(?P<name>[^:]+):(?P<colour>\d+,\d+,\d+):.*",  # CVAT
        rf"(?P<value>\d+){gap}(?P<colour>{colour}){gap}(?P<name>\D.*)",
        rf"(?P<colour>{colour}){gap}(?P<name>.+)",
        rf"(?P<value>\d+){gap}(?P<name>\D.*?){gap}(?P<colour>{colour})",
        rf"(?P<name>.+?){gap}(?P<colour>{colour})",
        rf"(?P<value>-?\d+){gap}(?P<name>.+)",
        rf"(?P<name>.+?){gap}(?P<value>-?\d+)",
    ):
        if found := re.fullmatch(pattern, line):
            parts = found.groupdict()
            code = codes.parse(re.sub(gap, ",", parts.get("colour", "")))
            if "colour" not in parts or code is not None:
                return TableEntry(parts["name"].strip().partition("\t")[0], codes.parse(parts.get("value", "")), code)
    return None


def _classes_in(content: Any) -> Any:
    if isinstance(content, dict) and isinstance(names := content.get("label_map"), dict):  # Datumaro's
        colours = content.get("segmentation_colors") or []
        rows = zip(names.items(), colours, strict=False)
        return [{"id": key, "name": name, "colour": str(colour).strip("[]")} for (key, name), colour in rows] or names
    inner = (content.get(key) for key in ("classes", "labels", "id2label", "colors") if isinstance(content, dict))
    return next((item for item in inner if isinstance(item, list | dict)), content)


def _from_json(content: Any, path: Path) -> list[TableEntry]:
    if isinstance(content, list) and all(isinstance(item, str) for item in content):
        return numbered(content)
    if isinstance(content, list) and all(isinstance(item, dict) for item in content):
        titles = list(content[0])
        rows = [titles, *([str(item.get(title, "")) for title in titles] for item in content)]
        return _under_header(list(enumerate(rows)), path)
    entries = []
    for key, item in content.items() if isinstance(content, dict) else ():
        name, typed = (str(item), key) if codes.parse(key) is not None else (key, str(item))
        code = codes.parse(typed)
        if code is None:
            raise InputError(f'{path} gives the class {name} no value or colour.\nWrite it as in {{"crack": 1}}.')
        number = typed.lstrip("-").isdigit()
        entries.append(TableEntry(name, code if number else None, None if number else code))
    return entries
