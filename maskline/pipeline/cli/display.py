"""Tables and text for people."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from maskline.modules.data.description import Description
from maskline.modules.data.images import DEPTH_NAMES
from maskline.pipeline.cli.text import printable


def console(stderr: bool = False) -> Console:
    """With markup off, so that a class called `[red]` stays text."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 200)


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(printable(text), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console().print(table)


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def print_scores(metrics: dict[str, Any], live: dict[str, Any] | None = None) -> None:
    rows = [
        [name, figure(iou), figure(metrics["dice"][name]), f"{metrics['pixels'][name]:,}"]
        for name, iou in metrics["iou"].items()
    ]
    rows.append(["mean", figure(metrics["miou"]), figure(metrics["mean_dice"]), ""])
    rows.append(["pixel accuracy", figure(metrics["pixel_accuracy"]), "", ""])
    headings = ["Class", "IoU", "Dice", "Pixels"]
    if live:
        headings.insert(2, "Live IoU")
        for row, value in zip(rows, [*live["iou"].values(), live["miou"], live["pixel_accuracy"]], strict=True):
            row.insert(2, figure(value))
    print_table(headings, rows)


def short_path(path: str | os.PathLike[str]) -> str:
    relative = os.path.relpath(path)
    return os.fspath(path) if relative.startswith("..") else relative


def describe_pairs(data: Description) -> str:
    splits = ", ".join(f"{count:,} {split}" for split, count in data.splits.items())
    channels = {1: "grey", 3: "colour"}.get(data.channels, f"{data.channels} channels")
    return f"{sum(data.splits.values()):,} pairs ({splits}); {DEPTH_NAMES[data.dtype]}, {channels}."
