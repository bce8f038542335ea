"""Numbers as people read them."""

from typing import Any


def figure(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_difference(difference: dict[str, Any], version: int) -> str:
    text = f"mIoU against version {version}: {difference['value']:+.3f}"
    if difference["low"] is None:
        return f"{text}, with too few test images for an interval."
    return text + " ({confidence:.0%} interval {low:+.3f} to {high:+.3f}, over {groups:,} groups).".format(**difference)


def format_bytes(size: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 1e3:,.0f} kB"
