"""Works out a set's classes from its mask values, its class table and the user's settings."""

from dataclasses import replace

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.pair_facts import Facts
from maskline.modules.data.labels import value_counts
from maskline.modules.data.labels.ignored_values import ignored_codes
from maskline.modules.data.labels.mapping import LabelClass, Labels, Reading
from maskline.modules.data.labels.named_classes import (
    BACKGROUND_NAME,
    VOID_NAME,
    declared_classes,
    resolve,
    table_classes,
    table_covers,
)
from maskline.modules.data.labels.value_counts import ValueHistogram, reads_by_index
from maskline.modules.data.limits import MAX_CLASSES
from maskline.modules.data.pairing.pairs import ClassTable
from maskline.modules.errors import InputError


def read_labels(facts: list[Facts], table: ClassTable | None, config: DataConfig) -> Reading:
    by_index = reads_by_index(facts) if config.palette is None else config.palette == "indices"
    if table and by_index is None and all(entry.colour is not None for entry in table.entries):
        by_index = False
    histogram = ValueHistogram.of(facts, bool(by_index))
    reading = Reading(Labels((), by_index=histogram.by_index, palette=histogram.palette), histogram)
    if by_index is None:
        reading.questions.append(
            (
                "The masks' palettes disagree: one stored number (index) has different colours in different files.",
                "If the indices are the classes, use --set data.palette=indices\n"
                "If the colours are the classes, use --set data.palette=colours",
            )
        )
    elif by_index:
        reading.inferences.append(
            "The masks have a colour palette. The classes are the stored numbers (indices), not the colours."
        )

    # Many tiny numbered objects look like blends, but a soft binary mask reaches the top of its range.
    numbered = config.binary and not histogram.lossy and max(histogram.found, default=0) not in (255, 65535)
    stated = {codes.parse(text) for item in config.classes for text in item.value}
    listed = table_covers(table, histogram) or stated >= set(histogram.found)
    blended = not numbered and not listed and value_counts.has_blends(histogram)
    if not listed and config.blended_edges == "error" and (doubt := value_counts.doubt_about(histogram)):
        reading.questions.append(doubt)
    drawn = value_counts.drawn_values(histogram) if blended else histogram.found
    named, void = table_classes(table, histogram, drawn, reading)
    ignored = ignored_codes(config, named, void, drawn, facts, reading)
    drawn = [code for code in drawn if code not in ignored]
    named = [item for item in named if not set(item.codes) <= set(ignored)]

    binary = config.binary or bool(table and table.binary and not config.classes)
    if config.classes and not binary:
        classes = declared_classes(config, named + void, drawn, histogram, reading)
        void = [item for item in classes if VOID_NAME.fullmatch(item.name)]
        if config.ignore_value is None:
            # Only by its name is a declared class ever ignored.
            ignored = [code for code in ignored if all(code not in item.codes for item in classes)]
            if void and len(classes) - len(void) > 1:
                ignored += [code for item in void for code in item.codes]
                reading.inferences.append(f"Pixels labelled {', '.join(c.name for c in void)} are ignored.")
        classes = [item for item in classes if not set(item.codes) <= set(ignored)]
    elif named:
        classes = named
    else:
        if drawn in ([], [0]):
            drawn = [0, 255]  # nothing but background: the survey says so, where it matters
        classes = [LabelClass(f"class_{codes.show(c).lstrip('#')}", (c,), named=False) for c in drawn]
        if config.binary is None:
            _ask_about_instances(facts, reading)

    if not classes:
        raise InputError(
            "Every class is ignored, so there is nothing to learn.\nTake some values out of data.ignore_value."
        )
    background = _background(config, classes, histogram, reading)
    if binary:
        classes, background = _two_classes(config, classes, background, reading), 0
    elif not classes[background].named:
        classes[background] = replace(classes[background], name="background")
        if len(classes) == 2:
            classes[1 - background] = replace(classes[1 - background], name="foreground")
    _check_values(classes)

    others = config.blended_edges if blended or histogram.lossy else "error"
    if blended and len(drawn) == 2 == len(classes) and others == "error":
        others = "nearest"
        first, second = (codes.show(item.codes[0]) for item in classes)
        reading.inferences.append(
            f"The masks have two classes with soft edges. They are thresholded halfway between {first} and {second}."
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


def _ask_about_instances(facts: list[Facts], reading: Reading) -> None:
    counts = [item.objects for item in facts if len(item.tally) > 1]
    numbered = [count for count in counts if count]
    most = max(numbered, default=0)
    # Classes that happen to be one blob each come in the same number every time, or skip values.
    varied = len(set(numbered)) > 1 and numbered.count(most) < 0.8 * len(numbered)
    if len(numbered) >= 0.9 * len(counts) and most >= (3 if varied else 10):
        reading.questions.append(
            (
                f"The masks seem to number objects, not classes: each of the values 1 to {most} marks a single region.",
                "If all objects are one class, use --set data.binary=true\n"
                "If each number is a class, use --set data.binary=false",
            )
        )


def _background(config: DataConfig, classes: list[LabelClass], histogram: ValueHistogram, reading: Reading) -> int:
    if config.background is not None:
        code = resolve((config.background,), classes, histogram, "data.background")[0]
        for index, item in enumerate(classes):
            if code in item.codes:
                return index
        values = codes.show_some([item.codes[0] for item in classes])
        raise InputError(
            f"data.background is {config.background}, which is not one of the classes.\nUse one of {values}."
        )

    def shares(column: str) -> np.ndarray:
        counts = [[histogram.counts[c] for c in item.codes if c in histogram.counts] for item in classes]
        totals = np.array([sum(getattr(count, column) for count in own) for own in counts], float)
        return totals / max(totals.sum(), 1)

    called = [index for index, item in enumerate(classes) if BACKGROUND_NAME.fullmatch(item.name)]
    zero = [index for index, item in enumerate(classes) if 0 in item.codes]
    border = shares("border")
    widest = int(border.argmax())
    if called:
        index, reason = called[0], ", because of its name"
    elif zero and (widest == zero[0] or border[widest] < 0.6 or shares("pixels")[widest] < 0.6):
        index, reason = zero[0], ""
    else:
        index, reason = widest, f", which fills {border[widest]:.0%} of the images' borders"
    value = codes.show(classes[index].codes[0])
    reading.inferences.append(f"The background is {value}{reason}. To choose another, set data.background.")
    return index


def _two_classes(config: DataConfig, classes: list[LabelClass], background: int, reading: Reading) -> list[LabelClass]:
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
            "If each value marks one object, and not a class, use --set data.binary=true\n"
            "If they are classes, merge some of them with data.classes.\n"
            "If these files are not masks, name the right folder with data.masks."
        )
    owners: dict[int, str] = {}
    for item in classes:
        if not (0 <= item.codes[0] <= 65535 or codes.is_colour(item.codes[0])):
            raise InputError(
                f"Class {item.name} has the value {item.codes[0]}, which a predicted mask (a PNG) can't hold.\n"
                f"Ignore it with --set data.ignore_value={item.codes[0]}, or use values from 0 to 65535."
            )
        for code in item.codes:
            if owners.setdefault(code, item.name) != item.name:
                raise InputError(
                    f"The value {codes.show(code)} is given to both {owners[code]} and {item.name}.\n"
                    "Give each value to one class, in data.classes."
                )
