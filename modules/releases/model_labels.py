"""Remembers the masks that models have suggested, since labelling tools drop any mark on them."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from maskline.modules.data.survey.splits import Areas, areas_of
from maskline.modules.evaluation.confusion import count_values

_FILE = "model-labelled.jsonl"


def remember_suggestion(workdir: Path, picture: bytes, mask: np.ndarray, background: int) -> None:
    areas = areas_of(count_values(mask, 256), background)
    with (workdir / _FILE).open("a") as file:  # one short write, so that a server and a command can share the file
        file.write(f"\n{json.dumps([picture.hex(), areas])}")


def suggestions_in(workdir: Path) -> dict[bytes, set[Areas]]:
    """By the picture's digest."""
    found, path = defaultdict(set), workdir / _FILE
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError):  # a kill may have cut it short
            picture, areas = json.loads(line)
            found[bytes.fromhex(picture)].add(tuple(areas))
    return dict(found)
