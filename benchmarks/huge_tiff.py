"""The time and the peak memory of `predict` on a huge TIFF, which is laid together from copies of one image.

python benchmarks/huge_tiff.py WORKDIR IMAGE

It also holds the tiled mask of a part that fits in memory against the mask from one pass over all of that part.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from measuring import maskline, measure

from maskline import load_model
from maskline.modules.data.decoding.images import read_image

_TILE, _PART = 512, 2000


def mosaic(image: np.ndarray, top: int, left: int, side: int) -> np.ndarray:
    """The copies are mirrored, so that their edges meet."""
    rows, columns = (np.arange(at, at + side) % (2 * size) for at, size in zip((top, left), image.shape, strict=False))
    return np.pad(image, [(0, len(image)), (0, image.shape[1]), (0, 0)], "symmetric")[rows][:, columns]


def agreement(path: str, part: np.ndarray) -> tuple[float, float]:
    """Of all pixels, and of those that either mask marks."""
    model = load_model(path)
    tiled, geometry = model(part).mask, model.card.geometry
    whole = geometry.model_copy(update={"height": 8 * _PART, "width": 8 * _PART})
    model.card = model.card.model_copy(update={"geometry": whole})
    untiled = model(part).mask
    marked = (tiled != model.card.background) | (untiled != model.card.background)
    return float(np.mean(tiled == untiled)), float(np.mean((tiled == untiled)[marked]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="one that was trained on patches")
    parser.add_argument("image", type=Path)
    parser.add_argument("--side", type=int, default=20_000)
    options = parser.parse_args()
    image, starts = read_image(options.image).pixels, range(0, options.side, _TILE)
    both = agreement(options.model, mosaic(image, 0, 0, _PART))
    print("Tiled and untiled agree on {:.4%} of the pixels, and {:.2%} of the foreground.".format(*both), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        tiles = (mosaic(image, top, left, _TILE) for top in starts for left in starts)
        shape = (options.side, options.side, *image.shape[2:] * (image.shape[2] > 1))
        layout = {"tile": (_TILE, _TILE), "compression": "zlib", "compressionargs": {"level": 1}}
        tifffile.imwrite(path := f"{scratch}/huge.tif", tiles, shape=shape, dtype=image.dtype, **layout)
        run = measure(maskline("predict", path, "--model", options.model, "--out", f"{scratch}/out", "--regions"))
    print(f"{run.output}{options.side:,} pixels a side: {run.seconds:.0f} s, {run.megabytes:,.0f} MB")
