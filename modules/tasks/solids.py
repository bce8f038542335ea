"""Joins the regions of a volume's slices, which are its pieces, into solids, and measures those."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maskline.modules.data.decoding.volumes import Volume
from maskline.modules.tasks.decoding import Region

Pieces = dict[str, np.ndarray]  # columns, with a row for each piece
_LINKED = 0.25  # the IoU from which objects in neighbouring slices are one
# How the columns of a solid's pieces combine. Places are [pieces, 3]: the slice, the row and the column.
_COMBINED: dict[str, np.ufunc] = {
    "class": np.maximum,
    "voxels": np.add,
    "area": np.maximum,
    "confidence": np.add,
    "first": np.minimum,
    "last": np.maximum,
    "centre": np.add,
    "total": np.add,
    "peak": np.maximum,
}


@dataclass(frozen=True, kw_only=True)
class Solid(Region):
    """Its x, y and z are the file's own axes, which NIfTI calls i, j and k. `area` is that of its largest piece."""

    time: int  # from 0
    volume: int  # in voxels
    front: int  # its first place along z, from 0
    depth: int
    centre_z: float
    unit: str | None
    real_volume: float | None


def pieces_of(numbers: np.ndarray, mask: np.ndarray, confidences: Sequence[float], pixels: np.ndarray) -> Pieces:
    """Measures a slice's numbered regions. `pixels` are [height, width, channels]."""
    rows, columns = np.nonzero(numbers)
    order = np.argsort(numbers[rows, columns], kind="stable")
    rows, columns = rows[order], columns[order]
    starts = np.flatnonzero(np.diff(numbers[rows, columns], prepend=0))
    places, values = np.stack([np.zeros_like(rows), rows, columns], 1), pixels[rows, columns].astype(float)
    areas = np.diff(starts, append=len(rows))
    of_pixels = {"first": places, "last": places, "centre": places + 0.5, "total": values, "peak": values}
    classes = [np.bincount(of_piece).argmax() for of_piece in np.split(mask[rows, columns], starts)[1:]]
    return {name: _COMBINED[name].reduceat(column, starts) for name, column in of_pixels.items()} | {
        "class": np.array(classes, int),
        "voxels": areas,
        "area": areas,
        "confidence": areas * np.array(confidences, float),
    }


class SolidTracker:
    """Pieces of one class that overlap in neighbouring slices are one solid.

    With `keeps_apart`, a piece joins at most one in the next slice, so objects that touch stay two.
    """

    def __init__(self, keeps_apart: bool) -> None:
        self._keeps_apart, self._count = keeps_apart, 0
        self._slices: list[Pieces] = []
        self._links = [np.zeros((2, 0), int)]
        self._above: np.ndarray | None = None  # the last slice's numbers

    def add(self, numbers: np.ndarray, pieces: Pieces) -> np.ndarray:
        """Adds the next slice. Gives its pixels the numbers that their pieces have in the whole volume."""
        shift = np.array([len(self._slices), 0, 0])
        pieces = pieces | {name: pieces[name] + shift for name in ("first", "last")}
        pieces["centre"] = pieces["centre"] + shift * pieces["voxels"][:, None]
        if self._above is not None:
            earlier = self._slices[-1]
            upper, lower = self._linked(self._above, numbers, earlier, pieces)
            self._links.append(np.stack([upper + self._count - len(earlier["area"]), lower + self._count]))
        self._slices.append(pieces)
        self._above, first = numbers, self._count
        self._count += len(pieces["area"])
        return np.where(numbers > 0, numbers + first, 0)

    def _linked(self, above: np.ndarray, below: np.ndarray, earlier: Pieces, later: Pieces) -> np.ndarray:
        both, count = (above > 0) & (below > 0), max(1, len(later["area"]))
        codes, shared = np.unique((above[both] - 1).astype(np.int64) * count + below[both] - 1, return_counts=True)
        upper, lower = np.divmod(codes, count)
        is_linked = earlier["class"][upper] == later["class"][lower]
        if self._keeps_apart:
            iou = is_linked * shared / (earlier["area"][upper] + later["area"][lower] - shared)
            best_first = np.argsort(-iou, kind="stable")
            bests = [best_first[np.unique(side[best_first], return_index=True)[1]] for side in (upper, lower)]
            is_linked = (iou >= _LINKED) & np.isin(np.arange(len(iou)), np.intersect1d(bests[0], bests[1]))
        return np.stack([upper[is_linked], lower[is_linked]])

    def solids(self, names: Sequence[str], volume: Volume, before: int) -> tuple[list[Solid], np.ndarray]:
        """Gives the solids, the largest first, and the id for each of `add`'s numbers. The ids follow `before`."""
        from maskline.modules.data.survey.duplicates import connected

        if not self._count:
            return [], np.zeros(1, np.int32)
        owners = connected(self._count, *np.concatenate(self._links, 1))
        order = np.argsort(owners, kind="stable")
        starts = np.flatnonzero(np.diff(owners[order], prepend=-1))
        table = {
            name: combine.reduceat(np.concatenate([pieces[name] for pieces in self._slices])[order], starts)
            for name, combine in _COMBINED.items()
        }
        ranked = np.argsort(-table["voxels"], kind="stable")
        ids = before + 1 + np.argsort(ranked)
        solids = [_solid({name: column[at] for name, column in table.items()}, names, volume, ids[at]) for at in ranked]
        return solids, np.concatenate([[0], ids[owners]]).astype(np.int32)


def _solid(row: Pieces, names: Sequence[str], volume: Volume, number: int) -> Solid:
    stack, voxels = volume.stacks[0], int(row["voxels"])
    spans = {}
    for axis, side, first, last, total in zip(
        volume.order, volume.shape, row["first"], row["last"], row["centre"], strict=True
    ):
        is_reversed, centre = axis in stack.reversed_axes, total / voxels
        start = side - 1 - last if is_reversed else first
        spans[axis] = int(start), int(last - first + 1), round(float(side - centre if is_reversed else centre), 2)
    stored_order = stack.axes[-3:] if stack.is_nifti else "ZYX"
    (front, depth, z), (top, height, y), (left, width, x) = (spans[axis] for axis in stored_order)
    has_size = stack.unit and stack.sides.keys() >= {*"XYZ"} and "Z" in stack.axes
    real = float(f"{voxels * np.prod(list(stack.sides.values())):.6g}") if has_size else None
    means, peaks = ([float(f"{value:.6g}") for value in values] for values in (row["total"] / voxels, row["peak"]))
    return Solid(
        names[int(row["class"])],
        *(int(row["area"]), left, top, width, height, round(float(row["confidence"]) / voxels, 4)),
        *(None, None, None, None),
        id=int(number),
        centre_x=x,
        centre_y=y,
        mean_intensity=means,
        max_intensity=peaks,
        time=volume.time,
        volume=voxels,
        front=front,
        depth=depth,
        centre_z=z,
        unit=stack.unit if has_size else None,
        real_volume=real,
    )
