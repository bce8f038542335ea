"""What each mask value means, how a raw mask becomes class indices, and how several sources share one class list."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.masks import RawMask
from maskline.modules.data.description import ClassInfo
from maskline.modules.data.labels import value_counts
from maskline.modules.data.labels.value_counts import ValueHistogram
from maskline.modules.data.limits import MAX_CLASSES
from maskline.modules.data.problems import Decisions
from maskline.modules.errors import InputError

IGNORE = 255  # the class index of pixels that count nowhere
UNKNOWN = -1


@dataclass(frozen=True)
class LabelClass:
    name: str
    codes: tuple[int, ...]  # predictions are written in the first
    named: bool = True  # False where the name is one that Maskline made up


@dataclass(frozen=True)
class Labels:
    classes: tuple[LabelClass, ...]
    ignored: tuple[int, ...] = ()
    background: int = 0  # a position in `classes`
    # What becomes of any other code.
    others: Literal["error", "nearest", "ignore", "foreground", "background"] = "error"
    blended: bool = False
    by_index: bool = False
    numbered: bool = False  # each value is an object
    coloured: bool = False
    palette: dict[int, int] = field(default_factory=dict)

    def indices_of(self, found: list[int]) -> np.ndarray:
        """Gives the class index of each code, or IGNORE, or UNKNOWN."""
        known = {code: index for index, item in enumerate(self.classes) for code in item.codes}
        known |= dict.fromkeys(self.ignored, IGNORE)
        fallbacks = {"ignore": IGNORE, "foreground": 1 - self.background, "background": self.background}
        fallback = fallbacks.get(self.others, UNKNOWN)
        indices = np.array([known.get(code, fallback) for code in found], np.int16)
        if self.others == "nearest" and (indices == UNKNOWN).any():
            targets = sorted(known)
            indices = np.array([known[code] for code in targets], np.int16)[value_counts.nearest(found, targets)]
        return indices

    def apply(self, mask: RawMask) -> np.ndarray:  # [height, width] int16
        values = mask.values
        if values.dtype == np.uint8:
            use_palette = mask.palette is not None and not self.by_index
            return self.indices_of(mask.palette.tolist() if use_palette else list(range(256))).take(values)  # type: ignore
        found = np.unique(values)
        return self.indices_of(found.tolist())[np.searchsorted(found, values)]


@dataclass
class Reading(Decisions):
    """The labels, and what was decided on the way."""

    labels: Labels
    histogram: ValueHistogram


@dataclass
class ClassList:
    infos: tuple[ClassInfo, ...] = ()
    background: int = 0
    ignored_values: tuple[codes.MaskValue, ...] = ()
    positions: dict[int, list[int]] = field(default_factory=dict)  # by source, of each of its classes

    @classmethod
    def merging(cls, by_source: dict[int, Labels]) -> "ClassList":
        sources = sorted(by_source, key=lambda source: not by_source[source].classes[-1].named)
        first = by_source[sources[0]]
        infos: list[ClassInfo] = []
        positions = {}
        for source in sources:
            labels = by_source[source]
            source_infos = [_info(labels, index) for index in range(len(labels.classes))]
            matches = match_classes(source_infos, infos)
            if infos and matches[labels.background] is None and not source_infos[labels.background].named:
                matches[labels.background] = first.background
            for index, info in enumerate(source_infos):
                if matches[index] is None:
                    matches[index] = len(infos)
                    infos.append(info)
            positions[source] = [match for match in matches if match is not None]
        if len(infos) > MAX_CLASSES:
            raise InputError(
                f"The sources have {len(infos)} classes together, past the limit of {MAX_CLASSES}.\n"
                "Merge classes with data.classes."
            )
        values = [info.value for info in infos]
        if len(set(values)) < len(values) or len({type(value) for value in values}) > 1:
            # The sources' values clash, so predictions are written as positions in the list.
            infos = [ClassInfo(name=info.name, value=at, named=info.named) for at, info in enumerate(infos)]
        ignored = tuple(_value(code, first) for code in first.ignored)
        return cls(tuple(infos), first.background, ignored, positions)

    def following(self, live: Sequence[ClassInfo], reorder: bool) -> "ClassList":
        """Gives the classes with the live model's value for each class that it knows, and its order: programs rely on
        both."""
        matches = match_classes(self.infos, live)
        if all(match is None for at, match in enumerate(matches) if at != self.background):
            return self
        kept = {"value", "merged_values", "palette_colour"}
        taken = {value for item in live for value in (item.value, *item.merged_values)}
        infos = []
        for info, match in zip(self.infos, matches, strict=True):
            if match is not None and info.value != live[match].value:
                info = info.model_copy(update=live[match].model_dump(include=kept))
            elif match is None and (info.value in taken or type(info.value) is not type(live[0].value)):
                value = _free_value(type(live[0].value), taken | {info.value for info in self.infos})
                info = ClassInfo(name=info.name, value=value, named=info.named)
            taken.add(info.value)
            infos.append(info)

        places = [match if reorder and match is not None else len(live) for match in matches]
        order = sorted(range(len(infos)), key=places.__getitem__)
        positions = {source: [order.index(at) for at in positions] for source, positions in self.positions.items()}
        ignored = tuple(value for value in self.ignored_values if value not in {info.value for info in infos})
        return ClassList(tuple(infos[at] for at in order), order.index(self.background), ignored, positions)

    def lookup(self, source: int) -> np.ndarray:
        """Maps a source's own class indices to the list's."""
        table = np.full(IGNORE + 1, IGNORE, np.uint8)
        table[: len(self.positions[source])] = self.positions[source]
        return table


def match_classes(some: Sequence[ClassInfo], others: Sequence[ClassInfo]) -> list[int | None]:
    """Gives the position in `others` of each class: by name, or by value where Maskline made a name up."""

    def name(info: ClassInfo) -> str:
        return info.name.strip("_").casefold()

    exact = {info.name: index for index, info in enumerate(others)}
    loose = {name(info): index for index, info in enumerate(others)}
    matches = [exact.get(info.name, loose.get(name(info))) for info in some]
    for at, info in enumerate(some):
        for index, other in enumerate(others):
            unnamed = not (info.named and other.named)
            if matches[at] is None and index not in matches and unnamed and info.value == other.value:
                matches[at] = index
    if len(some) == 2 == len(others) and matches.count(None) == 1:  # `foreground` is the one class there is
        at, index = matches.index(None), int(0 in matches)
        matches[at] = None if some[at].named and others[index].named else index
    return matches


def _free_value(kind: type, taken: set[codes.MaskValue]) -> codes.MaskValue:
    values = (number if kind is int else (number % 256, number // 256, 255) for number in itertools.count(1))
    return next(value for value in values if value not in taken)


def _value(code: int, labels: Labels) -> codes.MaskValue:
    return codes.to_rgb(code) if labels.coloured else code


def _info(labels: Labels, index: int) -> ClassInfo:
    item = labels.classes[index]
    colour = labels.palette.get(item.codes[0])
    return ClassInfo(
        name=item.name,
        value=_value(item.codes[0], labels),
        merged_values=tuple(_value(code, labels) for code in item.codes[1:256]),
        palette_colour=None if colour is None else codes.to_rgb(colour),
        named=item.named,
    )
