"""What one more image costs each step: time, peak memory and disk, from runs on two sizes of a set.

python benchmarks/step_costs.py OXFORD_PETS_FOLDER --copies 1 8
python benchmarks/step_costs.py OXFORD_PETS_FOLDER --copies 5 50 --side 32

Each copy of a picture is cropped and tinted in its own way, so that no step can take it for one that it knows.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from maskline import load_config, run
from maskline.modules.events import Event

_LOOK_SECONDS = 0.5


def write_copies(pets: Path, folder: Path, copies: int, side: int | None) -> int:
    random, photos = np.random.default_rng(0), sorted(pets.glob("images/*.jpg"))
    for photo in photos:
        image = Image.open(photo).convert("RGB")
        mask = Image.open(pets / f"annotations/trimaps/{photo.stem}.png").convert("L")
        if side:
            image, mask = image.resize((side, side)), mask.resize((side, side), Image.Resampling.NEAREST)
        for copy in range(copies):
            box = (int(random.integers(4)), int(random.integers(4)), image.width, image.height)
            tinted = np.asarray(image.crop(box)) * random.uniform(0.7, 1, 3)
            for kind, picture in (("images", Image.fromarray(tinted.astype(np.uint8))), ("masks", mask.crop(box))):
                (folder / kind).mkdir(parents=True, exist_ok=True)
                picture.save(folder / kind / f"{photo.stem}-{copy}.{'jpg' if kind == 'images' else 'png'}", quality=90)
    return len(photos) * copies


def megabytes_in(folder: Path) -> float:
    """A file with several links counts in part for each."""
    return sum(file.stat().st_size / file.stat().st_nlink for file in folder.rglob("*") if file.is_file()) / 1e6


def costs_of(data: Path, workdir: Path, side: int | None) -> dict[str, tuple[float, float, float]]:
    """Seconds, peak megabytes of all processes, and megabytes on the disk, by step."""
    peaks, step, looked = Counter[str](), "Check", 0.0

    def watch(event: Event) -> None:
        nonlocal step, looked
        step = event["name"] if event["kind"] == "step" else "Start-up" if event["kind"] == "launch" else step
        if time.monotonic() - looked > _LOOK_SECONDS or event["kind"] == "survey":
            with suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children(True)]
                peaks[step] = max(peaks[step], sum(member.memory_full_info().pss for member in family))
            looked = time.monotonic()

    settings = {"data.sources": str(data), "data.group_pattern": r"(.*)-\d+", "train.steps": 20}
    network = {"model.encoder": "resnet18", "model.input_size": side or 160, "train.views": 0}
    result = run(load_config(overrides=[settings, network]), workdir, watch)
    return {
        name: (seconds, peaks[name] / 1e6, megabytes_in(workdir / "artifacts" / name))
        for name, seconds in result.seconds.items()
        if name != "total"
    } | {"total": (result.seconds["total"], max(peaks.values()) / 1e6, megabytes_in(workdir))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pets", type=Path)
    parser.add_argument("--copies", type=int, nargs=2, default=(1, 8))
    parser.add_argument("--side", type=int, help="shrinks the images, to show what an image costs whatever its size")
    options = parser.parse_args()
    counts, costs = [], []
    for copies in options.copies:
        with tempfile.TemporaryDirectory() as scratch:
            counts.append(write_copies(options.pets, Path(scratch, "data"), copies, options.side))
            costs.append(costs_of(Path(scratch, "data"), Path(scratch, "work"), options.side))
            print(f"{counts[-1]:,} pairs, {megabytes_in(Path(scratch, 'data')):.0f} MB. Seconds, peak MB, MB on disk:")
        for name, figures in costs[-1].items():
            print(f"  {name:<18}" + "".join(f"{figure:>9.1f}" for figure in figures), flush=True)
    print("For each further pair: ms, kB of memory, kB on disk:")
    for name in costs[0]:
        rises = (np.subtract(costs[1][name], costs[0][name]) * 1000 / (counts[1] - counts[0])).tolist()
        print(f"  {name:<18}" + "".join(f"{rise:>9.2f}" for rise in rises))
