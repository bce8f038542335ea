"""Tables and text for people."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from maskline.modules.data.decoding.images import DEPTH_NAMES
from maskline.modules.data.description import Description
from maskline.modules.errors import one_line
from maskline.modules.wording import counted
from maskline.pipeline.cli.text import printable


def console(stream: TextIO) -> Console:
    """Makes a console with markup off, so that a class called `[red]` stays text."""
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 200)


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    console(sys.stderr if stderr else sys.stdout).print(printable(text), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(one_line(heading), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        name, *others = map(str, row)
        table.add_row(*map(printable, [one_line(name), *others]))
    console(sys.stdout).print(table)


def local_time(moment: str) -> str:
    return moment and f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def short_path(path: str | os.PathLike[str]) -> str:
    relative = os.path.relpath(path)
    return one_line(os.fspath(path) if relative.startswith("..") else relative)


def describe_pairs(data: Description, with_splits: bool = True) -> str:
    splits = ", ".join(f"{count:,} {split}" for split, count in data.splits.items())
    channels = {1: "grey", 3: "colour"}.get(data.own_channels, f"{data.own_channels} channels")
    if data.has_volumes:
        splits = ", ".join(
            f"{split}: {count:,} from {counted(data.stacks.get(split, 0), 'stack')}"
            for split, count in data.splits.items()
        )
        return f"{sum(data.splits.values()):,} labelled slices{f' ({splits})' * with_splits}; {channels}."
    return f"{sum(data.splits.values()):,} pairs{f' ({splits})' * with_splits}; {DEPTH_NAMES[data.dtype]}, {channels}."
