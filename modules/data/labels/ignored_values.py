"""Works out which mask values mark pixels that count nowhere."""

import re

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.pair_facts import Facts
from maskline.modules.data.labels.mapping import LabelClass, Reading
from maskline.modules.data.labels.named_classes import resolve
from maskline.modules.data.labels.value_counts import ValueHistogram
from maskline.modules.data.pairing.pairs import BACKGROUND_NAME
from maskline.modules.data.problems import Authority, Claim, Question, offer

VOID_NAME = re.compile(r"_*(void|unlabell?ed|ignored?|no.?data)[_*]*", re.IGNORECASE)


def _unless_a_class(code: int) -> str:
    return "" if code < 0 else f" {offer('If it is a class', 'data.ignore_value=none')}"


def ignores_nothing(config: DataConfig) -> bool:
    return config.ignore_value is not None and [text.lower() for text in config.ignore_value] in ([], ["none"])


def ignored_codes(
    config: DataConfig,
    named: list[LabelClass],
    void: list[LabelClass],
    drawn: list[int],
    facts: list[Facts],
    reading: Reading,
) -> list[int]:
    """Finds the codes to ignore. `void` are the entries that the data declares to be ignored."""
    if ignores_nothing(config):
        return [code for code in drawn if code < 0]  # no predicted mask could hold them
    stated = {codes.parse(text) for item in config.classes for text in item.value}
    chosen = resolve(config.ignore_value or (), named + void, reading.histogram, "data.ignore_value")
    ignored = [code for item in void for code in item.codes]
    reading.inferences += [
        f"Pixels labelled {item.name} are ignored.{_unless_a_class(item.codes[0])}"
        for item in void
        if set(item.codes) & set(drawn)
    ]
    # Of a class that data.classes takes over, its name there decides.
    typed = {text.casefold() for item in config.classes for text in item.value or (item.name,)}
    left = [item for item in named if item.name.casefold() not in typed and stated.isdisjoint(item.codes)]
    ignored += ignored_by_name(config, named, left, chosen, drawn, reading)

    listed = {code for item in named for code in item.codes}
    for code in sorted(reading.histogram.nodata - set(ignored)):
        by_user = Claim(Authority.SETTING, False if code in stated or code in chosen else None)
        if reading.settle(by_user, _by_nodata_tag(code, listed, drawn, reading.histogram)):
            ignored.append(code)
    if config.ignore_value is not None:
        return ignored + chosen

    known = listed | set(ignored) | stated | reading.histogram.nodata
    marks = [code for code in drawn if code < 0 and code not in known]
    top = drawn[-1] if drawn else 0
    if top in (255, 65535) and top not in known and not config.binary:
        rest = [code for code in drawn[:-1] if code >= 0]
        if named or stated:
            # The list lacks it. Beside a lone background and two names, it is more likely a mistake.
            unlisted = len(rest) > 1 or len(known) > 2
            marks += (
                [top] if unlisted and (rest != [0, 1] or reading.settle(_of_top(top, rest, facts, reading))) else []
            )
        elif len(config.classes) != len(drawn) and reading.settle(_of_top(top, rest, facts, reading)):
            marks.append(top)
    reading.inferences += [
        f"{code} marks pixels to ignore: they count neither in training nor in scores.{_unless_a_class(code)}"
        for code in marks
    ]
    return ignored + marks


def ignored_by_name(
    config: DataConfig,
    classes: list[LabelClass],
    among: list[LabelClass],
    chosen: list[int],
    drawn: list[int],
    reading: Reading,
) -> list[int]:
    """Finds the classes `among` these whose names say to ignore them. `chosen` are the codes in data.ignore_value."""
    void = [item for item in classes if VOID_NAME.fullmatch(item.name)]
    if len(classes) - len(void) == 1 == len(void):  # ignoring it would leave nothing to tell apart
        return []
    has_background = any(BACKGROUND_NAME.fullmatch(item.name) for item in classes)
    ignored: list[int] = []
    top = [255] if 255 in drawn and all(255 not in item.codes for item in classes) else []  # it stays ignored
    for item in (item for item in void if item in among):
        met = not set(item.codes).isdisjoint(drawn)
        # Beside a background, `void` is not the rest of the picture. In solder and in welds it is a defect.
        doubtful = item.name.casefold() == "void" and has_background and 255 not in item.codes
        question = Question(
            f"The class {item.name} could be a kind of defect, or could mark pixels that nobody labelled.",
            {
                "If it is a class": f"data.ignore_value={255 if top else 'none'}",
                "To ignore its pixels": f"data.ignore_value={f'[{item.name}, 255]' if top else item.name}",
            },
        )
        answered = doubtful and config.ignore_value is not None
        shown = f"Pixels labelled {item.name} are ignored.{_unless_a_class(item.codes[0])}" if met else ""
        if reading.settle(
            Claim(Authority.SETTING, item.codes[0] in chosen if answered else None),
            Claim(Authority.GUESS, True, shown, question if doubtful and met else None),
        ):
            ignored += item.codes
    return ignored


def _by_nodata_tag(code: int, listed: set[int], drawn: list[int], histogram: ValueHistogram) -> Claim[bool]:
    """Decides whether the nodata value is ignored. Map tools also tag a real background so, to show it transparent."""
    tagged = f"The masks' files tag the value {codes.show(code)} as nodata"
    if code >= 0 and (code in listed or len(drawn) < 3):
        reason = "the class table names it" if code in listed else "only one other value is left"
        shown = f"{tagged}. It is read as a class, since {reason}. " + offer(
            "To ignore it", f"data.ignore_value={code}"
        )
        return Claim(Authority.DECLARATION, False, shown)
    question = Question(
        f"{tagged}. It may mark what was not surveyed, but map tools also tag a real background so.",
        {"If it is not labelled": "data.ignore_value=0", "If it is the background": "data.ignore_value=none"},
    )
    like_background = code == 0 and 3 * histogram.counts[code].pixels > histogram.pixels
    return Claim(
        Authority.DECLARATION,
        True,
        f"{tagged}, so it is ignored.{_unless_a_class(code)}",
        question if like_background else None,
    )


def _of_top(top: int, rest: list[int], facts: list[Facts], reading: Reading) -> Claim[bool]:
    """Decides about 255. It is ignored after a run of small indices; among values that are spread out, it is a
    class."""
    if len(rest) < 2:
        return Claim(Authority.CONVENTION, False)
    dense = rest[-1] < 3 * len(rest) or reading.histogram.by_index
    evenly_spread = len(rest) > 2 and len(set(np.diff(rest))) == 1
    answers = {
        f"If {top} marks pixels to ignore": f"data.ignore_value={top}",
        f"If {top} is a class of its own": "data.ignore_value=none",
    }
    if rest == [0, 1] and not any({1, top} <= set(item.codes(reading.histogram.by_index)) for item in facts):
        answers = {f"If 1 and {top} are the same class": "data.binary=true"} | answers
        return Claim(
            Authority.GUESS, dense, loss=Question(f"Some masks hold 0 and 1, and others 0 and {top}.", answers)
        )
    if not dense and not evenly_spread and rest[-1] <= 32:
        finding = f"The masks hold {codes.show_some([*rest, top])}, and {top} could be a class or mark ignored pixels."
        return Claim(Authority.GUESS, dense, loss=Question(finding, answers))
    return Claim(Authority.CONVENTION, dense)
