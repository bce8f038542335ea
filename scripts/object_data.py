"""Writes the sample images of docs/objects.md: python scripts/object_data.py FOLDER"""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

MICROMETRES = 0.5  # a pixel's side


def draw_cells(seed: int, size: tuple[int, int] = (96, 112)) -> tuple[np.ndarray, np.ndarray]:
    """Draws a 16-bit image of round cells, most of which touch, and a mask that numbers them."""
    random, (rows, columns) = np.random.default_rng(seed), np.indices(size)
    discs: list[np.ndarray] = []  # row, column and radius
    for disc in random.uniform((0, 0, 6), (*size, 13), (int(random.uniform(2, 8) * rows.size / 1000), 3)):
        if all(np.hypot(*(disc - other)[:2]) > 0.8 * (disc[2] + other[2]) for other in discs):
            discs.append(disc)
    nearness = np.array([1 - np.hypot(rows - row, columns - column) / radius for row, column, radius in discs])
    numbers = (nearness.argmax(0) + 1) * (nearness.max(0) > 0)
    glow = random.uniform(2000, 4000, len(discs) + 1)[numbers] * np.sqrt(nearness.max(0).clip(0))
    image = 800 + ndimage.gaussian_filter(glow, 0.8) + random.normal(0, 100, size)
    return image.astype(np.uint16), numbers.astype(np.uint16)


def write_cells(folder: Path) -> None:
    """The same files every time. The masks lie beside their images, as Cellpose saves them."""
    for name, seeds in (("cells", range(60)), ("new-cells", range(100, 106))):
        (folder / name).mkdir(parents=True)
        for seed in seeds:
            image, numbers = draw_cells(seed)
            scale = {"resolution": (1 / MICROMETRES,) * 2, "metadata": {"unit": "um"}}
            tifffile.imwrite(folder / name / f"well_{seed:03}.tif", image, imagej=True, **scale)
            if name == "cells":
                tifffile.imwrite(folder / name / f"well_{seed:03}_masks.tif", numbers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_cells(parser.parse_args().folder)
