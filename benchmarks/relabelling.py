"""Reads any data set as class indices, and writes pairs with other masks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from maskline import load_config
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.survey.check import check


@dataclass(frozen=True)
class Pair:
    image: Path
    mask: np.ndarray  # class indices, with the background as 0
    split: str


def read_pairs(data: str) -> tuple[list[Pair], int]:
    """Also gives the number of classes."""
    survey = check(load_config(overrides={"data.sources": [data]}).data)
    encoder, order = RecordMaker.of(survey), np.arange(256, dtype=np.uint8)
    order[[0, encoder.description.background]] = order[[encoder.description.background, 0]]
    pairs = [Pair(Path(sample.pair.image), order[encoder.read(sample)[1]], sample.split) for sample in survey.samples]
    return pairs, len(encoder.description.classes)


def link_image(folder: Path, name: str, image: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    link = folder / f"{name}{image.suffix}"
    link.unlink(missing_ok=True)
    link.symlink_to(image.resolve())


def write_pair(folder: Path, name: str, image: Path, mask: np.ndarray) -> None:
    link_image(folder / "images", name, image)
    (folder / "masks").mkdir(exist_ok=True)
    Image.fromarray(mask).save(folder / "masks" / f"{name}.png", compress_level=1)
