"""Writes the sample photos of docs/inspection.md: python scripts/inspection_data.py FOLDER"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIDE = 96


def draw_part(seed: tuple[int, int], has_crack: bool) -> tuple[Image.Image, Image.Image]:
    """Draws brushed metal and its mask. Every part has harmless pits and streaks, which are as dark as a crack."""
    random = np.random.default_rng(seed)
    grain = Image.fromarray(random.integers(0, 256, (SIDE, SIDE // 8), np.uint8)).resize((SIDE, SIDE))
    marks, mask = Image.new("L", (SIDE, SIDE)), Image.new("L", (SIDE, SIDE))
    for x, y, length in random.integers(2, (SIDE, SIDE, 14), (random.integers(2, 9), 3)).tolist():
        ImageDraw.Draw(marks).ellipse((x, y, x + length, y + 2), fill=int(random.integers(120, 256)))
    if has_crack:
        start, steps = random.uniform((24, 8), (SIDE - 24, SIDE - 56)), random.uniform((-9, 6), (9, 11), (5, 2))
        for picture in (marks, mask):
            ImageDraw.Draw(picture).line((start + steps.cumsum(0)).ravel().tolist(), fill=255, width=3)
    shade = random.uniform(110, 150) + 0.2 * np.asarray(grain) + random.normal(0, 4, (SIDE, SIDE))
    photo = shade - 0.35 * np.asarray(marks.filter(ImageFilter.GaussianBlur(0.6)))
    return Image.fromarray(photo.clip(0, 255).astype(np.uint8)), mask


def write_parts(folder: Path) -> None:
    """The same files every time."""
    for name in ("good", "line", "labelled/images", "labelled/masks"):
        (folder / name).mkdir(parents=True)
    for number in range(120):
        draw_part((0, number), False)[0].save(folder / f"good/good_{number:03}.png")
    for number in range(60):
        is_cracked = number % 4 == 0
        photo, mask = draw_part((1, number), is_cracked)
        photo.save(folder / f"line/part_{number:02}.png")
        if is_cracked:
            photo.save(folder / f"labelled/images/part_{number:02}.png")
            mask.save(folder / f"labelled/masks/part_{number:02}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_parts(parser.parse_args().folder)
