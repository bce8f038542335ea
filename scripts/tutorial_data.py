"""Writes the sample photos, masks and settings of docs/tutorial.md: python scripts/tutorial_data.py FOLDER"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SETTINGS = """\
model:
  encoder: none   # no pretrained weights, so nothing is downloaded
  depth: 2        # a very small U-Net
  width: 8
train:
  steps: 250      # a fixed length, however fast the computer is
  learning_rate: 0.01
"""

SIDE = 96
CLEAN, BRIGHT, DARK = 0, 70, -70  # how much a scratch changes the grey level
SCRATCH_WIDTH, THICK_BRUSH = 4, 14

# The names of these three hash into the test split. So the first model never trains on a dark scratch, and the second
# is better by far more than processors differ in their rounding.
DARK_IN_WEEK_1 = (5, 13, 32)


def write_tutorial(folder: Path) -> None:
    """The same files every time."""
    write_week(folder, 1, [DARK if number in DARK_IN_WEEK_1 else BRIGHT for number in range(40)], SCRATCH_WIDTH)
    write_week(folder, 2, [DARK if number % 3 else BRIGHT for number in range(60)], SCRATCH_WIDTH)
    # Most masks are then too thick, so the third model is sure to learn the mistake.
    write_week(folder, 3, [DARK if number % 2 else BRIGHT for number in range(200)], THICK_BRUSH)
    (folder / "week1/classes.txt").write_text("background\nscratch\n")
    (folder / "quick.yaml").write_text(SETTINGS)

    (folder / "new-photos").mkdir()
    for number, (name, shade) in enumerate({"bright": BRIGHT, "clean": CLEAN, "dark": DARK}.items()):
        photo, _ = draw_part(np.random.default_rng([4, number]), shade, SCRATCH_WIDTH)
        photo.save(folder / "new-photos" / f"{name}.png")


def write_week(folder: Path, week: int, shades: list[int], brush: int) -> None:
    """One part in four is left without its scratch."""
    images, masks = folder / f"week{week}/images", folder / f"week{week}/masks"
    images.mkdir(parents=True)
    masks.mkdir()
    for number, shade in enumerate(shades):
        photo, mask = draw_part(np.random.default_rng([week, number]), CLEAN if number % 4 == 2 else shade, brush)
        photo.save(images / f"week{week}_{number:03}.png")
        mask.save(masks / f"week{week}_{number:03}.png")


def draw_part(random: np.random.Generator, shade: int, brush: int) -> tuple[Image.Image, Image.Image]:
    """A photo of brushed metal, and its mask as drawn with a brush of that width."""

    def noise(rows: int, columns: int) -> np.ndarray:
        coarse = Image.fromarray(random.normal(size=(rows, columns)).astype(np.float32))
        return np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))

    angles = random.uniform(0, 2 * np.pi) + np.cumsum(random.normal(0, 0.2, 6))
    path = np.cumsum(np.stack([np.cos(angles), np.sin(angles)], axis=1) * SIDE / 10, axis=0)
    path += random.uniform(0.35, 0.65, 2) * SIDE - path.mean(axis=0)

    def stroke(width: int) -> Image.Image:
        canvas = Image.new("L", (SIDE, SIDE))
        if shade != CLEAN:
            ImageDraw.Draw(canvas).line(path.ravel().tolist(), fill=255, width=width, joint="curve")
        return canvas

    metal = random.uniform(115, 140) + 6 * noise(SIDE, 6) + 7 * noise(3, 3) + 3 * noise(SIDE, SIDE)
    scratch = np.asarray(stroke(SCRATCH_WIDTH).filter(ImageFilter.GaussianBlur(0.7))) / 255
    return Image.fromarray((metal + shade * scratch).clip(0, 255).astype(np.uint8)), stroke(brush)


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the tutorial's sample photos, masks and settings.")
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} already exists. Delete it, or name another folder.")
    write_tutorial(folder)
    print(f"Wrote the tutorial's files to {folder}")


if __name__ == "__main__":
    main()
