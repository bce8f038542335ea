"""Spoils a tenth of a data set's masks in five ways, and counts how many `audit` puts in the first fifth of its list.

Usage: python benchmarks/spoiled_labels.py DATA FOLDER [SEED]
The spoiled copy and the workdir go in FOLDER. A second call reuses the folds' predictions.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from measuring import maskline, measure
from relabelling import read_pairs, write_pair
from scipy import ndimage

KINDS = ("missed object", "shifted mask", "box for an outline", "swapped classes", "another image's mask")


def spoiled(kind: str, mask: np.ndarray, other: np.ndarray, classes: int, random: np.random.Generator) -> np.ndarray:
    """The background is 0."""
    regions, result = ndimage.label(mask > 0, np.ones((3, 3)))[0], mask.copy()
    if kind == "missed object":
        result[regions == 1 + np.bincount(regions.ravel())[1:].argmax()] = 0
    elif kind == "shifted mask":
        angle, reach = random.uniform(0, 2 * np.pi), random.uniform(0.05, 0.12) * min(mask.shape)
        result = ndimage.shift(mask, np.rint(reach * np.array([np.sin(angle), np.cos(angle)])), order=0)
    elif kind == "box for an outline":
        for box in ndimage.find_objects(regions):
            result[box] = 1 + np.bincount(mask[box].ravel())[1:].argmax()
    elif kind == "swapped classes":
        first, second = random.choice(classes, 2, replace=False)
        result[mask == first], result[mask == second] = second, first
    else:
        rows, columns = (np.arange(ours) * theirs // ours for ours, theirs in zip(mask.shape, other.shape, strict=True))
        result = other[rows][:, columns]
    return result


def main(data: str, home: str, seed: str = "0") -> None:
    folder, random = Path(home), np.random.default_rng(int(seed))
    pairs, classes = read_pairs(data)
    drawn = [at for at, pair in enumerate(pairs) if pair.mask.any()]
    chosen = {at: KINDS[order % 5] for order, at in enumerate(random.choice(drawn, len(pairs) // 10, replace=False))}
    for at, pair in enumerate(pairs):
        other = pairs[random.choice([index for index in drawn if index != at])].mask
        mask = spoiled(chosen[at], pair.mask, other, classes, random) if at in chosen else pair.mask
        write_pair(folder / "data", str(at), pair.image, mask)

    options = ["--workdir", str(folder / "work"), "--time-budget", "5m", "--set", "data.background=0", "--json"]
    audit = measure(maskline("audit", "--data", str(folder / "data"), *options), interval=2)
    ranked = [(chosen.get(int(Path(pair["image"]).stem)), pair) for pair in json.loads(audit.output)["pairs"]]
    found = Counter(kind for kind, _ in ranked[: len(pairs) // 5] if kind)
    named = Counter(kind for kind, pair in ranked if kind == pair["finding"])
    print(f"{audit.seconds:.0f} s, {audit.megabytes:,.0f} MB; the first fifth has {found.total()} of {len(chosen)}")
    for kind, count in Counter(chosen.values()).items():
        print(f"  {kind}: {found[kind]} of {count} found, {named[kind]} named rightly")
    suspects = [kind for kind, pair in ranked if pair["suspect"]]
    print(f"{len(suspects)} suspects, of which {sum(map(bool, suspects))} were spoiled")


if __name__ == "__main__":
    main(*sys.argv[1:])
