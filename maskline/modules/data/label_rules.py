"""Works out a set's classes from its mask values, its class table and the user's settings."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.data import blends, codes
from maskline.modules.data.census import Census, reads_by_index
from maskline.modules.data.facts import Facts
from maskline.modules.data.labels import LabelClass, Labels
from maskline.modules.data.limits import MAX_CLASSES
from maskline.modules.data.pairs import ClassTable
from maskline.modules.errors import InputError, suggestion

_VOID_NAME = re.compile(r"_*(void|unlabell?ed|ignored?|no.?data)_*", re.IGNORECASE)
_BACKGROUND_NAME = re.compile(r"_*(background|backgroud|bg)_*", re.IGNORECASE)


@dataclass
class Reading:
    """The labels, what was inferred on the way, and the questions that only the user can answer."""

    labels: Labels
    census: Census
    inferences: list[str] = field(default_factory=list)
    questions: list[tuple[str, str]] = field(default_factory=list)  # finding, fix


def read_labels(facts: list[Facts], table: ClassTable | None, config: DataConfig) -> Reading:
    by_index = reads_by_index(facts) if config.palette is None else config.palette == "indices"
    if table and by_index is None and all(entry.colour is not None for entry in table.entries):
        by_index = False
    census = Census.of(facts, bool(by_index))
    reading = Reading(Labels((), by_index=census.by_index, palette=census.palette), census)
    if by_index is None:
        reading.questions.append(
            (
                "The masks' palettes disagree: an index has different colours in different files.",
                "If the indices are the classes, use --set data.palette=indices\n"
                "If the colours are the classes, use --set data.palette=colours",
            )
        )
    elif by_index:
        reading.inferences.append("The masks have a colour palette, so its indices are the classes.")

    blended = blends.has_blends(census) and not _table_covers(table, census)
    drawn = blends.drawn_values(census) if blended else census.found
    named, void = _table_classes(table, census, drawn, reading)
    ignored = _ignored(config, named, void, drawn, facts, reading)
    drawn = [code for code in drawn if code not in ignored]
    named = [item for item in named if not set(item.codes) <= set(ignored)]

    binary = config.binary or bool(table and table.binary and not config.classes)
    if config.classes and not binary:
        classes = _declared_classes(config, named + void, drawn, census, reading)
        if config.ignore_value is None:  # a declared value is never ignored by inference
            ignored = [code for code in ignored if all(code not in item.codes for item in classes)]
    elif named:
        classes = named
    else:
        if drawn in ([], [0]):
            drawn = [0, 255]  # nothing but background: the survey says so, where it matters
        classes = [LabelClass(f"class_{codes.show(c).lstrip('#')}", (c,), named=False) for c in drawn]
        if config.binary is None:
            _ask_about_instances(facts, reading)

    background = _background(config, classes, census, reading)
    if binary:
        classes, background = _two_classes(config, classes, background, reading), 0
    elif not classes[background].named:
        classes[background] = replace(classes[background], name="background")
        if len(classes) == 2:
            classes[1 - background] = replace(classes[1 - background], name="foreground")
    _check_values(classes)

    others = config.blended_edges if blended else "error"
    if blended and len(drawn) == 2 == len(classes) and others == "error":
        others = "nearest"
        first, second = (codes.show(item.codes[0]) for item in classes)
        reading.inferences.append(
            f"The masks are binary with soft edges, so they are thresholded halfway between {first} and {second}."
        )
    reading.labels = replace(
        reading.labels,
        classes=tuple(classes),
        ignored=tuple(ignored),
        background=background,
        others="foreground" if binary and others == "error" else others,
        blended=blended,
        coloured=any(codes.is_colour(item.codes[0]) for item in classes),
    )
    return reading


def _table_covers(table: ClassTable | None, census: Census) -> bool:
    listed = {code for entry in table.entries for code in (entry.value, entry.colour)} if table else set()
    return listed >= set(census.found) - {255}


def _table_classes(
    table: ClassTable | None, census: Census, drawn: list[int], reading: Reading
) -> tuple[list[LabelClass], list[LabelClass]]:
    """The table's classes, and those of its entries that mark ignored pixels."""
    if table is None:
        return [], []
    values = [entry.value for entry in table.entries]
    colours = [entry.colour for entry in table.entries]
    if (
        census.by_index
        and None not in colours
        and set(colours) >= set(census.palette.values()) - {census.palette.get(255)}
    ):
        # The palette says which index each of the table's colours has; unused ones take spare indices.
        indices = {colour: index for index, colour in sorted(census.palette.items(), reverse=True)}
        spare = (index for index in range(len(colours) + 256) if index not in census.palette)
        values = [indices[c] if c in indices else next(spare) for c in colours] if None in values else values
    by_colour = census.coloured or len(set(colours) & set(drawn)) > len(set(values) & set(drawn))
    listed = colours if (by_colour and None not in colours) or None in values else values
    fits = set(listed) >= set(drawn) - {255} and (len(listed), drawn) != (2, [0, 255])
    if not fits and listed == list(range(len(listed))):
        if len(drawn) == len(listed) and drawn[:2] != [0, 1] and (len(drawn) == 2 or not census.coloured):
            listed = list(drawn)  # names in order, for values such as 0 and 255, or 1, 2 and 3
        elif census.coloured:
            reading.inferences.append(f"{table.origin} gives no colours, so its names can't be used.")
            return [], []
    elif not fits and None not in colours and max(set(drawn) - {255}, default=0) < len(colours):
        listed = list(range(len(colours)))  # a colour table beside masks of its row numbers
        reading.inferences.append(f"The masks' values are read as row numbers in {table.origin}.")
    groups: dict[tuple[str, bool], list[int]] = {}
    for entry, code in zip(table.entries, listed, strict=True):
        if code is not None:
            void = entry.ignored or bool(_VOID_NAME.fullmatch(entry.name))
            groups.setdefault((entry.name, void), []).append(code)
    reading.inferences.append(f"Class names come from {table.origin}.")
    classes = [LabelClass(name, tuple(own)) for (name, void), own in groups.items() if not void]
    voids = [LabelClass(name, tuple(own)) for (name, void), own in groups.items() if void]
    if len(classes) == 1 and len(voids) == 1:  # ignoring it would leave nothing to tell apart
        return sorted(classes + voids, key=lambda item: item.codes), []
    return classes, voids


