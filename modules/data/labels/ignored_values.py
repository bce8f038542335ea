"""Works out which mask values mark pixels that count nowhere."""

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.pair_facts import Facts
from maskline.modules.data.labels.mapping import LabelClass, Reading
from maskline.modules.data.labels.named_classes import resolve


def ignored_codes(
    config: DataConfig,
    named: list[LabelClass],
    void: list[LabelClass],
    drawn: list[int],
    facts: list[Facts],
    reading: Reading,
) -> list[int]:
    if config.ignore_value is not None and [text.lower() for text in config.ignore_value] in ([], ["none"]):
        named += void if named else []
        return []
    ignored = [code for item in void for code in item.codes]
    if met := [item.name for item in void if set(item.codes) & set(drawn)]:
        reading.inferences.append(f"Pixels labelled {', '.join(met)} are ignored.")
    if config.ignore_value is not None:
        return ignored + resolve(config.ignore_value, named + void, reading.histogram, "data.ignore_value")

    declared = {codes.parse(text) for item in config.classes for text in item.value}
    listed = {code for item in named for code in item.codes} | set(ignored) | declared
    marks = [code for code in drawn if code < 0 and code not in listed]
    top = drawn[-1] if drawn else 0
    if top in (255, 65535) and top not in listed and not config.binary:
        rest = [code for code in drawn[:-1] if code >= 0]
        if named or declared:
            # The list lacks it. Beside a lone background and two names, it is more likely a mistake.
            unlisted = len(rest) > 1 or len(listed) > 2
            marks += [top] if unlisted and (rest != [0, 1] or _marks_ignored(top, rest, facts, reading)) else []
        elif len(config.classes) != len(drawn) and _marks_ignored(top, rest, facts, reading):
            marks.append(top)
    reading.inferences += [
        f"{code} marks pixels to ignore: they count neither in training nor in scores. "
        "If it is a class, use --set data.ignore_value=none"
        for code in marks
    ]
    return ignored + marks


def _marks_ignored(top: int, rest: list[int], facts: list[Facts], reading: Reading) -> bool:
    """255 is ignored after a run of small indices. Among values spread out to be visible, it is a class."""
    if len(rest) < 2:
        return False
    dense = rest[-1] < 3 * len(rest) or reading.histogram.by_index
    evenly_spread = len(rest) > 2 and len(set(np.diff(rest))) == 1
    if rest == [0, 1] and not any({1, top} <= set(item.codes(reading.histogram.by_index)) for item in facts):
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
                f"The masks hold {codes.show_some([*rest, top])}, and {top} could be a class or mark ignored pixels.",
                f"If {top} marks pixels to ignore, use --set data.ignore_value={top}\n"
                f"If {top} is a class, use --set data.ignore_value=none",
            )
        )
    return dense
