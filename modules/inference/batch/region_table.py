"""regions.csv: a row for each region found, and a verdict for each image."""

import csv
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from maskline.modules.cache import address_of
from maskline.modules.errors import InputError
from maskline.modules.files import whole_or_not_at_all, write_atomically
from maskline.modules.inference.batch.pixel_size import MEASURES, PixelSize, pixel_size_of, real_measures
from maskline.modules.inference.decision import Region

TABLE_FILE = "regions.csv"
_HEADINGS = ("file", "verdict", "class", "area", "left", "top", "width", "height", "confidence")
_ALL_HEADINGS = (*_HEADINGS, *MEASURES, "unit", *(f"real_{name}" for name in ("area", *MEASURES)))
_MEMORY_FILE = ".regions.jsonl"


def verdict_of(regions: list[Region] | None) -> str:
    return "unreadable" if regions is None else "flagged" if regions else "clean"


class RegionTable:
    """It remembers each image's regions by its stamp, so that an image which is skipped keeps its rows."""

    def __init__(self, out: Path, model_digest: str, pixel_size: str | None = None) -> None:
        self._pixel_size = pixel_size
        self.path, self._memory = out / TABLE_FILE, out / _MEMORY_FILE
        ours = tuple(",".join(headings).encode() + b"\r\n" for headings in (_HEADINGS, _ALL_HEADINGS))
        if self.path.exists() and not self.path.read_bytes().startswith(ours):
            raise InputError(
                f"{self.path} exists, and is not a table that Maskline wrote.\nMove it, or choose another --out."
            )
        self.known: dict[str, list[Region]] = {}
        lines = self._memory.read_text("latin-1").split("\n") if self._memory.exists() else []
        own = [line for line in lines if line.startswith(f'["{model_digest}:')]
        if len(own) < len([line for line in lines if line]):  # another model's would only pile up
            write_atomically(self._memory, "\n".join(own))
        for line in own:
            with suppress(ValueError, TypeError):  # a kill may have cut it short, or it has no measurements
                stamp, regions = json.loads(line)
                self.known[stamp] = [Region(*fields) for fields in regions]

    @property
    def files(self) -> tuple[Path, Path]:
        return self.path, self._memory

    def remember(self, stamp: str, regions: list[Region]) -> None:
        with self._memory.open("a") as file:
            file.write(f"\n{json.dumps([stamp, [astuple(region) for region in regions]])}")

    def write(self, images: Iterable[tuple[Path, list[Region] | None]]) -> None:
        with (
            whole_or_not_at_all(self.path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerow(_ALL_HEADINGS)
            for image, regions in images:
                start = [_as_text(address_of(image)), verdict_of(regions)]
                size = pixel_size_of(image, self._pixel_size) if regions else None
                rows = [[_as_text(own.name), *astuple(own)[1:], *_in_units(own, size)] for own in regions or ()]
                table.writerows([*start, *row] for row in rows or [[""] * (len(_ALL_HEADINGS) - len(start))])


def _in_units(region: Region, size: PixelSize | None) -> list[str]:
    values = real_measures(region, size).values()
    return [_as_text(size[1]) if size else "", *(f"{value:.6g}" if value else "" for value in values)]


def _as_text(name: str) -> str:
    """A spreadsheet would run a name such as =1+1 as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name
