"""Finds and measures the 8-connected regions of a mask, which may come in bands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from skimage import measure, morphology

# What is known of a region, or of a part of one, and how parts combine.
_COMBINED: dict[str, np.ufunc] = {
    "index": np.maximum,
    "area": np.add,
    "left": np.minimum,
    "top": np.minimum,
    "right": np.maximum,
    "bottom": np.maximum,
    "confidence": np.add,
}
Table = dict[str, np.ndarray]

_CHORD = 5  # pixels of a path that count as straight; step by step, a slanted line would be up to 8% too long
_THICKEST = 24  # pixels; thinning takes a pass for each, so a thicker region is measured on a smaller copy


def _combined(parts: Table, owners: np.ndarray) -> Table:
    order = np.argsort(owners, kind="stable")
    firsts = np.flatnonzero(np.diff(owners[order], prepend=-1))
    return {name: _COMBINED[name].reduceat(values[order], firsts) for name, values in parts.items()}


class RegionTracker:
    def __init__(self, background: int, least: Sequence[int] = (0,)) -> None:
        """`least` is each class's smallest region."""
        self._least, self._background, self._rows = np.array(least), background, 0
        self._parts: list[Table] = []  # by band
        self._firsts = [0]  # the number of each band's first part
        self._joins = [np.zeros((2, 0), np.int64)]
        self._edge: tuple[np.ndarray, np.ndarray] | None = None  # the last row's classes and parts

    def add(self, mask: np.ndarray, confidence: np.ndarray | None) -> None:
        found = LabelledRegions(mask)
        rows, columns = np.divmod(found.starts, mask.shape[1])
        runs = {"index": mask[rows, columns], "area": found.lengths}
        if confidence is not None:
            runs |= {"left": columns, "top": self._rows + rows}
            runs |= {"right": columns + found.lengths, "bottom": self._rows + rows + 1}
            runs["confidence"] = np.add.reduceat(confidence.ravel(), found.starts, dtype=np.float64)

        def edge(row: int) -> tuple[np.ndarray, np.ndarray]:
            return mask[row], self._firsts[-1] + np.repeat(found.region_of_run[rows == row], found.lengths[rows == row])

        if self._edge:
            self._join(self._edge, edge(0))
        self._edge = edge(len(mask) - 1)
        self._parts.append(_combined(runs, found.region_of_run))
        self._firsts.append(self._firsts[-1] + len(found.areas))
        self._rows += len(mask)

    def _join(self, above: tuple[np.ndarray, np.ndarray], below: tuple[np.ndarray, np.ndarray]) -> None:
        everywhere, not_first, not_last = slice(None), slice(1, None), slice(None, -1)
        for upper, lower in ((everywhere, everywhere), (not_first, not_last), (not_last, not_first)):
            same = above[0][upper] == below[0][lower]
            pairs = np.stack([above[1][upper][same], below[1][lower][same]])
            self._joins.append(pairs[:, np.diff(pairs, prepend=-1).any(0)])

    @cached_property
    def _whole(self) -> tuple[Table, np.ndarray, np.ndarray]:
        """The regions, whether each is too small, and the region of each part."""
        count, joins = self._firsts[-1], np.concatenate(self._joins, 1)
        graph = sparse.coo_matrix((np.ones(joins.shape[1], bool), tuple(joins)), (count, count))
        owners = csgraph.connected_components(graph, directed=False)[1]
        regions = _combined(
            {key: np.concatenate([part[key] for part in self._parts]) for key in self._parts[0]}, owners
        )
        return regions, regions["area"] < self._least.take(regions["index"], mode="clip"), owners

    def without_small_regions(self, band: int, mask: np.ndarray) -> np.ndarray:
        _, small, owners = self._whole
        small = small[owners[self._firsts[band] : self._firsts[band + 1]]]
        if not small.any():
            return mask
        found = LabelledRegions(mask)
        classes = np.where(small, np.uint8(self._background), found.classes)
        return found.painted(classes).reshape(mask.shape)

    def count(self) -> int:
        regions, small, _ = self._whole
        return int(np.count_nonzero(~small & (regions["index"] != self._background)))

    def kept(self) -> list[tuple]:
        """Gives the foreground's regions, the largest first: index, area, left, top, right, bottom and mean
        confidence."""
        regions = self._whole[0]
        regions = regions | {"confidence": regions["confidence"] / regions["area"]}
        return list(zip(*(regions[name][self._order].tolist() for name in _COMBINED), strict=True))

    @cached_property
    def _order(self) -> np.ndarray:
        regions, small, _ = self._whole
        order = np.lexsort((regions["left"], regions["top"], -regions["area"]))
        return order[~small[order] & (regions["index"][order] != self._background)]

    @cached_property
    def _numbers(self) -> np.ndarray:  # [regions]
        numbers = np.zeros(len(self._whole[1]), np.int32)
        numbers[self._order] = 1 + np.arange(len(self._order))
        return numbers

    def numbered(self, band: int, mask: np.ndarray) -> np.ndarray:
        """Gives each pixel its region's place in `kept`, from 1. `mask` is the band as it was added."""
        found, numbers = (
            LabelledRegions(mask),
            self._numbers[self._whole[2][self._firsts[band] : self._firsts[band + 1]]],
        )
        return found.painted(numbers).reshape(mask.shape)


