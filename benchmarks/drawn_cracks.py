"""Draws thin cracks on tall images of real surfaces, for benchmarks/inspection.py.

python benchmarks/drawn_cracks.py MANIFEST FOLDER

The surfaces are the good parts of the manifest's `train`. Its column `group` keeps photos of one part in one split.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from inspection import defect_in
from PIL import Image, ImageDraw
from scipy import ndimage

SIZE = (500, 1260)  # width and height
COUNTS = {"train": (40, 200), "test": (40, 120)}  # of cracked parts, and of good ones


def crack(random: np.random.Generator) -> np.ndarray:
    picture, steps = Image.new("L", SIZE), random.integers(15, 50)
    angles = random.choice([0, np.pi]) + random.normal(0, 0.3) + random.normal(0, 0.5, steps)
    points = random.uniform(0.25, 0.75, 2) * SIZE + np.cumsum(6 * np.stack([np.cos(angles), np.sin(angles)], 1), 0)
    ImageDraw.Draw(picture).line(points.ravel().tolist(), 255, int(random.integers(2, 5)), joint="curve")
    return np.asarray(picture) > 0


def pair(random: np.random.Generator, photo: Path, is_cracked: bool) -> tuple[np.ndarray, np.ndarray]:
    surface = Image.open(photo).convert("L")
    surface = surface.rotate(90, expand=True) if surface.width > surface.height else surface
    image = np.asarray(surface.resize(SIZE, Image.Resampling.BICUBIC), float)
    mask = crack(random) if is_cracked else np.zeros(image.shape, bool)
    image *= 1 - random.uniform(0.2, 0.5) * ndimage.gaussian_filter(mask.astype(float), 0.8)
    image *= 1 + ndimage.gaussian_filter(random.normal(0, 0.2, image.shape), 0.8)  # grain, which enlarging has blurred
    return image.clip(0, 255).astype(np.uint8), 255 * mask.astype(np.uint8)


def write(manifest: Path, root: Path) -> None:
    random, home = np.random.default_rng(0), manifest.parent
    rows = [row for row in csv.DictReader(manifest.read_text().splitlines()) if row["split"] == "train"]
    good = [row for row in rows if not defect_in(home / row["mask"]).any()]
    tested = set(random.permutation(sorted({row["group"] for row in good}))[::3])
    root.mkdir(parents=True)
    lines = ["image,mask,split"]
    for split, (cracked, sound) in COUNTS.items():
        photos = [home / row["image"] for row in good if (row["group"] in tested) == (split == "test")]
        for number, at in enumerate(random.choice(len(photos), cracked + sound, replace=False)):
            names = f"{split}_{number}.png", f"{split}_{number}_mask.png"
            for name, pixels in zip(names, pair(random, photos[at], number < cracked), strict=True):
                Image.fromarray(pixels).save(root / name)
            lines.append(",".join([*names, split]))
    (root / "manifest.csv").write_text("\n".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    write(options.manifest, options.folder)
