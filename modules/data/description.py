"""The facts of a data set that later steps need. Ingest writes it; nothing after reads users' files."""

import math
from collections.abc import Container
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from maskline.modules.config.data import Pages
from maskline.modules.data.decoding.codes import MaskValue

DESCRIPTION_FILE = "dataset.json"
SCALES = tuple(2 ** (-step / 2) for step in range(1, 9))
LEAST_GOOD_PARTS = 5
FLAWS = ("line", "spot")  # the kinds that are drawn on good parts, where no defect is labelled
_SPARSE_SHARE, _SCRIBBLED_SHARE = 0.1, 0.3  # of the pixels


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


class ClassShape(Stored):
    """Of a class in the training masks."""

    images: int
    thin: float  # pixels across; in a fifth of its images it is thinner
    thick: float  # and in a fifth it is thicker
    top_share: float  # of its pixels, in the image's upper half
    left_share: float
    kept: tuple[float, ...] = ()  # its IoU after the masks are shrunk to each of SCALES, and enlarged again
    small_area: int | None = None  # in pixels; about a tenth of its regions are smaller


class UsualRange(Stored):
    low: float
    typical: float
    high: float

    def place_of(self, value: float) -> float:
        """Gives 0 at the typical value, -1 at the low end and 1 at the high one."""
        return (value - self.typical) / abs((self.high if value > self.typical else self.low) - self.typical)


class Slicing(Stored):
    """How a stack becomes the images that a network takes."""

    axis: str = "Z"  # across which it is cut
    channels: int  # of one slice
    offsets: tuple[int, ...] = (0,)  # of the slices that make up an image, the slice itself first
    spacing: tuple[float, ...] | None = None  # depth, height and width of a voxel in mm, to which others are resampled
    values: Literal["stored", "normalised", "hounsfield"] = "stored"  # the last two as signed 16-bit numbers
    pages: Pages | None = None  # data.pages
    has_depth: bool = True  # False for time points of flat images
    is_oriented: bool = False  # the files state where the subject's left and front are

    @property
    def is_plain(self) -> bool:
        """Whether a slice is taken as an ordinary image is."""
        return self.offsets == (0,) and self.values == "stored"


class Description(Stored):
    digest: str  # of every pair's pixels, labels and split
    task: str = (
        "classes"  # what is learned from the records: that, `objects`, or `anomalies` if they show only good parts
    )
    classes: tuple[ClassInfo, ...]
    background: int
    ignored_values: tuple[MaskValue, ...]
    class_pixels: dict[str, tuple[int, ...]]  # by split
    class_images: dict[str, tuple[int, ...]] = {}  # by split: how many images have each class
    clean_images: dict[str, int] = {}  # by split: how many have only background
    has_large_defects: bool = False  # the foreground is not rare, but the user has named the good parts
    ignored_pixels: int
    labelled_share: dict[str, float] = {}  # by split: of the pixels, apart from nodata
    splits: dict[str, int]
    channels: int
    dtype: str
    median_size: tuple[int, int]  # height, width
    smallest_size: tuple[int, int]
    largest_size: tuple[int, int]
    mixed_orientation: bool = False  # many images are portrait, and many are landscape
    source_weights: tuple[float, ...] = ()  # empty: every training pair is as likely as any other
    skipped: tuple[SkippedPair, ...] = ()
    slice_keys: tuple[str, ...] = ()  # those that divide the test images
    # The commonest training class at each cell of a square grid laid over the image.
    blind_prediction: tuple[tuple[int, ...], ...] = ()
    shapes: tuple[ClassShape, ...] = ()  # like the above, known only after Ingest
    appearance: dict[str, UsualRange] = {}  # of the training and validation images; also known only then
    object_diameters: tuple[float, float, float] | None = None  # in training: a small, a typical and a large one
    unlabelled: int = 0  # images that a teacher may label
    slicing: Slicing | None = None  # only if the data has stacks
    stacks: dict[str, int] = {}  # by split

    @property
    def has_volumes(self) -> bool:
        return bool(self.slicing and self.slicing.has_depth)

    @property
    def has_neighbours(self) -> bool:
        return bool(self.slicing and len(self.slicing.offsets) > 1)

    @property
    def own_channels(self) -> int:
        """The channels of an image, without those of its neighbours."""
        return self.slicing.channels if self.slicing and self.has_neighbours else self.channels

    @property
    def has_objects(self) -> bool:
        return self.task == "objects"

    @property
    def mask_planes(self) -> int:
        """The bytes of one pixel's label."""
        return 4 if self.has_objects else 1

    @property
    def foreground_share(self) -> float:
        pixels = self.class_pixels["train"]
        return 1 - pixels[self.background] / max(1, sum(pixels))

    @property
    def is_sparse(self) -> bool:
        """Whether the foreground is things to be found, such as defects, and not the parts of a scene."""
        return self.has_large_defects or self.foreground_share < _SPARSE_SHARE

    @property
    def good_parts(self) -> int:
        """How many clean images there are outside `test`."""
        return sum(count for split, count in self.clean_images.items() if split != "test")

    @property
    def defective_parts(self) -> int:
        """How many other images there are outside `test`."""
        return self.splits["train"] + self.splits["validation"] - self.good_parts

    @property
    def is_inspection(self) -> bool:
        """Whether each image is a part to flag or to pass, and there are enough good parts to set a limit by."""
        return (
            self.is_sparse
            and self.good_parts >= LEAST_GOOD_PARTS
            and (self.task == "anomalies" or not self.has_volumes)
        )

    def is_scribbled(self, split: str) -> bool:
        """Says whether its masks are strokes, with most pixels left unlabelled."""
        return self.labelled_share.get(split, 1) < _SCRIBBLED_SHARE

    @property
    def rarest_class(self) -> tuple[str, float]:
        """Of the foreground classes in `train`, with its share of the pixels."""
        pixels = self.class_pixels["train"]
        present = [index for index, count in enumerate(pixels) if count and index != self.background]
        rarest = min(present, key=pixels.__getitem__, default=self.background)
        return self.class_names[rarest], pixels[rarest] / max(1, sum(pixels))

    @property
    def thin_class(self) -> tuple[str, float]:
        """The class that decides the resolution, and its width. Of things to be found, none may be lost, so it is the
        thinnest. A scene always has some part that is very thin, so there it is the median foreground class."""
        shapes = [(name, shape) for name, shape in zip(self.class_names, self.shapes, strict=False) if shape.images]
        widths = sorted((shape.thin, name) for name, shape in shapes if name != self.class_names[self.background])
        if not widths:
            return self.class_names[-1], min(self.median_size)
        width, name = widths[0 if self.is_sparse else (len(widths) - 1) // 2]
        return name, width

    def small_area(self, names: Container[str]) -> float:
        """Gives the area of a small training region of these classes, or infinity if none is known."""
        shapes = (shape for name, shape in zip(self.class_names, self.shapes, strict=False) if name in names)
        return min((shape.small_area for shape in shapes if shape.small_area), default=math.inf)

    @property
    def bit_depth(self) -> int:
        return 8 * np.dtype(self.dtype).itemsize

    @property
    def pixels(self) -> list[int]:
        """Of each class, over all splits."""
        return [sum(counts) for counts in zip(*self.class_pixels.values(), strict=True)]

    @property
    def is_foreground(self) -> list[bool]:
        return [index != self.background for index in range(len(self.classes))]

    @property
    def foreground_names(self) -> list[str]:
        return [item.name for index, item in enumerate(self.classes) if index != self.background]

    @property
    def class_names(self) -> list[str]:
        return [item.name for item in self.classes]
