"""Which kinds of region a model finds, and which it misses."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from maskline.modules.data.slices import key_of
from maskline.modules.evaluation.counts import REGION_SIZES
from maskline.modules.evaluation.metrics import Metrics

_MOST_BARS = 15


@dataclass(frozen=True)
class Bar:
    label: str
    ours: dict[str, Any]  # `found`, `total` and `recall`
    live: dict[str, Any] | None


def slices_by_key(metrics: Metrics) -> dict[str, list[str]]:
    """Of keys that divide the images alike, as a folder and a `kind` column often do, the shortest stays."""
    keys: dict[str, list[str]] = {}
    for name in sorted(metrics.get("slices", ()), key=lambda name: (key_of(name) == "image_size", len(key_of(name)))):
        keys.setdefault(key_of(name), []).append(name)
    distinct: dict[str, str] = {}
    for key, names in keys.items():
        distinct.setdefault(repr(sorted(metrics["slices"][name]["confusion_matrix"] for name in names)), key)
    return {key: sorted(keys[key], key=_counting_order) for key in distinct.values()}


def _counting_order(name: str) -> list[str | int]:
    """`line 9` before `line 10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,18})", name))]


def region_bars(metrics: Metrics, live: Metrics | None) -> dict[str, list[Bar]]:
    """By heading. Within each the most missed come first, but sizes keep their order."""
    if "regions_by_class" not in metrics:
        return {}

    def bars(labels: dict[str, str], regions_of: Callable[[Metrics, str], dict[str, Any]]) -> list[Bar]:
        every = [
            Bar(label, regions_of(metrics, name), live and regions_of(live, name)) for name, label in labels.items()
        ]
        return [bar for bar in every if bar.ours["total"]]

    groups = {
        "By class": bars(
            {name: name for name in metrics["regions_by_class"]}, lambda own, name: own["regions_by_class"][name]
        )
    }
    for key, names in slices_by_key(metrics).items():
        labels = {name: name.partition("=")[2] for name in names}
        groups[f"By {key}"] = bars(labels, lambda own, name: own["slices"][name]["regions"])
    groups = {heading: sorted(own, key=lambda bar: bar.ours["recall"])[:_MOST_BARS] for heading, own in groups.items()}
    limits = [f", <{area:,} px" for area in list(REGION_SIZES.values())[1:]] + [""]
    sizes = {size: size + limit for size, limit in zip(REGION_SIZES, limits, strict=True)}
    groups["By area"] = bars(sizes, lambda own, name: own["regions_by_size"][name])
    return {heading: own for heading, own in groups.items() if len(own) > 1 or (own and heading == "By area")}
