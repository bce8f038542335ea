"""A region's length, thickness and perimeter, in pixels."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from skimage import measure, morphology

_CHORD = 5  # pixels of a path that count as straight; step by step, a slanted line would be up to 8% too long
_THICKEST = 24  # pixels; thinning takes a pass for each, so a thicker region is measured on a smaller copy


def measure_region(inside: np.ndarray) -> tuple[float, float, float, float]:
    """Takes one region in its box. Gives its length, its mean and greatest thickness, and its perimeter."""
    area, perimeter = np.count_nonzero(inside), measure.perimeter_crofton(inside)
    step = max(1, int(2 * area / perimeter) // _THICKEST)
    length, greatest = _along_skeleton(np.pad(inside[step // 2 :: step, step // 2 :: step] > 0, 1))
    return step * length, area / (step * length), max(step * greatest, area / (step * length)), perimeter


def _along_skeleton(inside: np.ndarray) -> tuple[float, float]:
    """The length of all its branches, and its greatest thickness."""
    # The default method erases a thin line at 45 degrees. This one may erase a small square.
    points, pixels = np.argwhere(morphology.skeletonize(inside, method="lee")), np.argwhere(inside)
    points = points if len(points) else pixels[[len(pixels) // 2]]
    rim = np.argwhere(ndimage.binary_dilation(inside) & ~inside)
    radii = KDTree(rim).query(points)[0]
    paths = list(_branches(inside, points, radii))
    on_paths = np.concatenate([path for path, _ in paths])
    areas = np.bincount(KDTree(points[on_paths]).query(pixels)[1], minlength=len(on_paths)).astype(float)
    lengths = np.concatenate([own for _, own in paths])
    # Area for each length, averaged over a stretch. A short bulge shows only in the largest circle that
    # fits. Its radius runs to a pixel's centre outside, so it is half a pixel too long, and more in a thin region.
    stretch, radius = 8 + 2 * float(np.median(radii)), radii.max()
    thickness = ndimage.gaussian_filter1d(areas, stretch) / ndimage.gaussian_filter1d(lengths, stretch)
    return float(lengths.sum()), float(np.clip(thickness.max(), 2 * radius - 1 - 2 / radius**2, 2 * radius))


def _branches(inside: np.ndarray, points: np.ndarray, radii: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The longest path, and then those that leave it. Each is its points' positions, and the length that each adds."""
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
        """A skeleton stops short of its region's end. Gives the path's straight part, and the rest of the way."""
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
