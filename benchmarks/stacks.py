"""What a stack costs against single files: in accuracy from a few labelled slices, and in memory.

python benchmarks/stacks.py sparse ISBI [--seconds 100]
python benchmarks/stacks.py memory [--slices 50 500]

ISBI has the folders image/ and label/, with a numbered PNG for each slice.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from measuring import maskline, measure
from PIL import Image

_EVERY, _UNLABELLED, _SIDE = 3, 128, 1024


def save_stack(path: Path, slices: Iterator[np.ndarray], shape: tuple[int, ...]) -> None:
    path.parent.mkdir(parents=True)
    tifffile.imwrite(path, slices, shape=shape, dtype=np.uint8, imagej=True, metadata={"axes": "ZYX"})


def miou(truth: np.ndarray, predicted: np.ndarray) -> float:
    sides = [(truth == value, predicted == value) for value in np.unique(truth)]
    return round(float(np.mean([(true & said).sum() / (true | said).sum() for true, said in sides])), 4)


def sparse(isbi: Path, seconds: int, home: Path) -> None:
    files = sorted((isbi / "label").glob("*.png"), key=lambda file: int(file.stem))
    images, masks = (
        np.stack([np.asarray(Image.open(isbi / kind / file.name).convert("L")) for file in files])
        for kind in ("image", "label")
    )
    labelled = np.arange(len(files)) % _EVERY == 0
    save_stack(home / "stack/images/isbi.tif", iter(images), images.shape)
    save_stack(home / "stack/masks/isbi.tif", iter(np.where(labelled[:, None, None], masks, _UNLABELLED)), masks.shape)
    for at in range(len(files)):
        places = {"files/images": images, "files/masks": masks} if labelled[at] else {"others": images}
        for folder, slices in places.items():
            (home / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(slices[at]).save(home / folder / f"{at:02}.png")
    for name, given in (("stack", "stack/images"), ("files", "others")):
        workdir, out = ("--workdir", str(home / f"{name}-work")), home / f"{name}-out"
        measure(maskline("run", "--data", str(home / name), "--time-budget", str(seconds), *workdir), 5)
        measure(maskline("predict", str(home / given), "--out", str(out), *workdir))
        if name == "stack":
            predicted = tifffile.imread(out / "isbi.tif")[~labelled]
        else:
            predicted = np.stack([np.asarray(Image.open(file)) for file in sorted(out.glob("*.png"))])
        print(f"As {name}: mIoU {miou(masks[~labelled], predicted)} on the slices with no label", flush=True)


def balls(depth: int) -> Iterator[np.ndarray]:
    """Gives the slices through some balls."""
    centres = np.random.default_rng(0).uniform(0, (depth, _SIDE, _SIDE), (2 * depth, 3))
    rows, columns = np.ogrid[:_SIDE, :_SIDE]
    for at in range(depth):
        inside = np.zeros((_SIDE, _SIDE), bool)
        for z, y, x in centres[np.abs(centres[:, 0] - at) < 20]:
            inside |= (rows - y) ** 2 + (columns - x) ** 2 < 400 - (z - at) ** 2
        yield inside.view(np.uint8)


def memory(depth: int, home: Path) -> None:
    random, shape = np.random.default_rng(0), (depth, _SIDE, _SIDE)
    noisy = (100 * inside + random.integers(0, 64, inside.shape, np.uint8) for inside in balls(depth))
    save_stack(home / "data/images/balls.tif", noisy, shape)
    save_stack(home / "data/masks/balls.tif", balls(depth), shape)
    shared = ("--workdir", str(home / "work"), "--json")
    for arguments in (
        ("check", str(home / "data")),
        ("run", "--data", str(home / "data"), "--time-budget", "20"),
        ("predict", str(home / "data/images"), "--out", str(home / "out"), "--regions"),
    ):
        found = measure(maskline(*arguments, *shared), 1 if arguments[0] == "run" else 0.25)
        steps = json.loads(found.output)["seconds"] if arguments[0] == "run" else ""
        print(f"{depth} slices, {arguments[0]}: {found.megabytes:,.0f} MB, {found.seconds:.0f} s {steps}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("sparse", "memory"))
    parser.add_argument("isbi", type=Path, nargs="?")
    parser.add_argument("--seconds", type=int, default=100)
    parser.add_argument("--slices", type=int, nargs="+", default=(50, 500))
    options = parser.parse_args()
    for depth in options.slices if options.what == "memory" else [0]:
        with tempfile.TemporaryDirectory() as scratch:
            memory(depth, Path(scratch)) if depth else sparse(options.isbi, options.seconds, Path(scratch))
