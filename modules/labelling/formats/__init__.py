"""One module for each form in which suggestions are written. Each has `write` and `HOW`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from maskline.modules.data.description import ClassInfo
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.overlays import class_colours
from maskline.modules.data.pairing.pairs import BACKGROUND_NAME
from maskline.modules.tasks.regions import Regions

IMAGES_FOLDER = "images"
MARK = "model-labelled"
_MOST_REGIONS = 100  # of one class in one image; more are one shape, as no tool is usable with so many


@dataclass(frozen=True)
class Classes:
    infos: tuple[ClassInfo, ...]
    background: int  # which gets no shapes; IGNORE if there is none

    @classmethod
    def of(cls, infos: tuple[ClassInfo, ...], background: int) -> "Classes":
        """A scene's `sky` may be its background, but a tool would not know that."""
        is_plain = not infos[background].named or BACKGROUND_NAME.fullmatch(infos[background].name)
        return cls(infos, background if is_plain else IGNORE)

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


@dataclass(frozen=True)
class Patch:
    index: int  # of its class
    top: int
    left: int
    inside: np.ndarray  # [rows, columns] bool

    def in_image(self, size: tuple[int, ...]) -> np.ndarray:
        whole = np.zeros(size, bool)
        whole[self.top : self.top + len(self.inside), self.left : self.left + self.inside.shape[1]] = self.inside
        return whole


def patches_of(mask: np.ndarray | None, background: int) -> Iterator[Patch]:
    """Gives each region by itself, so that a false one is deleted with one click."""
    for index in np.unique(mask).tolist() if mask is not None else ():
        if index != background:
            regions = Regions.of(mask == index)
            labels = regions.labels if len(regions.areas) <= _MOST_REGIONS else np.minimum(regions.labels, 1)
            for number, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1):
                yield Patch(index, rows.start, columns.start, labels[rows, columns] == number)


def run_lengths(line: np.ndarray) -> list[Any]:
    """Gives the lengths of a line's runs of booleans: outside and inside in turn, starting outside."""
    return np.diff(np.flatnonzero(np.diff(line, prepend=False, append=not line[-1])), prepend=0).tolist()
