"""Remembers the pairs that a tiny set lent to `test`, so that they stay there when the set grows."""

import json

from maskline.modules.config.schema import Config
from maskline.pipeline.workdir import Workdir, write_atomically

_FILE = "held-out.json"


def _remembered(workdir: Workdir) -> list[str]:
    path = workdir.root / _FILE
    return json.loads(path.read_bytes()) if path.exists() else []


def with_held_out(config: Config, workdir: Workdir) -> Config:
    names = (*config.data.hold_out, *_remembered(workdir))
    return config.model_copy(update={"data": config.data.model_copy(update={"hold_out": names})})


def remember(names: list[str], workdir: Workdir) -> None:
    if names:
        write_atomically(workdir.root / _FILE, json.dumps(sorted({*names, *_remembered(workdir)})))
