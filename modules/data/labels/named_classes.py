"""Gives mask values the names that a class table or `data.classes` lists."""

import math
import re
from dataclasses import replace

import yaml

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding import codes
from maskline.modules.data.labels.mapping import LabelClass, Reading
from maskline.modules.data.labels.value_counts import ValueHistogram
from maskline.modules.data.pairing.pairs import BACKGROUND_NAME, ClassTable, TableEntry
from maskline.modules.data.problems import offer
from maskline.modules.errors import InputError, suggestion


def table_covers(table: ClassTable | None, histogram: ValueHistogram) -> bool:
    listed = {code for entry in table.entries for code in (entry.value, entry.colour)} if table else set()
    return listed >= set(histogram.found) - {255}


def table_classes(
    table: ClassTable | None, histogram: ValueHistogram, drawn: list[int], reading: Reading
) -> tuple[list[LabelClass], list[LabelClass]]:
    """Gives the table's classes, and those of its entries that it declares to be ignored."""
    if table is None:
        return [], []
    table = _fitted(table, histogram, drawn)
    listed = _codes_of(table, histogram, drawn, reading)
    groups: dict[tuple[str, bool], list[int]] = {}
    for entry, code in zip(table.entries, listed, strict=False):
        if code is not None:
            groups.setdefault((entry.name, entry.ignored), []).append(code)
    classes = [LabelClass(name, tuple(values)) for (name, ignored), values in groups.items() if not ignored]
    voids = [LabelClass(name, tuple(values)) for (name, ignored), values in groups.items() if ignored]
    if not classes:
        return [], voids
    reading.inferences.append(f"Class names come from {table.origin}.")
    if 0 in drawn and not any(BACKGROUND_NAME.fullmatch(item.name) for item in classes):
        if 0 not in listed and 0 not in histogram.nodata:
            classes.insert(0, LabelClass("background", (0,)))
            reading.inferences.append(
                f"{table.origin} has no class for the value 0, which is on {histogram.counts[0].pixels:,} pixels. "
                f"They are read as background. {offer('If they are not labelled', 'data.ignore_value=0')}"
            )
        elif table.in_order and 0 in classes[0].codes and max(drawn) < len(listed):
            shifted = as_mapping({"background": 0} | {item.name: at for at, item in enumerate(classes, start=1)})
            reading.inferences.append(
                f"{table.origin} lists no background, so its first name, {classes[0].name}, goes to the value 0. "
                + offer("If its names start at 1", f"data.classes={shifted}")
            )
    return classes, voids


def as_mapping(values: dict[str, object]) -> str:
    """Writes the classes as `--set data.classes` takes it, whatever the names hold."""
    return yaml.safe_dump(values, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf).strip()


def _fitted(table: ClassTable, histogram: ValueHistogram, drawn: list[int]) -> ClassTable:
    """Picks the way to read a table's lines that the masks' values bear out."""
    wanted, values = set(drawn) - {255}, {entry.value for entry in table.entries}
    merges = len({entry.name for entry in table.entries}) < len(table.entries)
    if table.lines and wanted - values - (set() if merges else {0}) and wanted <= set(range(len(table.lines) + 1)):
        entries = tuple(TableEntry(name, value) for value, name in enumerate(table.lines))  # names such as `2 euro`
        table = replace(table, entries=entries, in_order=True)
    count = len(table.entries)
    has_background = any(BACKGROUND_NAME.fullmatch(entry.name) for entry in table.entries)
    one_short = 0 in wanted and max(wanted) == count and len(wanted) > 2 and not has_background
    # A value in few files is more likely a new class or a slip, which the list lacks.
    one_short = one_short and 4 * histogram.counts[count].files >= max(
        histogram.counts[code].files for code in wanted - {0}
    )
    if table.in_order and (one_short or histogram.planes == count):
        entries = tuple(replace(entry, value=value) for value, entry in enumerate(table.entries, start=1))
        table = replace(table, entries=entries)
    return table


