"""What each mask value means, and how a raw mask becomes class indices."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from maskline.modules.data.authority import Decisions
from maskline.modules.data.decoding.masks import RawMask
from maskline.modules.data.labels import value_counts
from maskline.modules.data.labels.value_counts import ValueHistogram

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
    coloured: bool = False
    palette: dict[int, int] = field(default_factory=dict)

    def indices_of(self, found: list[int]) -> np.ndarray:
        """The class index of each code, or IGNORE, or UNKNOWN."""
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