def _ignored(
    config: DataConfig,
    named: list[LabelClass],
    void: list[LabelClass],
    drawn: list[int],
    facts: list[Facts],
    reading: Reading,
) -> list[int]:
    if config.ignore_value is not None and [text.lower() for text in config.ignore_value] in ([], ["none"]):
        named += void
        return []
    ignored = [code for item in void for code in item.codes]
    if met := [item.name for item in void if set(item.codes) & set(drawn)]:
        reading.inferences.append(f"Pixels labelled {', '.join(met)} are ignored.")
    if config.ignore_value is not None:
        return ignored + _resolve(config.ignore_value, named + void, reading.census, "data.ignore_value")

    declared = {codes.parse(text) for item in config.classes for text in item.value}
    listed = {code for item in named for code in item.codes} | set(ignored) | declared
    marks = [code for code in drawn if code < 0 and code not in listed]
    top = drawn[-1] if drawn else 0
    if top in (255, 65535) and top not in listed and not config.binary:
        rest = [code for code in drawn[:-1] if code >= 0]
        if named or declared:
            marks += [top] if len(rest) > 1 or (255 not in declared and len(listed) > 2) else []
        elif len(config.classes) != len(drawn) and _marks_ignored(top, rest, facts, reading):
            marks.append(top)
    reading.inferences += [
        f"{code} marks pixels to ignore. If it is a class, use --set data.ignore_value=none" for code in marks
    ]
    return ignored + marks


def _marks_ignored(top: int, rest: list[int], facts: list[Facts], reading: Reading) -> bool:
    """255 is ignored after a run of small indices. Among values spread out to be visible, it is a class."""
    if len(rest) < 2:
        return False
    dense = rest[-1] < 3 * len(rest) or reading.census.by_index
    evenly_spread = len(rest) > 2 and len(set(np.diff(rest))) == 1
    if rest == [0, 1] and not any({1, top} <= set(item.codes(reading.census.by_index)) for item in facts):
        reading.questions.append(
            (
                f"Some masks hold 0 and 1, and others 0 and {top}.",
                f"If 1 and {top} are the same class, use --set data.binary=true\n"
                f"If {top} marks pixels to ignore, use --set data.ignore_value={top}\n"
                f"If {top} is a class of its own, use --set data.ignore_value=none",
            )
        )
    elif not dense and not evenly_spread and rest[-1] <= 32:
        reading.questions.append(
            (
                f"The masks hold {codes.show_some([*rest, top])}, and {top} may or may not be a class.",
                f"If {top} marks pixels to ignore, use --set data.ignore_value={top}\n"
                f"If {top} is a class, use --set data.ignore_value=none",
            )
        )
    return dense


def _resolve(texts: tuple[str, ...], named: list[LabelClass], census: Census, key: str) -> list[int]:
    """The codes for values, colours and class names as a user types them."""
    if census.coloured and len(texts) == 3 and (colour := codes.parse(",".join(texts))) is not None:
        return [colour]
    indices = {colour: index for index, colour in census.palette.items()}
    resolved: list[int] = []
    for text in texts:
        code = codes.parse(text)
        matches = [own for item in named if item.name.casefold() == text.casefold() for own in item.codes]
        if code is not None:
            resolved.append(code if re.fullmatch(r"[-+\d.]+", text) else indices.get(code, code))
        elif matches:
            resolved += matches
        else:
            names = [item.name for item in named]
            hint = suggestion(text, names) if names else "Give a number, or a colour such as '#ff0000'."
            raise InputError(f"{key} has {text!r}, which is no mask value, colour or class name.\n{hint}")
    return resolved


