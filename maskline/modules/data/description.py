"""The facts of a data set that later steps need. Ingest writes it; nothing after reads users' files."""

import numpy as np
from pydantic import BaseModel, ConfigDict

from maskline.modules.data.codes import MaskValue

DESCRIPTION_FILE = "dataset.json"


class Stored(BaseModel):
    """Fields that a later release adds must have defaults, so that what is stored still opens."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class ClassInfo(Stored):
    name: str
    value: MaskValue  # what predictions are written in
    merged_values: tuple[MaskValue, ...] = ()
    palette_colour: tuple[int, int, int] | None = None
    named: bool = True  # False where Maskline made the name up


class SkippedPair(Stored):
    file: str
    reason: str


class Description(Stored):
    digest: str  # of every pair's pixels, labels and split
    classes: tuple[ClassInfo, ...]
    background: int
    ignored_values: tuple[MaskValue, ...]
    class_pixels: dict[str, tuple[int, ...]]  # by split
    ignored_pixels: int
    splits: dict[str, int]
    channels: int
    dtype: str
    median_size: tuple[int, int]  # height, width
    smallest_size: tuple[int, int]
    largest_size: tuple[int, int]
    source_weights: tuple[float, ...] = ()  # empty: every training pair is as likely as any other
    skipped: tuple[SkippedPair, ...] = ()
    # The commonest training class at each cell of a square grid laid over the image.
    blind_prediction: tuple[tuple[int, ...], ...] = ()

    @property
    def bit_depth(self) -> int:
        return 8 * np.dtype(self.dtype).itemsize

    @property
    def pixels(self) -> list[int]:
        """Of each class, over all splits."""
        return [sum(counts) for counts in zip(*self.class_pixels.values(), strict=True)]

    @property
    def class_names(self) -> list[str]:
        return [item.name for item in self.classes]
