"""Every score, from counts that have been summed over images."""

from typing import Any

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.evaluation.confusion import mean_of, score
from maskline.modules.evaluation.counts import DICE_UNIT, REGION_SIZES, THRESHOLDS, Counts

Metrics = dict[str, Any]
OVERALL = ""  # the slice that holds every image
_SPARSE_SHARE, _MOST_LEADING = 0.2, 8


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _regions(counts: np.ndarray) -> dict[str, Any]:  # [..., 2]
    found, total = counts.reshape(-1, 2).sum(axis=0).tolist()
    return {"recall": _ratio(found, total), "found": found, "total": total}


def metrics_of(counts: Counts, data: Description) -> Metrics:
    """A score with nothing to rest on is None."""
    confusion, regions, names = counts["confusion"], counts["regions"], data.class_names
    hits, true, predicted = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
    images, with_foreground, clean, false_alarms = counts["images"].tolist()
    foreground = [(at, name) for at, name in enumerate(names) if at != data.background]
    boundary = {name: _ratio(*counts["boundary"][at]) if true[at] else None for at, name in enumerate(names)}

    def by_size(own: np.ndarray) -> dict[str, Any]:
        return {size: _regions(own[..., at, :]) for at, size in enumerate(REGION_SIZES)}

    def at_threshold(threshold: float, flagged: int, cleared: int, dice: int) -> dict[str, Any]:
        rates = {"tpr": _ratio(flagged, with_foreground), "tnr": _ratio(cleared, clean)}
        return {"threshold": threshold, **rates, "mean_image_dice": _ratio(dice / DICE_UNIT, with_foreground + clean)}

    return score(confusion, names) | {
        "precision": {name: _ratio(hits[at], predicted[at]) for at, name in enumerate(names)},
        "recall": {name: _ratio(hits[at], true[at]) for at, name in enumerate(names)},
        "mean_boundary_iou": mean_of(boundary.values()),
        "boundary_iou": boundary,
        "regions": _regions(regions),
        "regions_by_size": by_size(regions),
        "regions_by_class": {
            name: _regions(regions[at]) | {"by_size": by_size(regions[at])} for at, name in foreground
        },
        "images": images,
        "clean_images": clean,
        "false_alarms": false_alarms,
        "false_alarm_rate": _ratio(false_alarms, clean),
        "thresholds": (
            [at_threshold(value, *row) for value, row in zip(THRESHOLDS, counts["thresholds"].tolist(), strict=True)]
            if "thresholds" in counts
            else None
        ),
        "confusion_matrix": confusion.tolist(),
    }


def sliced_metrics(by_slice: dict[str, Counts], data: Description) -> Metrics:
    slices = {name: metrics_of(by_slice[name], data) for name in sorted(by_slice) if name != OVERALL}
    return metrics_of(by_slice[OVERALL], data) | {"slices": slices}


def leading_classes(metrics: Metrics) -> list[str]:
    """Those to show before the mean. Where nearly all is background, its high IoU lifts the mean and hides theirs."""
    names = [name for name in metrics.get("regions_by_class", ()) if metrics["pixels"][name]]
    is_sparse = sum(metrics["pixels"][name] for name in names) < _SPARSE_SHARE * sum(metrics["pixels"].values())
    return names if is_sparse and len(names) <= _MOST_LEADING else []


def headline(metrics: Metrics | None) -> Metrics | None:
    """What is small enough for a metadata store."""
    large = ("slices", "confusion_matrix", "regions_by_class", "thresholds")
    return metrics and {name: value for name, value in metrics.items() if name not in large}
