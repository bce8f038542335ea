import numpy as np
import pytest
from PIL import Image, ImageDraw

from maskline import load_config
from tests.samples import command_json, random_for, save, sets, write_learnable


def write_dagm(root, count=60, side=96):
    """Noise, with a dark blotch on two images in three."""
    for number in range(count):
        random, folder = random_for(number), root / ("Train" if number < count * 0.7 else "Test")
        mask = Image.new("L", (side, side))
        if number % 3:
            centre, radii = random.uniform(0.25, 0.75, 2) * side, random.uniform(0.1, 0.2, 2) * side
            ImageDraw.Draw(mask).ellipse([*(centre - radii), *(centre + radii)], fill=255)
            save(folder / f"Label/{number:04}_label.PNG", mask)
        image = random.normal(150, 20, (side, side)) - 0.25 * np.asarray(mask)
        save(folder / f"{number:04}.PNG", image.clip(0, 255).astype(np.uint8))
    return root


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "write"), [("azure-pets", write_learnable), ("nvidia-dagm", write_dagm)])
def test_a_preset_passes_the_gate_with_only_size_batch_and_steps_overridden(tmp_path, preset, write):
    settings = sets("model.input_size=48", "train.batch_size=4", "train.steps=150")
    assert command_json("run", "--data", write(tmp_path / "data"), "--config", preset, *settings, cwd=tmp_path)[
        "version"
    ]


def test_everything_listed_can_be_chosen():
    listed = command_json("list")
    assert {"azure-pets", "nvidia-dagm"} <= set(listed["presets"])
    assert len({load_config(preset).model_dump_json() for preset in listed["presets"]}) == len(listed["presets"])
    for name in listed["losses"]:
        assert load_config(overrides=f"train.loss={name}").train.loss == {name: 1}
    assert command_json("list", "settings", "--config", "nvidia-dagm")["train.decay_steps"]["value"] == 500
