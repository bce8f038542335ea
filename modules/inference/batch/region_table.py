"""regions.csv, with a row for each region or object found, and counts.csv, with a row for each image."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import Any

from maskline.modules.cache import address_of
from maskline.modules.data.decoding.scales import PixelSize, pixel_size_of
from maskline.modules.errors import InputError
from maskline.modules.files import atomic_write, write_atomically
from maskline.modules.tasks.decoding import Region
from maskline.modules.tasks.solids import Solid

MEASURES = ("length", "mean_thickness", "max_thickness", "perimeter")

TABLE_FILE, COUNTS_FILE = "regions.csv", "counts.csv"
_COUNT_HEADINGS = ("file", "count")
_HEADINGS = ("file", "verdict", "class", "area", "left", "top", "width", "height", "confidence")
_ALL_HEADINGS = (*_HEADINGS, *MEASURES, "unit", *(f"real_{name}" for name in ("area", *MEASURES)))
_OF_SOLIDS = ("time", "volume", "front", "depth", "centre_z", "real_volume")
_LATER_HEADINGS = rf",({'|'.join(_ALL_HEADINGS)}|{'|'.join(_OF_SOLIDS)}|id|centre_[xy]|(mean|max)_intensity[_\d]*)"
_MEMORY_FILE = ".regions.jsonl"


def real_measures(region: Region, size: PixelSize | None) -> dict[str, float | None]:
    powers = {"area": 2} | dict.fromkeys(MEASURES, 1)
    return {
        f"real_{name}": float(f"{value * size[0] ** power:.6g}") if size and (value := getattr(region, name)) else None
        for name, power in powers.items()
    }


def verdict_of(regions: list[Region] | None) -> str:
    return "unreadable" if regions is None else "flagged" if regions else "clean"


class RegionTable:
    """It remembers each image's regions by its stamp, so that an image which is skipped keeps its rows."""

    def __init__(
        self,
        out: Path,
        model_digest: str,
        pixel_size: str | None = None,
        channels: int = 1,
        with_solids: bool = False,
        usual_size: str | None = None,
    ) -> None:
        self._pixel_sizes = pixel_size, usual_size
        numbers = [f"_{number}" for number in range(1, channels + 1)] if channels > 1 else [""]
        intensities = (f"{kind}_intensity{number}" for kind in ("mean", "max") for number in numbers)
        self._headings = (*_ALL_HEADINGS, "id", "centre_x", "centre_y", *intensities, *_OF_SOLIDS * with_solids)
        self._channels = channels
        self.path, self._memory = out / TABLE_FILE, out / _MEMORY_FILE
        _require_ours(self.path, _HEADINGS)
        self.known: dict[str, list[Region]] = {}
        lines = self._memory.read_text("latin-1").split("\n") if self._memory.exists() else []
        of_model = [line for line in lines if line.startswith(f'["{model_digest}:')]
        if len(of_model) < len([line for line in lines if line]):  # another model's would only pile up
            write_atomically(self._memory, "\n".join(of_model))
        for line in of_model:
            with suppress(ValueError, TypeError):  # a kill may have cut it short, or it has fewer measurements
                stamp, regions = json.loads(line)
                self.known[stamp] = [(Solid if "volume" in values else Region)(**values) for values in regions]

    @property
    def files(self) -> tuple[Path, Path]:
        return self.path, self._memory

    def remember(self, stamp: str, regions: list[Region]) -> None:
        with self._memory.open("a") as file:
            file.write(f"\n{json.dumps([stamp, [asdict(region) for region in regions]])}")

    def write(self, images: Iterable[tuple[Path, list[Region] | None]]) -> None:
        _write(self.path, self._headings, (row for image in images for row in self._rows(*image)))

    def _rows(self, image: Path, regions: list[Region] | None) -> Iterator[list[Any]]:
        start = [_as_text(address_of(image)), verdict_of(regions)]
        size = pixel_size_of(image, *self._pixel_sizes) if regions else None
        for region in regions or ():
            name, *in_pixels, number, x, y, means, peaks = astuple(region)[: len(fields(Region))]
            # An image may have other channels than the model, as a colour stack has for a grey model.
            means, peaks = ([*values, *[""] * self._channels][: self._channels] for values in (means, peaks))
            row = [*start, _as_text(name), *in_pixels, *_in_units(region, size), number, x, y, *means, *peaks]
            if isinstance(region, Solid):
                row[_ALL_HEADINGS.index("unit")] = region.unit or row[_ALL_HEADINGS.index("unit")]
                row += [getattr(region, heading) for heading in _OF_SOLIDS]
            yield row + [""] * (len(self._headings) - len(row))
        if not regions:
            yield [*start, *[""] * (len(self._headings) - len(start))]


class CountTable:
    def __init__(self, out: Path) -> None:
        self.path = out / COUNTS_FILE
        _require_ours(self.path, _COUNT_HEADINGS)

    def write(self, images: Iterable[tuple[Path, int | None]]) -> None:
        """The count of an image that can't be read is None, and stays empty."""
        _write(self.path, _COUNT_HEADINGS, ([_as_text(address_of(image)), count] for image, count in images))


def _require_ours(path: Path, first_headings: Sequence[str]) -> None:
    """Refuses to replace a table that someone else wrote, or has added a column to."""
    if path.exists() and not re.match(
        rf"{','.join(first_headings)}({_LATER_HEADINGS})*\r\n".encode(), path.read_bytes()
    ):
        raise InputError(f"{path} exists, and is not a table that Maskline wrote.\nMove it, or choose another --out.")


def _write(path: Path, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        atomic_write(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(headings)
        table.writerows(rows)


def _in_units(region: Region, size: PixelSize | None) -> list[str]:
    values = real_measures(region, size).values()
    return [_as_text(size[1]) if size else "", *(f"{value:.6g}" if value else "" for value in values)]


def _as_text(name: str) -> str:
    """Keeps a name as text. A spreadsheet would run one such as =1+1 as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name
