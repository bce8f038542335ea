"""Training curves, as coordinates for the page's SVG. A plotting library would add a second to every run."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_POINTS = 200


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]  # by `train` and `validation`; from 0 to 1 on both axes
    steps: int
    top: float

    @property
    def lone_values(self) -> dict[str, float]:
        """Where each line has only one point, there is no curve to draw, and these are shown instead."""
        if any(len(points) > 1 for points in self.lines.values()):
            return {}
        return {kind: points[0][1] * self.top for kind, points in self.lines.items()}


def charts_of(log: list[dict[str, Any]]) -> list[Chart]:
    last = max((entry["step"] for entry in log), default=0)
    charts = []
    for title, key in (("Loss", "loss"), ("Validation mIoU", "miou")):
        lines = {kind: points for kind in ("train", "validation") if (points := _series(log, kind, key))}
        if lines and last:
            top = 1.0 if key == "miou" else _round_up(max(value for own in lines.values() for _, value in own))
            scaled = {kind: [(step / last, value / top) for step, value in own] for kind, own in lines.items()}
            charts.append(Chart(title, scaled, last, top))
    return charts


def _series(log: list[dict[str, Any]], kind: str, key: str) -> list[tuple[float, float]]:
    points: list[tuple[float, float]] = []
    for entry in log:
        if entry["kind"] == kind and entry.get(key) is not None and math.isfinite(entry[key]):
            while points and points[-1][0] >= entry["step"]:  # steps that a resume or a recovery took again
                points.pop()
            points.append((entry["step"], entry[key]))
    if len(points) <= _MOST_POINTS:
        return points
    return [(part[:, 0].mean(), part[:, 1].mean()) for part in np.array_split(np.array(points), _MOST_POINTS)]


def _round_up(value: float) -> float:
    unit = 10 ** math.floor(math.log10(value)) if value > 0 else 1
    return next(step * unit for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)
