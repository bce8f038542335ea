"""Generates the demo: brushed surfaces with scratches and spots."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CLASSES = ("background", "scratch", "spot")


def write_demo(folder: Path, count: int = 160, side: int = 96) -> None:
    """Writes the same files every time. An existing folder is left as it is, so that people can edit it."""
    if folder.exists():
        return
    staging = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    for name in ("images", "masks"):
        (staging / name).mkdir(parents=True)
    for index in range(count):
        image, mask = _surface(np.random.default_rng(index), side)
        Image.fromarray(image).save(staging / "images" / f"surface_{index:03}.png")
        Image.fromarray(mask).save(staging / "masks" / f"surface_{index:03}.png")
    (staging / "classes.txt").write_text("\n".join(CLASSES) + "\n")
    staging.rename(folder)


def _surface(random: np.random.Generator, side: int) -> tuple[np.ndarray, np.ndarray]:
    def noise(rows: int, columns: int) -> np.ndarray:
        coarse = Image.fromarray(random.normal(size=(rows, columns)).astype(np.float32))
        return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))

    grain = noise(side, 6) if random.random() < 0.5 else noise(6, side)
    grey = random.uniform(100, 150) + 7 * grain + 12 * noise(3, 3) + 4 * noise(side, side)
    image = grey[..., None] * random.uniform(0.92, 1.08, 3)

    mask = Image.new("L", (side, side))
    draw = ImageDraw.Draw(mask)
    for _ in range(random.integers(0, 3)):
        angles = random.uniform(0, 2 * np.pi) + np.cumsum(random.normal(0, 0.2, 5))
        steps = np.stack([np.cos(angles), np.sin(angles)], axis=1) * side / 8
        points = random.uniform(0.2, 0.8, 2) * side + np.cumsum(steps, axis=0) - steps.sum(axis=0) / 2
        draw.line(points.ravel().tolist(), fill=1, width=int(random.integers(3, 5)), joint="curve")
    for _ in range(random.integers(0, 3)):
        centre, radii = random.uniform(0.1, 0.9, 2) * side, random.uniform(3, 8, 2)
        draw.ellipse([*(centre - radii), *(centre + radii)], fill=2)

    for value, tint in ((1, (55, 55, 60)), (2, (-25, -50, -65))):
        shape = Image.fromarray((np.asarray(mask) == value).astype(np.uint8) * 255)
        soft = np.asarray(shape.filter(ImageFilter.GaussianBlur(0.7))) / 255
        image += soft[..., None] * np.array(tint) * random.uniform(0.6, 1.2)
    return image.clip(0, 255).astype(np.uint8), np.asarray(mask)
