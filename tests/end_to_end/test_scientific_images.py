"""Depth and channels survive from the files to the served model."""

import numpy as np
import pytest
from PIL import Image

from tests.exports import assert_every_format_passes
from tests.samples import QUICK, command_json, random_for, save, shapes


def faint_16_bit(mask, random):
    image = (30_000 + 24 * mask + random.integers(0, 16, mask.shape)).astype(np.uint16)
    assert len(np.unique(image >> 8)) == 1  # nothing is left of it in 8 bits
    return image


def signal_in_the_last_channel(mask, random):
    image = random.normal(size=(*mask.shape, 6)).astype(np.float32)
    image[..., 5] += 4 * mask
    return image


@pytest.mark.slow
@pytest.mark.parametrize(("make", "suffix"), [(faint_16_bit, "png"), (signal_in_the_last_channel, "tif")])
def test_it_trains_passes_the_gate_and_predicts(tmp_path, make, suffix):
    truth = {}
    for number in range(34):
        size = (1, 1) if number == 0 else (32, 40)
        mask = np.roll(shapes(number), random_for(number).integers(0, 40, 2), (0, 1))[: size[0], : size[1]]
        folder = "data" if number < 30 else "new"
        options = {"photometric": "minisblack", "planarconfig": "contig"} if suffix == "tif" else {}
        save(tmp_path / f"{folder}/images/{number}.{suffix}", make(mask.astype(int), random_for(number)), **options)
        save(tmp_path / f"{folder}/masks/{number}.png", mask * 7)
        truth[number] = mask * 7
    settings = QUICK
    assert command_json("run", "--data", "data", *settings, cwd=tmp_path)["metrics"]["miou"] > 0.85
    command_json("predict", "new/images", "--out", "out", cwd=tmp_path)
    for number in range(30, 34):
        assert np.mean(np.asarray(Image.open(tmp_path / f"out/{number}.png")) == truth[number]) > 0.95
    assert_every_format_passes(tmp_path / "maskline-work", tmp_path / "data")
