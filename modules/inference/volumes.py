"""Predicts a stack slice by slice, and joins what is found into regions that have a volume."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.decoding.stacks import PAGE_AXES, UNNAMED, Stack, why_not_aligned
from maskline.modules.data.decoding.volumes import Volume
from maskline.modules.data.description import Slicing
from maskline.modules.environment import in_threads
from maskline.modules.exports.card import Card
from maskline.modules.inference.predictor import at_original_size, logits_of
from maskline.modules.inference.runtimes import Segmenter
from maskline.modules.inference.scenes import Scene
from maskline.modules.tasks import task_of
from maskline.modules.tasks.decoding import Judgement
from maskline.modules.tasks.solids import Solid, SolidTracker, pieces_of


@dataclass(frozen=True)
class VolumePrediction:
    """Its arrays have the axes that tifffile or nibabel give the file, without those of the channels."""

    mask: NDArray[np.uint8]  # positions in class_names
    class_names: tuple[str, ...]
    regions: list[Solid]  # the largest first
    score: float  # that of the highest slice
    objects: NDArray[np.int32] | None = None  # 0, or an object's id. Only a model of objects has it.

    @property
    def count(self) -> int:
        return len(self.regions)

    @property
    def verdict(self) -> Literal["flagged", "clean"]:
        return "flagged" if self.regions else "clean"


def volumes_in(stacks: Sequence[Stack], card: Card) -> list[Volume]:
    """Gives each time point. `stacks` are the files of its channels."""
    slicing, first = slicing_of(card), stacks[0]
    if first.is_nifti:
        is_channels = first.size_of(UNNAMED) * len(stacks) == slicing.channels
        stacks = [stack.named("C" if is_channels else "T") for stack in stacks]
    elif UNNAMED in first.axes and slicing.pages:
        stacks = [stack.named(PAGE_AXES[slicing.pages]) for stack in stacks]
    elif UNNAMED in first.axes:
        raise UnreadableError(
            f"has {first.size_of(UNNAMED):,} pages, and does not say what they are; "
            "set data.pages to depth, time or channels"
        )
    if reason := next(filter(None, (why_not_aligned(stacks[0], other) for other in stacks[1:])), None):
        raise UnreadableError(f"does not fit the files that hold its other channels: {reason}")
    axis = slicing.axis if first.is_nifti else "Z"
    volumes = [Volume(tuple(stacks), time, axis) for time in range(stacks[0].size_of("T"))]
    if not slicing.is_plain and volumes[0].channels != slicing.channels:
        raise UnreadableError(f"has {volumes[0].channels} channels, but {slicing.channels} are needed")
    if len(slicing.offsets) > 1 and volumes[0].shape[0] == 1:
        raise UnreadableError("has no depth, but the model has learned from volumes, and looks at neighbouring slices")
    return volumes


def slicing_of(card: Card) -> Slicing:
    return card.slicing or Slicing(channels=card.channels)


@dataclass
class Segmentation:
    """A stack's result. Its voxels are in temporary files, in the order of the input's."""

    volumes: list[Volume]
    card: Card
    folder: Path
    solids: list[Solid] = field(default_factory=list)
    score: float = -math.inf
    ids: list[np.ndarray] = field(default_factory=list)  # by time: the id of each piece, and 0 for none

    @property
    def grid(self) -> Stack:
        """The input without its channels."""
        stack = self.volumes[0].stacks[0]
        kept = [at for at, axis in enumerate(stack.axes) if axis not in "CS"]
        return replace(stack, axes="".join(stack.axes[at] for at in kept), shape=tuple(stack.shape[at] for at in kept))

    @property
    def judgement(self) -> Judgement:
        return Judgement(self.score, len(self.solids))

    def stored(self, kind: Literal["mask", "pieces"], mode: Literal["r", "r+", "w+"] = "r") -> np.ndarray:
        return np.memmap(self.folder / kind, np.uint8 if kind == "mask" else np.int32, mode, shape=self.grid.shape)

    def slice_in(self, stored: np.ndarray, volume: Volume, index: int) -> np.ndarray:  # -> a view of [height, width]
        return self.grid.arranged(stored, volume.order)[volume.time, index, ..., 0, 0]

    def pages(self, kind: Literal["mask", "pieces"], axes: str | None = None) -> Iterator[np.ndarray]:
        """Gives class indices or ids, by the last two of these axes, which are by default the input's."""
        grid = self.grid
        order = [grid.axes.index(axis) for axis in axes or grid.axes]
        for place in np.ndindex(*(grid.shape[at] for at in order[:-2])):
            page, time = np.array(self.stored(kind).transpose(order)[place]), (axes or grid.axes).find("T")
            yield page if kind == "mask" else self.ids[place[time] if time >= 0 else 0][page]

    def prediction(self) -> VolumePrediction:
        def whole(kind: Literal["mask", "pieces"]) -> np.ndarray:
            voxels = np.stack(list(self.pages(kind))).reshape(self.grid.shape)
            return voxels.T if self.grid.is_nifti else voxels

        objects = whole("pieces") if self.card.objects else None
        return VolumePrediction(whole("mask"), self.card.class_names, self.solids, self.score, objects)