def _declared_classes(
    config: DataConfig, named: list[LabelClass], drawn: list[int], census: Census, reading: Reading
) -> list[LabelClass]:
    if config.classes[0].value:
        return [
            LabelClass(item.name, tuple(_resolve(item.value, named, census, "data.classes")))
            for item in config.classes
        ]
    names = [item.name for item in config.classes]
    known = {item.name.casefold(): item.codes for item in named}
    if all(name.casefold() in known for name in names):
        return [LabelClass(name, known[name.casefold()]) for name in names]
    if any(name.casefold() in known and not _BACKGROUND_NAME.fullmatch(name) for name in names):
        stranger = next(name for name in names if name.casefold() not in known)
        raise InputError(
            f"data.classes has {stranger!r}, which the data doesn't name. "
            f"{suggestion(stranger, [item.name for item in named])}\n"
            "To rename or merge classes, write data.classes as a mapping, such as {vehicle: [car, bus]}."
        )
    values = list(range(len(names)))
    if drawn[:2] != [0, 1] and len(drawn) >= len(names):
        values = sorted(sorted(drawn, key=lambda code: -census.counts[code].files)[: len(names)])
    pairs = list(zip(names, values, strict=True))
    reading.inferences.append(
        f"data.classes is matched in order of value: {', '.join(f'{n}={codes.show(v)}' for n, v in pairs)}."
    )
    return [LabelClass(name, (value,)) for name, value in pairs]


def _ask_about_instances(facts: list[Facts], reading: Reading) -> None:
    counts = [item.objects for item in facts if len(item.tally) > 1]
    numbered = [count for count in counts if count]
    most = max(numbered, default=0)
    # Classes that happen to be one blob each come in the same number every time, or skip values.
    varied = len(set(numbered)) > 1 and numbered.count(most) < 0.8 * len(numbered)
    if len(numbered) >= 0.9 * len(counts) and most >= (3 if varied else 10):
        reading.questions.append(
            (
                f"The masks seem to number objects (1, 2, ... up to {most}, one blob each), not classes.",
                "If all objects are one class, use --set data.binary=true\n"
                "If each number is a class, use --set data.binary=false",
            )
        )


def _background(config: DataConfig, classes: list[LabelClass], census: Census, reading: Reading) -> int:
    if config.background is not None:
        code = _resolve((config.background,), classes, census, "data.background")[0]
        for index, item in enumerate(classes):
            if code in item.codes:
                return index
        values = codes.show_some([item.codes[0] for item in classes])
        raise InputError(f"data.background is {config.background}, which is no class.\nUse one of {values}.")

    def shares(column: str) -> np.ndarray:
        counts = [[census.counts[c] for c in item.codes if c in census.counts] for item in classes]
        totals = np.array([sum(getattr(count, column) for count in own) for own in counts], float)
        return totals / max(totals.sum(), 1)

    called = [index for index, item in enumerate(classes) if _BACKGROUND_NAME.fullmatch(item.name)]
    zero = [index for index, item in enumerate(classes) if 0 in item.codes]
    border = shares("border")
    widest = int(border.argmax())
    if called:
        index, reason = called[0], ", by its name"
    elif zero and (widest == zero[0] or border[widest] < 0.6 or shares("pixels")[widest] < 0.6):
        index, reason = zero[0], ""
    else:
        index, reason = widest, f", which fills {border[widest]:.0%} of the images' borders"
    value = codes.show(classes[index].codes[0])
    reading.inferences.append(f"The background is {value}{reason}. data.background sets it.")
    return index


def _two_classes(
    config: DataConfig, classes: list[LabelClass], background: int, reading: Reading
) -> list[LabelClass]:
    rest = [item for index, item in enumerate(classes) if index != background]
    values = tuple(code for item in rest for code in item.codes)
    first = classes[background]
    names = [first.name if first.named else "background", "foreground"]
    if len(config.classes) == 2:
        names = [item.name for item in config.classes]
    elif len(rest) == 1 and rest[0].named:
        names[1] = rest[0].name
    reading.inferences.append(f"Everything but the background is one class, {names[1]}.")
    named = len(config.classes) == 2 or names[1] != "foreground"
    return [LabelClass(names[0], first.codes, named), LabelClass(names[1], values or (255,), named)]


def _check_values(classes: list[LabelClass]) -> None:
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The masks have {len(classes):,} classes, past the limit of {MAX_CLASSES}.\n"
            "If the values number objects, use --set data.binary=true; otherwise merge them with data.classes.\n"
            "If these files are not masks, name the right folder with data.masks."
        )
    owners: dict[int, str] = {}
    for item in classes:
        if not (0 <= item.codes[0] <= 65535 or codes.is_colour(item.codes[0])):
            raise InputError(
                f"Class {item.name} has the value {item.codes[0]}, which a PNG mask can't hold.\n"
                f"Ignore it with --set data.ignore_value={item.codes[0]}, or use values from 0 to 65535."
            )
        for code in item.codes:
            if owners.setdefault(code, item.name) != item.name:
                raise InputError(
                    f"The value {codes.show(code)} is given to both {owners[code]} and {item.name}.\n"
                    "Give each value to one class, in data.classes."
                )
