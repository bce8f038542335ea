"""Works out a set's classes from its mask values, its class table and the user's settings."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from maskline.modules.config.data import DataConfig, DeclaredClass
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.pair_facts import Facts
from maskline.modules.data.labels import value_counts
from maskline.modules.data.labels.ignored_values import ignored_by_name, ignored_codes, ignores_nothing
from maskline.modules.data.labels.mapping import LabelClass, Labels, Reading
from maskline.modules.data.labels.named_classes import (
    as_mapping,
    declared_classes,
    resolve,
    table_classes,
    table_covers,
)
from maskline.modules.data.labels.numbering import are_numbered
from maskline.modules.data.labels.value_counts import ValueHistogram, reads_by_index
from maskline.modules.data.limits import MAX_CLASSES
from maskline.modules.data.pairing.pairs import BACKGROUND_NAME, ClassTable
from maskline.modules.data.problems import Authority, Claim, Decisions, Question, offer
from maskline.modules.errors import InputError


def read_labels(facts: list[Facts], table: ClassTable | None, config: DataConfig) -> Reading:
    decisions = Decisions()
    histogram = ValueHistogram.of(facts, _by_index(facts, table, config, decisions))
    reading = Reading(Labels((), by_index=histogram.by_index, palette=histogram.palette), histogram, **vars(decisions))

    if has_objects := not histogram.lossy and are_numbered(facts, table, config, reading):
        config = config.model_copy(update={"binary": True, "background": config.background or _zero_in(histogram)})
    # Many tiny numbered objects look like blends, but a soft binary mask reaches the top of its range.
    is_soft = max(histogram.found, default=0) in (255, 65535) and not any(item.blobs for item in facts if has_objects)
    numbered = config.binary and not histogram.lossy and not is_soft
    stated = {codes.parse(text) for item in config.classes for text in item.value}
    listed = table_covers(table, histogram) or stated >= set(histogram.found)
    in_blobs = 2 * sum(item.blobs for item in facts) > len(facts)  # as no photograph's values are
    doubt = None if listed or in_blobs or config.other_values else value_counts.doubt_about(histogram)
    if doubt and config.blended_edges == "error":
        raise doubt.error()  # each later question would be about values that mean nothing
    painted = bool(doubt) and value_counts.is_painted(histogram)
    blended = not (numbered or listed or config.other_values) and (painted or value_counts.has_blends(histogram))
    drawn = value_counts.drawn_values(histogram) if blended else histogram.found
    # What is not painted is then a class of its own, however much of the picture one paint covers.
    over_photo = config.other_values == "background" and not listed and value_counts.is_painted(histogram)
    if config.other_values and not listed:
        drawn = _kept_values(config, table, stated, histogram)
        if not (table or config.classes) and config.background is None and value_counts.is_painted(histogram):
            _ask_about_flat_greys(histogram, config, reading)
    named, void = table_classes(table, histogram, drawn, reading)
    if ignores_nothing(config) and named:
        named, void = named + [item for item in void if item.codes[0] >= 0], []
    every_name = named + void
    ignored = ignored_codes(config, named, void, drawn, facts, reading)
    found, drawn = drawn, [code for code in drawn if code not in ignored]
    named = [item for item in named if not set(item.codes) <= set(ignored)]

    binary = config.binary or bool(table and table.binary and not config.classes)
    if config.classes and not binary:
        only_paints = over_photo and len(config.classes) < len(drawn) and not _has_background(config.classes)
        classes = declared_classes(config, every_name, drawn[1:] if only_paints else drawn, histogram, reading)
        if config.ignore_value is None:
            # Only by its name is a class in the settings ever ignored.
            ignored = [code for code in ignored if all(code not in item.codes for item in classes)]
            ignored += ignored_by_name(config, classes, classes, [], found, reading)
        classes = [item for item in classes if not set(item.codes) <= set(ignored)]
    elif named:
        classes = named
    else:
        if drawn in ([], [0]):
            drawn = [0, 255]  # nothing but background: the survey says so, where it matters
        classes = [LabelClass(f"class_{codes.show(c).lstrip('#')}", (c,), named=False) for c in drawn]
        if not (binary or blended or histogram.lossy) and (twins := value_counts.twin_values(facts, drawn, histogram)):
            reading.questions.append(_about_twins(classes, *twins))

    if not classes:
        raise InputError(
            "Every class is ignored, so there is nothing to learn.\nTake some values out of data.ignore_value."
        )
    if over_photo and config.background is None and not _has_background(classes):
        if all(0 not in item.codes for item in classes):
            classes = [LabelClass("background", (0,)), *classes]
        background = next(index for index, item in enumerate(classes) if 0 in item.codes)
    else:
        background = _background(config, classes, histogram, reading)
    if binary:
        classes, background = _two_classes(config, classes, background, reading), 0
    elif not classes[background].named:
        classes[background] = replace(classes[background], name="background")
        if len(classes) == 2:
            classes[1 - background] = replace(classes[1 - background], name="foreground")
    _check_values(classes)

    if table and table.shapes and len(set(classes[background].codes) & set(drawn)) > 1 and 0 in drawn:
        reading.inferences.append(
            f"Some shapes are labelled {classes[background].name}. So are all pixels that no shape covers. "
            + offer("If those are not labelled, as between scribbles", "data.ignore_value=0")
        )

    others = config.other_values or (config.blended_edges if blended or histogram.lossy else "error")
    if blended and len(drawn) == 2 == len(classes) and others == "error":
        others = "nearest"
        first, second = (codes.show(item.codes[0]) for item in classes)
        reading.inferences.append(
            f"The masks have two classes with soft edges. They are thresholded halfway between {first} and {second}. "
            + offer("To leave the soft pixels out", "data.blended_edges=ignore")
        )
    reading.labels = replace(
        reading.labels,
        classes=tuple(classes),
        ignored=tuple(ignored),
        background=background,
        others="foreground" if binary and others == "error" else others,  # type: ignore[arg-type]
        blended=blended,
        numbered=has_objects and not blended,
        coloured=any(codes.is_colour(item.codes[0]) for item in classes),
    )
    return reading


def _about_twins(classes: list[LabelClass], first: int, second: int) -> Question:
    def typed(code: int) -> int | str:
        return codes.show(code) if codes.is_colour(code) else code

    apart: dict[str, object] = {item.name if item.codes[0] else "background": typed(item.codes[0]) for item in classes}
    values = [typed(first), typed(second)]
    merged = {name: values if value == values[0] else value for name, value in apart.items() if value != values[1]}
    as_one = "data.binary=true" if len(classes) == 3 and 0 in classes[0].codes else f"data.classes={as_mapping(merged)}"
    return Question(
        f"Some masks have the value {values[0]} and others {values[1]}, but none has both.",
        {"If they are one class, saved in two ways": as_one, "If they are two": f"data.classes={as_mapping(apart)}"},
    )


def _zero_in(histogram: ValueHistogram) -> str | None:
    """Gives the background of numbered masks, however much of an image one object fills."""
    return "0" if 0 in histogram.found else None


def _by_index(facts: list[Facts], table: ClassTable | None, config: DataConfig, decisions: Decisions) -> bool:
    """Says whether palette masks are read by their stored numbers, or by their colours."""
    agreed = reads_by_index(facts)
    has_colours = table and all(entry.colour is not None for entry in table.entries)
    by_colour = {"If the colours are the classes": "data.palette=colours"}
    question = Question(
        "The masks' palettes disagree: one stored number (index) has different colours in different files.",
        {"If the indices are the classes": "data.palette=indices"} | by_colour,
    )
    shown = "The masks have a palette. The classes are the stored numbers (indices). " + offer(*by_colour.popitem())
    return decisions.settle(
        Claim(Authority.SETTING, config.palette and config.palette == "indices"),
        Claim(Authority.DECLARATION, False if has_colours and agreed is None else None),
        Claim(Authority.CONVENTION, agreed, shown if agreed else ""),
        Claim(Authority.GUESS, False, loss=question),
    )


def _kept_values(
    config: DataConfig, table: ClassTable | None, stated: set[int | None], histogram: ValueHistogram
) -> list[int]:
    """Finds the values that data.other_values leaves alone: those listed, or else those that fill flat areas."""
    listed = stated | {code for entry in (table.entries if table else ()) for code in (entry.value, entry.colour)}
    kept = {code for code in histogram.found if code in listed}
    # Where the paints are listed, a photograph's own flat areas and its 255 mark nothing.
    if not (kept - {0} and value_counts.is_painted(histogram)):
        kept |= {*value_counts.solid_values(histogram)} if len(kept) < 2 else {255} & {*histogram.found}
    return sorted(kept | {0} if config.other_values == "background" else kept)


def _has_background(classes: Iterable[LabelClass | DeclaredClass]) -> bool:
    return any(BACKGROUND_NAME.fullmatch(item.name) for item in classes)


def _ask_about_flat_greys(histogram: ValueHistogram, config: DataConfig, reading: Reading) -> None:
    """Asks whether black or white is a paint. A photograph has flat areas too, in its glare and its scale bar."""
    solid = value_counts.solid_values(histogram)
    greys = [code for code in solid if not codes.is_colour(code)] if histogram.coloured else [0] * (0 in solid)
    if not greys or len(greys) == len(solid):
        return

    def setting(paints: list[int]) -> str:
        rest = {"background": min(set(range(257)) - set(paints))} if config.other_values == "background" else {}
        named = {f"class_{codes.show(code).lstrip('#')}": codes.show(code) for code in paints}
        return f"data.classes={as_mapping({**rest, **named})}"

    colours = [code for code in solid if code not in greys]
    answers = {"If they are painted": setting(solid)}
    if len(colours) > 1 or config.other_values == "background":  # one class alone can't be learned
        answers = {"If they are part of the photographs": setting(colours)} | answers
    reading.questions.append(Question(f"The masks have flat areas of the grey {codes.show_some(greys)}.", answers))


def _background(config: DataConfig, classes: list[LabelClass], histogram: ValueHistogram, reading: Reading) -> int:
    chosen = None
    if config.background is not None:
        code = resolve((config.background,), classes, histogram, "data.background")[0]
        if (chosen := next((index for index, item in enumerate(classes) if code in item.codes), None)) is None:
            values = codes.show_some([item.codes[0] for item in classes])
            raise InputError(
                f"data.background is {config.background}, which is not one of the classes.\nUse one of {values}."
            )

    def shares(column: str) -> np.ndarray:
        counts = [[histogram.counts[c] for c in item.codes if c in histogram.counts] for item in classes]
        totals = np.array([sum(getattr(count, column) for count in column_counts) for column_counts in counts], float)
        return totals / max(totals.sum(), 1)

    def claim(authority: Authority, index: int | None, reason: str) -> Claim[int]:
        value = codes.show(classes[index or 0].codes[0])
        return Claim(authority, index, f"The background is {value}{reason}. To choose another, set data.background.")

    called = next((index for index, item in enumerate(classes) if BACKGROUND_NAME.fullmatch(item.name)), None)
    zero = next((index for index, item in enumerate(classes) if 0 in item.codes), None)
    border = shares("border")
    widest = int(border.argmax())
    surrounds = widest != zero and min(border[widest], shares("pixels")[widest]) >= 0.6
    return reading.settle(
        Claim(Authority.SETTING, chosen),
        claim(Authority.DECLARATION, called, ", because of its name"),
        claim(Authority.CONVENTION, None if surrounds else zero, ""),
        claim(Authority.GUESS, widest, f", which fills {border[widest]:.0%} of the images' borders"),
    )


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
            "If each value marks one object, and not a class, use --set data.binary=true --set data.objects=true\n"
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