def _codes_of(table: ClassTable, histogram: ValueHistogram, drawn: list[int], reading: Reading) -> list[int | None]:
    """Gives the code in the masks of each of the table's entries."""
    values = [entry.value for entry in table.entries]
    colours = [entry.colour for entry in table.entries]
    if (
        histogram.by_index
        and None not in colours
        and set(colours) >= set(histogram.palette.values()) - {histogram.palette.get(255)}
    ):
        # The palette says which index each of the table's colours has; unused ones take spare indices.
        indices = {colour: index for index, colour in sorted(histogram.palette.items(), reverse=True)}
        spare = (index for index in range(len(colours) + 256) if index not in histogram.palette)
        values = [indices[c] if c in indices else next(spare) for c in colours] if None in values else values
    by_colour = histogram.coloured or len(set(colours) & set(drawn)) > len(set(values) & set(drawn))
    listed = colours if (by_colour and None not in colours) or None in values else values
    fits = set(listed) >= set(drawn) - {255} and (len(listed), drawn) != (2, [0, 255])
    if not fits and histogram.coloured and None not in values and (spread := _in_one_channel(values, drawn)):
        reading.inferences.append("The masks hold their class numbers in one colour channel.")
        return spread
    if not fits and listed == list(range(len(listed))):
        if len(drawn) == len(listed) and drawn[:2] != [0, 1] and (len(drawn) == 2 or not histogram.coloured):
            listed = list(drawn)  # names in order, for values such as 0 and 255, or 1, 2 and 3
        elif histogram.coloured:
            reading.inferences.append(
                f"The masks are coloured, but {table.origin} gives no colours, so its names can't be used."
            )
            return []
    elif not fits and None not in colours and max(set(drawn) - {255}, default=0) < len(colours):
        listed = list(range(len(colours)))  # a colour table beside masks of its row numbers
        reading.inferences.append(f"The masks' values are read as row numbers in {table.origin}.")
    return listed


def _in_one_channel(values: list[int | None], drawn: list[int]) -> list[int | None]:
    """Gives the values as colours such as (3, 0, 0), if the masks hold only those."""
    for shift in (16, 8, 0):
        spread = [value and codes.COLOUR | value << shift for value in values]
        if set(drawn) <= {0, *spread}:
            return spread
    return []


def resolve(texts: tuple[str, ...], named: list[LabelClass], histogram: ValueHistogram, key: str) -> list[int]:
    """Gives the codes for values, colours and class names as a user types them."""
    if histogram.coloured and len(texts) == 3 and (colour := codes.parse(",".join(texts))) is not None:
        return [colour]
    indices = {colour: index for index, colour in histogram.palette.items()}
    resolved: list[int] = []
    for text in texts:
        code = codes.parse(text)
        matches = [code for item in named if item.name.casefold() == text.casefold() for code in item.codes]
        if code is not None:
            resolved.append(code if re.fullmatch(r"[-+\d.]+", text) else indices.get(code, code))
        elif matches:
            resolved += matches
        else:
            names = [item.name for item in named]
            hint = suggestion(text, names) if names else "Give a number, or a colour such as '#ff0000'."
            raise InputError(f"{key} has {text!r}, which is not a mask value, a colour or a class name.\n{hint}")
    return resolved


def declared_classes(
    config: DataConfig, named: list[LabelClass], drawn: list[int], histogram: ValueHistogram, reading: Reading
) -> list[LabelClass]:
    if config.classes[0].value:
        return [
            LabelClass(item.name, tuple(resolve(item.value, named, histogram, "data.classes")))
            for item in config.classes
        ]
    names = [item.name for item in config.classes]
    known: dict[str, tuple[int, ...]] = {item.name.casefold(): item.codes for item in named}
    if all(name.casefold() in known for name in names):
        return [LabelClass(name, known[name.casefold()]) for name in names]
    if any(name.casefold() in known and not BACKGROUND_NAME.fullmatch(name) for name in names):
        stranger = next(name for name in names if name.casefold() not in known)
        raise InputError(
            f"data.classes has {stranger!r}, but the data has no class of that name. "
            f"{suggestion(stranger, [item.name for item in named])}\n"
            "To rename or merge classes, write data.classes as a mapping, such as {vehicle: [car, bus]}."
        )
    values = list(range(len(names)))
    if drawn[:2] != [0, 1] and len(drawn) >= len(names):
        values = sorted(sorted(drawn, key=lambda code: -histogram.counts[code].files)[: len(names)])
    pairs = list(zip(names, values, strict=True))
    matched = ", ".join(f"{name}={codes.show(value)}" for name, value in pairs)
    reading.inferences.append(f"The names in data.classes go to the mask values in order: {matched}.")
    return [LabelClass(name, (value,)) for name, value in pairs]
