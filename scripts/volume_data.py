"""Writes the sample stacks of docs/volumes.md: python scripts/volume_data.py FOLDER"""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

SPACING = (1.0, 0.5, 0.5)  # micrometres: between slices, and a pixel's sides
UNLABELLED = 255


def draw_nuclei(seed: int, shape: tuple[int, int, int] = (24, 48, 56)) -> tuple[np.ndarray, np.ndarray]:
    """Draws a 16-bit stack of bright balls that don't touch, and its mask."""
    random, places = np.random.default_rng(seed), np.moveaxis(np.indices(shape), 0, -1) * SPACING
    centres: list[np.ndarray] = []
    for centre in random.uniform(4, np.multiply(shape, SPACING) - 4, (12, 3)):
        if all(np.linalg.norm(centre - other) > 10 for other in centres):
            centres.append(centre)
    mask = np.any([np.linalg.norm(places - centre, axis=-1) < random.uniform(3, 4) for centre in centres], axis=0)
    image = ndimage.gaussian_filter(mask * 1.0, 0.7) + random.normal(0.5, 0.1, shape)
    return (image.clip(0) * random.uniform(1000, 4000)).astype(np.uint16), mask.astype(np.uint8)


def save_stack(path: Path, voxels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    about = {"axes": "ZYX", "spacing": SPACING[0], "unit": "um"}
    tifffile.imwrite(path, voxels, imagej=True, resolution=(1 / SPACING[2], 1 / SPACING[1]), metadata=about)


def write_stacks(folder: Path) -> None:
    """The same files every time. Only every third slice is labelled."""
    for seed in range(10):
        image, mask = draw_nuclei(seed)
        mask[np.arange(len(mask)) % 3 > 0] = UNLABELLED
        save_stack(folder / f"stacks/images/embryo_{seed}.tif", image)
        save_stack(folder / f"stacks/masks/embryo_{seed}.tif", mask)
    for seed in (100, 101):
        save_stack(folder / f"new-stacks/embryo_{seed}.tif", draw_nuclei(seed)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_stacks(parser.parse_args().folder)
