"""Remembers which pictures have been test images, so that renaming files or growing a tiny set can't train on them."""

import json

from maskline.modules.data.survey import Survey
from maskline.modules.files import write_atomically
from maskline.pipeline.workdir import Workdir

_FILE = "held-out.json"


def held_out_pictures(workdir: Workdir) -> frozenset[bytes]:
    path = workdir.root / _FILE
    return frozenset(map(bytes.fromhex, json.loads(path.read_bytes()) if path.exists() else []))


def remember_test_pictures(survey: Survey, workdir: Workdir) -> None:
    pictures = held_out_pictures(workdir) | {s.facts.image_digest for s in survey.samples if s.split == "test"}
    write_atomically(workdir.root / _FILE, json.dumps(sorted(picture.hex() for picture in pictures)))
