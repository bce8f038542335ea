"""Regions as runs of pixels, which take little memory however large they are, and the mask that they make."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

Runs = np.ndarray  # [runs, 2]: where each starts and ends, with pixels counted down each column in turn
NO_RUNS: Runs = np.empty((0, 2), np.int64)


def runs_of(inside: np.ndarray, height: int, width: int, top: int = 0, left: int = 0) -> Runs:
    """Of a patch, [rows, columns], that lies at this place in an image. It may reach past the image's edges."""
    inside = inside[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)] > 0
    columns, rows = np.nonzero(np.diff(inside.T, axis=1, prepend=False, append=False))
    return ((columns + max(0, left)) * height + rows + max(0, top)).reshape(-1, 2)


def union(parts: Sequence[Runs]) -> Runs:
    if len(parts) == 1:
        return parts[0]
    runs = np.concatenate([NO_RUNS, *parts])
    runs = runs[runs[:, 0].argsort()]
    runs[:, 1] = np.maximum.accumulate(runs[:, 1])
    runs[1:, 0] = np.maximum(runs[1:, 0], runs[:-1, 1])
    return runs


def area(runs: Runs) -> int:
    return int(np.diff(runs).sum())


def smaller_on_top(regions: Iterable[tuple[int, Runs]]) -> list[tuple[int, Runs]]:
    """As a cup lies on its table. For formats that give no order."""
    return sorted(regions, key=lambda region: -area(region[1]))


def paint(regions: Iterable[tuple[int, Runs]], height: int, width: int) -> tuple[np.ndarray, int]:
    """Takes values with their regions; later ones lie on top. Gives the mask, and how many pixels a value lost."""
    columns, by_value = np.zeros(height * width, np.int32), defaultdict(list)
    for value, runs in regions:
        by_value[value].append(runs)
        for start, end in runs.tolist():
            columns[start:end] = value
    own = [union(parts) for parts in by_value.values()]
    return np.ascontiguousarray(columns.reshape(width, height).T), sum(map(area, own)) - area(union(own))
