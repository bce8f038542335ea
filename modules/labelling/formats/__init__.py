"""One module for each form in which suggestions are written. Each has `write` and `HOW`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskline.modules.data.description import ClassInfo
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.overlays import class_colours
from maskline.modules.data.pairing.pairs import BACKGROUND_NAME
from maskline.modules.tasks.decoding import MaskBuilder
from maskline.modules.tasks.regions import Patch, Regions, patches_in

IMAGES_FOLDER = "images"
MARK = "model-labelled"
_MOST_REGIONS = 100  # of one class in one image; more are one shape, as no tool is usable with so many


@dataclass(frozen=True)
class Classes:
    infos: tuple[ClassInfo, ...]
    background: int  # which gets no shapes; IGNORE if there is none
    empty: int = 0  # the class of what is no object

    @classmethod
    def of(cls, infos: tuple[ClassInfo, ...], background: int) -> "Classes":
        """A scene's `sky` may be its background, but a tool would not know that."""
        is_plain = not infos[background].named or BACKGROUND_NAME.fullmatch(infos[background].name)
        return cls(infos, background if is_plain else IGNORE, background)

    @property
    def colours(self) -> dict[str, str]:
        """Of the foreground classes, by name."""
        table = class_colours(len(self.infos) or 1, self.background)
        return {info.name: f"#{bytes(table[at]).hex()}" for at, info in enumerate(self.infos) if at != self.background}


@dataclass
class Suggestion:
    """An image to label, and the model's mask as a start. A format that can't hold it exactly replaces the mask."""

    name: str  # inside IMAGES_FOLDER
    size: tuple[int, int]
    reason: str
    mask: np.ndarray | None  # class indices; None if there is no model yet
    objects: np.ndarray | None = None  # their numbers, if the model keeps them apart

    @classmethod
    def of(cls, drawn: MaskBuilder, background: int, name: str = "", reason: str = "") -> "Suggestion":
        mask, objects = drawn.mask(), drawn.objects()
        if objects is not None:  # each object has one class, and nothing else is marked
            mask = np.full_like(mask, background)
            for patch in drawn.patches():
                mask[patch.box][patch.inside] = patch.index
        return cls(name, (len(mask), mask.shape[1]), reason, mask, objects)

    def patches(self, background: int) -> Iterator[Patch]:
        """Gives each object or region by itself, so that a false one is deleted with one click."""
        if self.mask is None:
            return
        if self.objects is not None:
            yield from patches_in(self.objects, self.mask)
            return
        for index in np.setdiff1d(self.mask, [background]).tolist():
            regions = Regions.of(self.mask == index)
            labels = regions.labels if len(regions.areas) <= _MOST_REGIONS else np.minimum(regions.labels, 1)
            yield from patches_in(labels, self.mask)


def run_lengths(line: np.ndarray) -> list[Any]:
    """Gives the lengths of a line's runs of booleans: outside and inside in turn, starting outside."""
    return np.diff(np.flatnonzero(np.diff(line, prepend=False, append=not line[-1])), prepend=0).tolist()
