"""Turns the network's maps into objects, band by band.

Each foreground pixel follows the flow uphill, to where it ends. Pixels whose paths end together are one object.
So are those whose paths end in one core, which is a connected region of deep pixels.
An object is kept only if the flow fits its outline.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage, special

from maskline.modules.exports.card import Card
from maskline.modules.tasks.decoding import Judgement, MaskBuilder, softmax
from maskline.modules.tasks.regions import Patch

_STEP = 1.5  # pixels; rounded, it reaches each of the eight neighbours
_DOUBLINGS = 10  # so a path may have 1,024 steps
_SQUARE = np.ones((3, 3), bool)
_PIXELS_AT_ONCE, _TALLEST = 2**22, 2048  # rows; a taller object is cut


def flow_ends(inside: np.ndarray, flow: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the flat positions of the pixels `inside`, and for each the place among them where its path ends.

    `flow` is [2, height, width]. Each round doubles the steps that are taken, so few rounds are needed.
    """
    places, (height, width) = np.flatnonzero(inside).astype(np.int32), inside.shape
    down, right = (plane.ravel()[places].astype(np.float32) for plane in flow)
    scale, (rows, columns) = _STEP / np.maximum(np.hypot(down, right), 1e-6), np.divmod(places, width)
    rows = np.clip(rows + np.rint(down * scale).astype(np.int32), 0, height - 1)
    columns = np.clip(columns + np.rint(right * scale).astype(np.int32), 0, width - 1)
    own, ranks = np.arange(len(places), dtype=np.int32), np.full(inside.size, -1, np.int32)
    ranks[places] = own
    ends = ranks[rows * width + columns]
    ends = np.where(ends < 0, own, ends)  # no path leaves the foreground
    for _ in range(_DOUBLINGS):
        ends = ends[ends]
    return places, ends


def split_objects(paths: tuple[np.ndarray, np.ndarray], depth: np.ndarray, core: float) -> np.ndarray:
    """Numbers the objects, with gaps. `paths` are from `flow_ends`, and `depth` is [height, width]."""
    places, ends = paths
    seeds, numbers = np.zeros(depth.shape, bool), np.zeros(depth.shape, np.int32)
    seeds.ravel()[places[ends]] = True
    seeds[1:] |= seeds[:-1]  # a path may end by hopping to and fro over a pixel
    seeds[:, 1:] |= seeds[:, :-1]
    seeds.ravel()[places] |= depth.ravel()[places] >= core
    numbers.ravel()[places] = ndimage.label(seeds, _SQUARE)[0].ravel()[places[ends]]
    return numbers


def agreement_of(number: int, box: tuple[slice, slice], numbers: np.ndarray, flow: np.ndarray) -> float:
    """Says how well the predicted flow fits the one that this object's outline implies: 1 fully, and 0 not at all.

    In a speck, or in a piece that was broken off an object, the flow leads elsewhere.
    """
    around = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box)
    inside = numbers[around] == number
    if inside.all():  # it has no outline
        return 0.0
    distances = ndimage.distance_transform_edt(inside)
    down, right = (ndimage.sobel(distances, axis, mode="nearest")[inside] for axis in (0, 1))
    products = down * flow[0][around][inside] + right * flow[1][around][inside]
    return float(np.mean(products / (np.hypot(down, right) + 1)))


@dataclass(frozen=True)
class _Found:
    patch: Patch
    area: int
    confidence: float


class ObjectBuilder(MaskBuilder):
    """One image's mask and objects. It holds the maps only of those rows that an unfinished object reaches into."""

    def __init__(self, card: Card, with_regions: bool = False) -> None:
        super().__init__(card)
        assert card.objects
        self._thresholds, self._with_confidence = card.objects, with_regions
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []  # bands of the mask, and of the maps and confidence
        self._top = self._new_pixels = 0  # the row at which they start; those that have come since the last decoding
        self._heights: list[int] = []
        self._found: list[_Found] = []

    def add(self, logits: np.ndarray) -> None:
        if self._new_pixels >= _PIXELS_AT_ONCE:
            self._decode(is_last=False)
        logits, maps = np.split(logits, [len(self.card.classes)])
        super().add(logits)
        if self._with_confidence:
            maps = np.concatenate([maps, np.take_along_axis(softmax(logits), self.last_band[None], 0)])
        self._waiting.append((self.last_band, maps))
        self._heights.append(len(self.last_band))
        self._new_pixels += self.last_band.size

    def _decode(self, is_last: bool) -> None:
        """Takes the objects that end above the last rows. The others wait for the next bands."""
        mask, maps = (np.concatenate(bands, axis=-2) for bands in zip(*self._waiting, strict=True))
        self._waiting, depth = [], special.expit(maps[0])
        numbers = split_objects(flow_ends(mask != self.card.background, maps[1:3]), depth, self._thresholds.core)
        first_needed, least_area, least_agreement = len(mask) - 1, self._thresholds.min_area, self._thresholds.agreement
        for number, box in enumerate(ndimage.find_objects(numbers), start=1):
            if box and not is_last and len(mask) - 2 * _STEP < box[0].stop < box[0].start + _TALLEST:
                first_needed = min(first_needed, max(0, box[0].start - 1))
            elif box:
                inside = numbers[box] == number
                if inside.sum() >= least_area and agreement_of(number, box, numbers, maps[1:3]) >= least_agreement:
                    patch = Patch(
                        int(np.bincount(mask[box][inside]).argmax()), self._top + box[0].start, box[1].start, inside
                    )
                    confidence = maps[3][box][inside].mean() if self._with_confidence else 1.0
                    self._found.append(_Found(patch, int(inside.sum()), float(confidence)))
                mask[box][inside] = self.card.background
        self._waiting = [] if is_last else [(mask[first_needed:].copy(), maps[:, first_needed:].copy())]
        self._top, self._new_pixels = self._top + first_needed, 0

    @cached_property
    def _objects(self) -> list[_Found]:
        """The largest first, which is the order of their numbers."""
        self._decode(is_last=True)
        least = [self.card.min_region.get(name, 0) for name in self.card.class_names]
        found = [] if self.is_passed else [item for item in self._found if item.area >= least[item.patch.index]]
        return sorted(found, key=lambda item: (-item.area, item.patch.top, item.patch.left))

    def judgement(self) -> Judgement:
        return Judgement(self.score.value, len(self._objects))

    def numbers(self) -> Iterator[np.ndarray]:
        patches, top = [item.patch for item in self._objects], 0
        starts, ends = np.array([(patch.top, patch.top + len(patch.inside)) for patch in patches]).reshape(-1, 2).T
        for height in self._heights:
            band = np.zeros((height, self.last_band.shape[1]), np.int32)
            for at in np.flatnonzero((starts < top + height) & (ends > top)).tolist():
                patch = patches[at]
                inside = patch.inside[max(0, top - patch.top) : top + height - patch.top]
                band[replace(patch, top=max(0, patch.top - top), inside=inside).box][inside] = at + 1
            top += height
            yield band

    def objects(self) -> np.ndarray:
        return np.concatenate(list(self.numbers()))

    def patches(self) -> Iterator[Patch]:
        return (item.patch for item in self._objects)

    def confidences(self) -> list[float]:
        return [item.confidence for item in self._objects]