@contextmanager
def segmented(
    model: Segmenter, volumes: list[Volume], threads: int = 1, show: Callable[[float], None] = lambda _: None
) -> Iterator[Segmentation]:
    """Predicts every slice. `show` is told the share that is done."""
    with tempfile.TemporaryDirectory() as folder:
        unpacked = tuple(stack.unpacked_in(Path(folder, str(at))) for at, stack in enumerate(volumes[0].stacks))
        result = Segmentation([replace(volume, stacks=unpacked) for volume in volumes], model.card, Path(folder))
        result.stored("mask", "w+")
        if model.card.objects:
            result.stored("pieces", "w+")
        for volume in result.volumes:
            _add_volume(result, model, volume, threads, show)
        yield result


def _add_volume(
    result: Segmentation, model: Segmenter, volume: Volume, threads: int, show: Callable[[float], None]
) -> None:
    card, (depth, height, width) = model.card, volume.shape
    slicing, tracker = slicing_of(card), SolidTracker(keeps_apart=bool(card.objects))

    def predict(index: int) -> tuple:
        scene, drawing = Scene.of(volume.image(index, slicing), card), task_of(card).decoder(card, True)
        for logits in at_original_size(logits_of(model, scene), scene.size, (height, width)):
            drawing.add(logits)
        numbers, mask = np.concatenate(list(drawing.numbers())), drawing.mask()
        return mask, numbers, pieces_of(numbers, mask, drawing.confidences(), volume.stored([index])[0]), drawing.score

    for index, (mask, numbers, pieces, score) in enumerate(in_threads(predict, range(depth), threads)):
        numbers, result.score = tracker.add(numbers, pieces), max(result.score, score.value)
        result.slice_in(result.stored("mask", "r+"), volume, index)[...] = mask
        if card.objects:
            result.slice_in(result.stored("pieces", "r+"), volume, index)[...] = numbers
        show((volume.time * depth + index + 1) / (len(result.volumes) * depth))
    solids, ids = tracker.solids(card.class_names, volume, len(result.solids))
    result.solids += solids
    result.ids.append(ids)


def busiest_slice(result: Segmentation) -> tuple[Raster, np.ndarray]:
    """Gives the slice in which most is marked, or else the middle one, and its mask."""
    solid = max(result.solids, key=lambda found: found.volume, default=None)
    volume = result.volumes[solid.time if solid else 0]
    places = range(volume.shape[0])
    marked = [
        np.count_nonzero(result.slice_in(result.stored("mask"), volume, at) != result.card.background) for at in places
    ]
    index = int(np.argmax(marked)) if solid else len(places) // 2
    return Raster(volume.stored([index])[0]), np.array(result.slice_in(result.stored("mask"), volume, index))
