"""How many of a model's test images `predict` calls unfamiliar: as they are, spoiled, and from other data sets.

Usage: python benchmarks/unfamiliar_images.py WORKDIR TEST_IMAGES [OTHER_IMAGES...]
"""

import json
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from measuring import maskline, measure
from PIL import Image, ImageFilter

from maskline import load_model
from maskline.modules.data.decoding.images import read_image
from maskline.modules.inference.predictor import logits_of
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.unfamiliarity import Examination

MOST = 100
CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blurred by 1 pixel": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "blurred by 2 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "blurred by 8 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(8)),
    "70% of the light": lambda image: image.point(lambda value: 0.7 * value),
    "50% of the light": lambda image: image.point(lambda value: 0.5 * value),
}


def some_of(folder: str) -> list[Path]:
    files = sorted(path for path in Path(folder).iterdir() if path.suffix in (".jpg", ".png"))
    return files[:: -(-len(files) // MOST)]


def share_unfamiliar(name: str, workdir: str, images: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        result = json.loads(measure(maskline("predict", images, "--workdir", workdir, "--out", out, "--json")).output)
    masks = result["masks"]
    print(f"{name}: {sum(mask['unfamiliar'] for mask in masks) / len(masks):.0%} of {len(masks)}", flush=True)


def cost(workdir: str, files: list[Path]) -> float:
    """The time of scoring, as a share of the time of the network and the resizing."""
    model, scoring, whole = load_model(workdir), 0.0, 0.0
    for file in files:
        scene, examination = Scene.of(read_image(file), model.card), Examination(model)
        started = time.process_time()
        deque(logits_of(examination, scene), 0)
        predicted = time.process_time()
        examination.result(scene)
        scoring, whole = scoring + time.process_time() - predicted, whole + predicted - started
    return scoring / whole


def main(workdir: str, tests: str, *others: str) -> None:
    mode = "L" if load_model(workdir).card.channels == 1 else "RGB"
    share_unfamiliar("as they are", workdir, tests)
    sets = [(name, tests, change) for name, change in CHANGES.items()] + [
        (other, other, Image.Image.copy) for other in others
    ]
    for name, folder, change in sets:
        with tempfile.TemporaryDirectory() as scratch:
            for file in some_of(folder):
                change(Image.open(file).convert(mode)).save(Path(scratch, f"{file.stem}.png"), compress_level=1)
            share_unfamiliar(name, workdir, scratch)
    print(f"scoring costs {cost(workdir, some_of(tests)):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
