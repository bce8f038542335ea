"""A model's scores, as tables."""

from typing import Any

from maskline.modules.wording import counted, figure
from maskline.pipeline.cli.display import print_table, say

Metrics = dict[str, Any]
_BY_CLASS = {"Dice": "dice", "Precision": "precision", "Recall": "recall", "Boundary IoU": "boundary_iou"}
_SLICES_SHOWN = 12


def print_scores(metrics: Metrics, live: Metrics | None = None) -> None:
    """Validation has only the first few kinds of score."""
    columns = [("IoU", metrics, "iou"), *([("Live IoU", live, "iou")] if live else [])]
    columns += [(heading, metrics, key) for heading, key in _BY_CLASS.items() if key in metrics]
    rows = [
        [name, *(figure(own[key][name]) for _, own, key in columns), f"{pixels:,}"]
        for name, pixels in metrics["pixels"].items()
    ]
    means = [(own, "miou" if key == "iou" else f"mean_{key}") for _, own, key in columns]
    rows.append(["mean", *(figure(own[key]) if key in own else "" for own, key in means), ""])
    print_table(["Class", *(heading for heading, *_ in columns), "Pixels"], rows)
    if metrics.get("slices"):
        _print_slices(metrics["slices"], live["slices"] if live else None)
    if "regions" in metrics:
        say(_findings(metrics) + (f" The live model: {_findings(live).lower()}" if live else ""))


def _print_slices(slices: dict[str, Metrics], live: dict[str, Metrics] | None) -> None:
    names = sorted(slices, key=lambda name: slices[name]["miou"] or 0)[:_SLICES_SHOWN]
    rows = [
        [
            name,
            f"{slices[name]['images']:,}",
            *(figure(own[name]["miou"]) for own in (slices, live) if own),
            "{found:,} of {total:,}".format(**slices[name]["regions"]),
        ]
        for name in names
    ]
    heading = "Slice" if len(names) == len(slices) else f"The weakest of {len(slices)} slices"
    print_table([heading, "Images", "mIoU", *(["Live mIoU"] if live else []), "Regions found"], rows)


def _findings(metrics: Metrics) -> str:
    found = f"Found {metrics['regions']['found']:,} of {counted(metrics['regions']['total'], 'region')}"
    clean = counted(metrics["clean_images"], "clean image")
    return found + (
        f", with false alarms on {metrics['false_alarms']:,} of {clean}." if metrics["clean_images"] else "."
    )
