"""Remembers the masks that models have suggested, since labelling tools drop any mark on them."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from maskline.modules.data.decoding.pair_facts import picture_digest
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.survey.splits import Areas, areas_of
from maskline.modules.evaluation.confusion import count_values

_FILE = "model-labelled.jsonl"


def remember_suggestion(workdir: Path, image: Raster, mask: np.ndarray) -> None:
    areas = areas_of(count_values(mask if image.missing is None else mask[~image.missing], 256))
    with (workdir / _FILE).open("a") as file:  # one short write, so that a server and a command can share the file
        file.write(f"\n{json.dumps([picture_digest(image).hex(), areas])}")


def suggestions_in(workdir: Path) -> dict[bytes, set[Areas]]:
    """By the picture's digest."""
    found, path = defaultdict(set), workdir / _FILE
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError):  # a kill may have cut it short
            picture, areas = json.loads(line)
            found[bytes.fromhex(picture)].add(tuple(areas))
    return dict(found)
