"""Trains on strokes that cover 5% of the pixels, and on the full masks. Both are scored on full test masks.

Usage: python benchmarks/scribbles.py DATA FOLDER [SECONDS]
"""

import json
import sys
from pathlib import Path

import numpy as np
from measuring import maskline, measure
from PIL import Image, ImageDraw
from relabelling import read_pairs, write_pair

SHARE, WIDTH, UNLABELLED = 0.05, 5, 255


def strokes_on(mask: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Wandering lines. Each starts in a class, in turn, and marks only that class, as a person would."""
    result, classes = np.full_like(mask, UNLABELLED), np.unique(mask[mask != UNLABELLED])
    places = {index: np.argwhere(mask == index) for index in classes}
    for number in range(1000):
        if (result != UNLABELLED).mean() >= SHARE:
            break
        index, canvas = classes[number % len(classes)], Image.new("1", list(mask.shape[::-1]))
        angles = random.uniform(0, 2 * np.pi) + np.cumsum(random.normal(0, 0.3, 12))
        steps = min(mask.shape) / 30 * np.stack([np.cos(angles), np.sin(angles)], 1)
        points = random.choice(places[index])[::-1] + np.cumsum(steps, 0) - steps[0]
        ImageDraw.Draw(canvas).line(points.ravel().tolist(), 1, WIDTH)
        result[np.asarray(canvas) & (mask == index)] = index
    return result


def main(data: str, home: str, seconds: str = "120") -> None:
    pairs, random = read_pairs(data)[0], np.random.default_rng(0)
    for kind in ("strokes", "full"):
        folder = Path(home, kind)
        for at, pair in enumerate(pairs):
            mask = strokes_on(pair.mask, random) if kind == "strokes" and pair.split != "test" else pair.mask
            write_pair(folder / "data" / pair.split, str(at), pair.image, mask)
        options = ["--workdir", str(folder / "work"), "--time-budget", seconds, "--json"]
        result = json.loads(measure(maskline("run", "--data", str(folder / "data"), *options), interval=2).output)
        print(f"{kind}: mIoU {result['metrics']['miou']:.3f}, {result['status']}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
