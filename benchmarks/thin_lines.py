"""Draws a data set of thin things: faint curved lines, about five pixels wide, in large textured images.

python benchmarks/thin_lines.py FOLDER

Beside them lie lines that are as dark but thinner, and are background. So a shrunk image can't tell the two apart.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

SIDE = 768
COUNTS = {"train": 36, "val": 12, "test": 12}


def lines(random: np.random.Generator, count: int, widths: tuple[int, int]) -> np.ndarray:
    picture = Image.new("L", (SIDE, SIDE))
    for _ in range(count):
        angles = random.uniform(0, 2 * np.pi) + np.cumsum(random.normal(0, 0.15, 60))
        points = random.uniform(0, SIDE, 2) + np.cumsum(8 * np.stack([np.cos(angles), np.sin(angles)], 1), 0)
        ImageDraw.Draw(picture).line(points.ravel().tolist(), 255, int(random.integers(*widths)), joint="curve")
    return np.asarray(picture) > 0


def pair(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    mask, others = lines(random, 6, (4, 7)), lines(random, 6, (1, 3))
    texture = sum(ndimage.gaussian_filter(random.normal(0, 20 * blur, mask.shape), blur) for blur in (1, 4, 30))
    image = 130 + texture - 30 * ndimage.gaussian_filter((mask | others).astype(float), 0.6)
    return image.clip(0, 255).astype(np.uint8), 255 * mask.astype(np.uint8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    root, random = parser.parse_args().folder, np.random.default_rng(0)
    for split, count in COUNTS.items():
        for number in range(count):
            for kind, pixels in zip(("images", "masks"), pair(random), strict=True):
                (root / split / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / split / kind / f"{split}_{number}.png")
