"""Renders the report: one HTML file with no script, which loads nothing else."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import numpy as np
import yaml

from maskline.modules import wording
from maskline.modules.data.decoding.images import DEPTH_NAMES
from maskline.modules.data.description import Description
from maskline.modules.data.survey.samples import key_of
from maskline.modules.evaluation.gate.verdict import Verdict
from maskline.modules.evaluation.metrics import Metrics, is_about_parts, leading_classes, object_rows
from maskline.modules.exports.card import Card
from maskline.modules.planning.plan import SEPARATOR
from maskline.modules.report.galleries import Row, legend_of, legend_of_panels
from maskline.modules.report.views import rendered
from maskline.modules.tasks.counts import REGION_SIZES

_MOST_POINTS = 200

_MOST_BARS = 15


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
            top = 1.0 if key == "miou" else _round_up(max(value for points in lines.values() for _, value in points))
            scaled = {kind: [(step / last, value / top) for step, value in points] for kind, points in lines.items()}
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


@dataclass(frozen=True)
class Bar:
    label: str
    ours: dict[str, Any]  # `found`, `total` and `recall`
    live: dict[str, Any] | None


def slices_by_key(metrics: Metrics) -> dict[str, list[str]]:
    """Groups the slices. Of keys that divide the images alike, as a folder and a `kind` often do, the shortest
    stays."""
    keys: dict[str, list[str]] = {}
    for name in sorted(metrics.get("slices", ()), key=lambda name: (key_of(name) == "image_size", len(key_of(name)))):
        keys.setdefault(key_of(name), []).append(name)
    distinct: dict[str, str] = {}
    for key, names in keys.items():
        distinct.setdefault(repr(sorted(metrics["slices"][name]["confusion_matrix"] for name in names)), key)
    return {key: sorted(keys[key], key=_counting_order) for key in distinct.values()}


def _counting_order(name: str) -> list[str | int]:
    """Gives a key that sorts `line 9` before `line 10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,18})", name))]


def region_bars(metrics: Metrics, live: Metrics | None) -> dict[str, list[Bar]]:
    """Gives the bars, by heading. Within each the most missed come first, but sizes keep their order."""
    if "regions_by_class" not in metrics:
        return {}

    def bars(labels: dict[str, str], regions_of: Callable[[Metrics, str], dict[str, Any]]) -> list[Bar]:
        every = [
            Bar(label, regions_of(metrics, name), live and regions_of(live, name)) for name, label in labels.items()
        ]
        return [bar for bar in every if bar.ours["total"]]

    groups = {
        "By class": bars(
            {name: name for name in metrics["regions_by_class"]}, lambda scores, name: scores["regions_by_class"][name]
        )
    }
    for key, names in slices_by_key(metrics).items():
        labels = {name: name.partition("=")[2] for name in names}
        groups[f"By {key}"] = bars(labels, lambda scores, name: scores["slices"][name]["regions"])
    groups = {
        heading: sorted(bars, key=lambda bar: bar.ours["recall"])[:_MOST_BARS] for heading, bars in groups.items()
    }
    limits = [f", <{area:,} px" for area in list(REGION_SIZES.values())[1:]] + [""]
    sizes = {size: size + limit for size, limit in zip(REGION_SIZES, limits, strict=True)}
    groups["By area"] = bars(sizes, lambda scores, name: scores["regions_by_size"][name])
    return {heading: bars for heading, bars in groups.items() if len(bars) > 1 or (bars and heading == "By area")}


@dataclass(frozen=True)
class Outcome:
    run_id: str
    version: int | None  # None if the model was not published
    reasons: list[str]
    trained_in: str | None = None  # the earlier run, if this one trained nothing
    about_model: Sequence[str] = ()


def describe_decisions(card: Card, is_reused: bool) -> list[str]:
    """Says what turns the network's output into masks, and where its weights came from."""
    rules = [f"{name} needs a probability of {value:g}" for name, value in card.thresholds.items()]
    rules += [f"a region of {name} needs {area:,} pixels" for name, area in card.min_region.items()]
    rules += [f"a part needs a score of {card.min_score:.3g} to be flagged"] if card.min_score is not None else []
    sentences = [f"In its masks, {wording.listed(rules, 8) if rules else 'each pixel gets its likeliest class'}."]
    return sentences + ["Nothing was trained: it has the weights of an earlier run."] * is_reused


def render(
    outcome: Outcome,
    verdict: Verdict,
    data: Description,
    plan: Sequence[Sequence[str]] = (),
    log: list[dict[str, Any]] | None = None,
    galleries: Mapping[str, list[Row]] | None = None,
) -> str:
    metrics, live, config = verdict.metrics or {}, verdict.baseline_metrics, verdict.provenance.get("config")
    return rendered(
        "report.html",
        outcome=outcome,
        verdict=verdict,
        metrics=metrics,
        live=live,
        data=data,
        written=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        difference=verdict.difference
        and wording.describe_difference(verdict.difference.model_dump(), verdict.baseline or 0),
        latency=verdict.latency and wording.describe_latency(verdict.latency.model_dump()),
        parts=wording.describe_parts(metrics) if is_about_parts(metrics) else None,
        not_judged={name.rpartition(" (")[0] for name in verdict.not_judged},
        leading=leading_classes(metrics) if metrics else [],
        bars=region_bars(metrics, live),
        slices=slices_by_key(metrics),
        charts=charts_of(log or []),
        depth=DEPTH_NAMES[data.dtype],
        legend=legend_of(data),
        panel_legend=legend_of_panels(data),
        objects=object_rows(metrics) if data.has_objects and "objects" in metrics else [],
        plan=[(choice.split(SEPARATOR), reason) for choice, reason in plan],
        config=config and yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        galleries=galleries or {},
    )
