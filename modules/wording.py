"""Numbers as people read them."""

import math
from collections.abc import Sequence
from typing import Any


def figure(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def percentage(share: float) -> str:
    """Gives two decimals, or as many as a tiny share needs. A rare defect must not read as 0.00%."""
    return f"{share:.{max(2, -math.floor(math.log10(100 * share))) if share > 0 else 2}%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share_interval(part: int, whole: int) -> tuple[float, float]:
    """Gives Wilson's 95% interval for a share."""
    z = 1.96
    middle, reach = part + z**2 / 2, z * math.sqrt(part * (whole - part) / whole + z**2 / 4)
    return max(0.0, (middle - reach) / (whole + z**2)), min(1.0, (middle + reach) / (whole + z**2))


def describe_share(part: int, whole: int, noun: str) -> str:
    return "{:,} of {} ({:.0%} to {:.0%})".format(part, counted(whole, noun), *share_interval(part, whole))


def describe_parts(metrics: dict[str, Any]) -> str:
    """Says what a model does with parts, as in `catches 19 of 20 defects (76% to 99%), flags 2 of 80 good parts`."""
    flags = f"flags {describe_share(metrics['false_alarms'], metrics['clean_images'], 'good part')}"
    defective = metrics["defective_images"]
    return f"catches {describe_share(metrics['caught'], defective, 'defect')}, {flags}" if defective else flags


def describe_objects(objects: dict[str, Any]) -> str:
    """Says how well a model counts, as in `finds 90 of 100 objects (F1 0.88), and its counts are off by 5%`."""
    finds = f"finds {objects['found']:,} of {counted(objects['true'], 'object')} (F1 {figure(objects['f1'])})"
    error = objects["count_error"]
    return finds if error is None else f"{finds}, and its counts are off by {error:.1%}"


def describe_interval(interval: Sequence[float] | None) -> str:
    return "n/a" if interval is None else f"{interval[0]:.3f} to {interval[1]:.3f}"


def describe_difference(difference: dict[str, Any], other: int | str) -> str:
    """Describes the difference from `other`, which is a version or a name."""
    name = f"version {other}" if isinstance(other, int) else other
    text = f"mIoU against {name}: {difference['value']:+.3f}"
    if difference["low"] is None:
        return f"{text}, with too few test images for an interval."
    scenes, images = difference["groups"], difference["images"]
    support = counted(images, "test image") + (f" of {counted(scenes, 'scene')}" if scenes < images else "")
    return f"{text} on {support}" + " ({confidence:.0%} interval {low:+.3f} to {high:+.3f}).".format(**difference)


def listed(names: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join(names[:most]) + (f"{separator}and {len(names) - most:,} more" if len(names) > most else "")


def format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:,.{1 if milliseconds < 10 else 0}f} ms"


def describe_latency(latency: dict[str, Any]) -> str:
    height, width = latency["size"]
    text = f"Latency: {format_milliseconds(latency['milliseconds'])} for a {width}x{height} image"
    live = latency["baseline_milliseconds"]
    return f"{text}; the model that was live takes {format_milliseconds(live)}." if live else f"{text}."


def format_bytes(size: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 1e3:,.0f} kB"