class LabelledRegions:
    """The regions of all classes at once. It joins runs of equal pixels, which is ten times as quick as labelling."""

    def __init__(self, mask: np.ndarray) -> None:
        self._line, width = mask.ravel(), mask.shape[1]
        begins = np.concatenate([[True], self._line[1:] != self._line[:-1]])
        begins[::width] = True
        self.starts = starts = np.flatnonzero(begins)
        # Where two runs touch, the one that starts later has the other above or below its start, or just before.
        places = starts[:, None] + np.array([-width, width, -width - 1, width - 1])  # [runs, 4]
        inside = (places >= 0) & (places < mask.size)
        inside[starts % width == 0, 2:] = False
        runs, sides = np.nonzero(inside & (self._line.take(places, mode="clip") == self._line[starts, None]))
        others = np.searchsorted(starts, places[runs, sides], "right") - 1
        joins = sparse.coo_matrix((np.ones(len(runs), bool), (runs, others)), (len(starts),) * 2)
        count, self.region_of_run = csgraph.connected_components(joins, directed=False)
        self.lengths = np.diff(starts, append=mask.size)
        self.areas = np.bincount(self.region_of_run, self.lengths)  # [regions]
        self.classes = np.zeros(count, mask.dtype)
        self.classes[self.region_of_run] = self._line[starts]

    def painted(self, values: np.ndarray) -> np.ndarray:  # [regions] -> [pixels]
        return np.repeat(values[self.region_of_run], self.lengths)

    def stretches(self, other: "LabelledRegions") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives our region, the other's and the length, for each stretch of a row in which neither mask changes."""
        starts = np.union1d(self.starts, other.starts)
        ours, theirs = (side.region_of_run[np.searchsorted(side.starts, starts, "right") - 1] for side in (self, other))
        return ours, theirs, np.diff(starts, append=self._line.size)

    def overlaps(self, other: "LabelledRegions") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return summed_pairs(*self.stretches(other))

    def hits_by_run(self, predicted: np.ndarray) -> np.ndarray:  # class indices -> [runs] pixels
        return np.add.reduceat(predicted.ravel() == self._line, self.starts, dtype=np.int32)

    def hits(self, predicted: np.ndarray) -> np.ndarray:  # class indices -> [regions] pixels
        return np.bincount(self.region_of_run, self.hits_by_run(predicted))


