"""How many defects are caught, and how many good parts flagged, from a few labels and some good parts.

python benchmarks/inspection.py MANIFEST [--defective 8 --clean 22 --good 100 --seconds 100 --seed 0]

MANIFEST is a CSV with the columns image, mask and split. The model learns from a draw of `train`, and predicts `test`.
With a column `kind`, it also gives the share that is caught of each kind. A kind with no label in the draw is marked.
"""

import argparse
import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import stats

MASKLINE = Path(sys.executable).with_name("maskline")
Part = tuple[Path, Path, str]  # image, mask and kind


def defect_in(mask: Path) -> np.ndarray:
    return np.asarray(Image.open(mask).convert("L")) > 127


def write_draw(parts: list[Part], folder: Path, options: argparse.Namespace) -> tuple[list[str], set[str]]:
    """Copies a draw under new names, which hide its groups. Gives the options that name it, and its labelled kinds."""
    parts = random.Random(options.seed).sample(parts, len(parts))
    bad = [part for part in parts if defect_in(part[1]).any()]
    sound = [part for part in parts if part not in bad]
    labelled, good = bad[: options.defective] + sound[: options.clean], sound[options.clean :][: options.good]
    for name in ("labelled/images", "labelled/masks", "good"):
        (folder / name).mkdir(parents=True)
    for number, (image, mask, _) in enumerate(labelled):
        shutil.copy(image, folder / f"labelled/images/la{number}{image.suffix}")
        Image.fromarray(255 * defect_in(mask).astype(np.uint8)).save(folder / f"labelled/masks/la{number}.png")
    for number, (image, *_) in enumerate(good):
        shutil.copy(image, folder / f"good/go{number}{image.suffix}")
    words = ["--data", "labelled"] * bool(labelled) + ["--good", "good"] * bool(good)
    return words, {kind for *_, kind in labelled}


def measure(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    def maskline(*words: object) -> dict:
        command = [str(MASKLINE), *map(str, words), "--json"]
        return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)

    home, rows = options.manifest.absolute().parent, list(csv.DictReader(options.manifest.read_text().splitlines()))
    train, test = (
        [(home / row["image"], home / row["mask"], row.get("kind", "defect")) for row in rows if row["split"] == split]
        for split in ("train", "test")
    )
    data, labelled = write_draw(train, folder, options)
    run = maskline("run", *data, "--time-budget", f"{options.seconds}s")
    (folder / "line").mkdir()
    for number, (image, *_) in enumerate(test):
        shutil.copy(image, folder / f"line/{number:06}{image.suffix}")
    predicted = maskline("predict", "line", "--out", "masks", "--model", run["model"], "--runtime", "onnxruntime")
    scores: dict[bool, list[float]] = {True: [], False: []}  # by whether the part is defective
    hits: dict[bool, list[bool]] = {True: [], False: []}
    by_kind: dict[str, list[bool]] = {}
    for entry, (_, mask, kind) in zip(predicted["masks"], test, strict=True):
        truth, marked = defect_in(mask), defect_in(folder / entry["mask"])
        is_defective = bool(truth.any())
        scores[is_defective].append(entry["score"])
        hits[is_defective].append(bool((marked & truth if is_defective else marked).any()))
        if is_defective:
            by_kind.setdefault(kind + " (no label)" * (kind not in labelled), []).append(hits[True][-1])
    return {
        "caught": float(np.mean(hits[True])),
        "flagged": float(np.mean(hits[False])),
        "auroc": stats.mannwhitneyu(scores[True], scores[False])[0] / len(scores[True]) / len(scores[False]),
        "images_per_second": len(test) / predicted["seconds"],
        "released": float(run["status"] == "pushed"),
        **{kind: float(np.mean(caught)) for kind, caught in sorted(by_kind.items())},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    for name, default in {"defective": 8, "clean": 22, "good": 100, "seconds": 100, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        print({name: round(float(value), 3) for name, value in measure(parser.parse_args(), Path(scratch)).items()})
