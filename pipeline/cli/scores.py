"""A model's scores as tables, and why it did not pass."""

from typing import Any

from maskline.modules.evaluation.metrics import is_about_parts, leading_classes, object_rows
from maskline.modules.wording import counted, describe_objects, describe_parts, figure
from maskline.pipeline.cli.display import print_table, say

Metrics = dict[str, Any]
_BY_CLASS = {"Dice": "dice", "Precision": "precision", "Recall": "recall", "Boundary IoU": "boundary_iou"}
_SLICES_SHOWN = 12
_SHOWN = 5


def print_scores(metrics: Metrics, live: Metrics | None = None, other: str = "Live", in_full: bool = True) -> None:
    """Prints a model's scores, beside those of a second model that is called `other`."""
    if objects := metrics.get("objects"):
        say(f"  It {describe_objects(objects)}.", "bold")
        if live and "objects" in live:
            say(f"  {other}: {describe_objects(live['objects'])}.")
    if volumes := metrics.get("volumes"):
        other_dice = f" ({other}: {figure(live.get('volume_dice'))})" if live else ""
        say(
            f"  Its mean Dice over {counted(len(volumes), 'volume')} is {figure(metrics['volume_dice'])}{other_dice}.",
            "bold",
        )
        if in_full:
            rows = [[item["file"], *map(figure, (*item["dice"].values(), item["mean_dice"]))] for item in volumes]
            print_table(["Volume", *volumes[0]["dice"], "Mean Dice"], rows)
    if is_about_parts(metrics):
        say(f"  It {describe_parts(metrics)}.", "bold")
        if live and is_about_parts(live):
            say(f"  {other}: {describe_parts(live)}.")
    if objects:
        _print_objects(metrics)
        if not in_full:
            return
    if leading := leading_classes(metrics):
        _print_leading(leading, metrics, live, other)
    if is_about_parts(metrics) and not in_full:
        return
    columns = [("IoU", metrics, "iou"), *([(f"{other} IoU", live, "iou")] if live else [])]
    columns += [(heading, metrics, key) for heading, key in _BY_CLASS.items() if key in metrics]
    rows = [
        [name, *(figure(scores[key][name]) for _, scores, key in columns), f"{pixels:,}"]
        for name, pixels in metrics["pixels"].items()
    ]
    means = [(scores, "miou" if key == "iou" else f"mean_{key}") for _, scores, key in columns]
    rows.append(["mean", *(figure(scores[key]) if key in scores else "" for scores, key in means), ""])
    print_table(["Class", *(heading for heading, *_ in columns), "Pixels"], rows)
    if metrics.get("slices") and in_full:
        _print_slices(metrics["slices"], live["slices"] if live else None, other)
    if "regions" in metrics and not (leading or objects):
        say(_findings(metrics) + (f" {other}: {_findings(live).lower()}" if live else ""))


def _print_objects(metrics: Metrics) -> None:
    counts = ("true", "predicted", "found", "merged", "split")
    rows = [
        [name, figure(scores["f1"]), figure(scores["panoptic_quality"]), *(f"{scores[key]:,}" for key in counts)]
        for name, scores in object_rows(metrics)
    ]
    print_table(["Objects", "F1", "Panoptic quality", *(key.capitalize() for key in counts)], rows)


def _print_leading(names: list[str], metrics: Metrics, live: Metrics | None, other: str) -> None:
    for name in names:
        say(f"  {name}: {_class_scores(metrics, name)}" + (f" ({other}: {_class_scores(live, name)})" if live else ""))
    if metrics["clean_images"] and not is_about_parts(metrics):
        say(f"  False alarms on {_alarms(metrics)}" + (f" ({other}: {live['false_alarms']:,})" if live else ""))


def _alarms(metrics: Metrics) -> str:
    kind = "clean slice" if metrics.get("volumes") else "clean image"
    return f"{metrics['false_alarms']:,} of {counted(metrics['clean_images'], kind)}"


def _class_scores(metrics: Metrics, name: str) -> str:
    regions = metrics["regions_by_class"][name]
    return f"IoU {figure(metrics['iou'][name])}, {regions['found']:,} of {counted(regions['total'], 'region')} found"


def _print_slices(slices: dict[str, Metrics], live: dict[str, Metrics] | None, other: str) -> None:
    names = sorted(slices, key=lambda name: slices[name]["miou"] or 0)[:_SLICES_SHOWN]
    rows = [
        [
            name,
            f"{slices[name]['images']:,}",
            *(figure(scores[name]["miou"]) for scores in (slices, live) if scores),
            "{found:,} of {total:,}".format(**slices[name]["regions"]),
        ]
        for name in names
    ]
    heading = "Slice" if len(names) == len(slices) else f"The weakest of {len(slices)} slices"
    print_table([heading, "Images", "mIoU", *([f"{other} mIoU"] if live else []), "Regions found"], rows)


def _findings(metrics: Metrics) -> str:
    found = f"Found {metrics['regions']['found']:,} of {counted(metrics['regions']['total'], 'region')}"
    return found + (f", with false alarms on {_alarms(metrics)}." if metrics["clean_images"] else ".")


def print_reasons(reasons: list[str], advice: list[str], where_the_rest_is: str) -> None:
    for reason in reasons[:_SHOWN]:
        say(f"  {reason}")
    if rest := reasons[_SHOWN:]:
        say(f"  And {len(rest)} more: {where_the_rest_is}.")
    if advice:
        say("\nWhat you can do:")
    for step in advice[:_SHOWN]:
        say(f"  {step}")