def summed_pairs(
    first: np.ndarray, second: np.ndarray, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives each distinct pair of numbers once, with the sum of its pixels."""
    table = sparse.coo_matrix((pixels, (first, second)))
    table.sum_duplicates()
    return table.row, table.col, table.data


@dataclass(frozen=True)
class Regions:
    """The regions of a mask of true and false, as an image of their numbers."""

    labels: np.ndarray  # [height, width]: 0 outside, and 1 to N inside, in reading order
    areas: np.ndarray  # [N]

    @classmethod
    def of(cls, inside: np.ndarray) -> "Regions":
        found = LabelledRegions(inside)
        numbers = (np.cumsum(found.classes) * found.classes).astype(np.int32)
        labels = found.painted(numbers).reshape(inside.shape)
        return cls(labels, found.areas[found.classes].astype(np.int64))

    def covered_by(self, other: np.ndarray) -> np.ndarray:  # -> [N] pixels
        return np.bincount(self.labels[other], minlength=len(self.areas) + 1)[1:]


@dataclass(frozen=True)
class Patch:
    """A region or an object, in its box."""

    index: int  # of its class
    top: int
    left: int
    inside: np.ndarray  # [rows, columns] bool

    @property
    def box(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.top + len(self.inside), self.left : self.left + self.inside.shape[1]]

    def in_image(self, size: tuple[int, ...]) -> np.ndarray:
        whole = np.zeros(size, bool)
        whole[self.box] = self.inside
        return whole


def patches_in(numbers: np.ndarray, mask: np.ndarray) -> Iterator[Patch]:
    """Cuts out each numbered object, in the order of the numbers. Its class is the commonest of its pixels."""
    for number, box in enumerate(ndimage.find_objects(numbers), start=1):
        if box:
            inside = numbers[box] == number
            yield Patch(int(np.bincount(mask[box][inside]).argmax()), box[0].start, box[1].start, inside)


def measure_region(inside: np.ndarray) -> tuple[float, float, float, float]:
    """Takes one region in its box. Gives its length, its mean and greatest thickness, and its perimeter."""
    area, perimeter = np.count_nonzero(inside), measure.perimeter_crofton(inside)
    step = max(1, int(2 * area / perimeter) // _THICKEST)
    length, greatest = _along_skeleton(np.pad(inside[step // 2 :: step, step // 2 :: step] > 0, 1))
    length = max(step * length, step * greatest, area**0.5)  # a round region has next to no skeleton
    return length, area / length, max(step * greatest, area / length), perimeter


def _along_skeleton(inside: np.ndarray) -> tuple[float, float]:
    """Gives the length of all its branches, and its greatest thickness."""
    # The default method erases a thin line at 45 degrees. This one may erase a small square.
    points, pixels = np.argwhere(morphology.skeletonize(inside, method="lee")), np.argwhere(inside)
    points = points if len(points) else pixels[[len(pixels) // 2]]
    rim = np.argwhere(ndimage.binary_dilation(inside) & ~inside)
    radii = KDTree(rim).query(points)[0]
    paths = list(_branches(inside, points, radii))
    on_paths = np.concatenate([path for path, _ in paths])
    areas = np.bincount(KDTree(points[on_paths]).query(pixels)[1], minlength=len(on_paths)).astype(float)
    lengths = np.concatenate([path for _, path in paths])
    # Area for each length, averaged over a stretch. A short bulge shows only in the largest circle that
    # fits. Its radius runs to a pixel's centre outside, so it is half a pixel too long, and more in a thin region.
    stretch, radius = 8 + 2 * float(np.median(radii)), radii.max()
    thickness = ndimage.gaussian_filter1d(areas, stretch) / ndimage.gaussian_filter1d(lengths, stretch)
    return float(lengths.sum()), float(np.clip(thickness.max(), 2 * radius - 1 - 2 / radius**2, 2 * radius))


def _branches(inside: np.ndarray, points: np.ndarray, radii: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Gives the longest path, and then those that leave it. Each is its points' positions, and the length that each
    adds."""
    pairs = KDTree(points).query_pairs(1.5, output_type="ndarray")
    steps = np.hypot(*(points[pairs[:, 0]] - points[pairs[:, 1]]).T)
    graph = sparse.csr_matrix((steps, tuple(pairs.T)), (len(points),) * 2)
    taken, neighbours = np.zeros(len(points), bool), np.bincount(pairs.ravel(), minlength=len(points))

    def paths_from(starts: np.ndarray) -> Iterator[list[int]]:
        distances, before, _ = csgraph.dijkstra(graph, False, starts, return_predecessors=True, min_only=True)
        for end in np.argsort(-np.where(np.isfinite(distances), distances, -1)).tolist():
            if np.isfinite(distances[end]) and not taken[end]:
                path = [end]
                while not taken[path[-1]] and before[path[-1]] >= 0:
                    path.append(before[path[-1]])
                yield path

    def to_its_end(path: list[int]) -> tuple[list[int], float]:
        """Gives a path's straight part, and the rest of the way to the region's end, which a skeleton stops short
        of."""
        if neighbours[path[0]] > 1:  # a ring has no end
            return path, 0.5
        # At a blunt end it also turns towards a corner, where the region narrows quickly.
        path = path[np.argmax(radii[path] - 0.3 * np.arange(len(path))) :]
        radius, behind = radii[path[0]], path[: _CHORD + int(2 * radii[path[0]])]
        if len(behind) < 3:
            return path, radius - 0.5
        way = points[path[0]] - points[behind].mean(axis=0)
        ray = points[path[0]] + np.arange(0.125, 3 * radius + _CHORD, 0.25)[:, None] * way / np.hypot(*way)
        covered = ndimage.map_coordinates(inside.view(np.uint8), ray.T, float, order=1) >= 0.5
        return path, 0.25 * np.cumprod(covered).sum()

    farthest = next(paths_from(np.array([radii.argmax()])))[0]
    trunk = next(paths_from(np.array([farthest])))
    taken[trunk] = True
    straight, after = to_its_end(trunk)
    straight, before = to_its_end(straight[::-1])
    yield np.array(straight), _lengths(points[straight], before, after)
    for path in paths_from(np.array(trunk)):
        taken[path] = True
        path, before = to_its_end(path)
        if len(path) > 1 + radii[path[-1]]:  # a shorter one only points at a bump
            yield np.array(path[:-1]), _lengths(points[path], before, 0)[:-1]


def _lengths(path: np.ndarray, before: float, after: float) -> np.ndarray:  # [points, 2] -> [points]
    knots = np.linspace(0, len(path) - 1, max(2, len(path) // _CHORD + 1)).round().astype(int)
    along = np.concatenate([[0], np.hypot(*np.diff(path[knots], axis=0).T).cumsum()])
    lengths = np.diff(np.interp(np.arange(len(path) + 1) - 0.5, knots, along))
    lengths[0] += before
    lengths[-1] += after
    return lengths
