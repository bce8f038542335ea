"""Turns a source into a path on this machine."""

import os
from pathlib import Path

from maskline.modules.config.data import Source
from maskline.modules.errors import InputError
from maskline.modules.events import Listener


def source_name(source: Source) -> str:
    return source.name or os.path.basename(os.path.abspath(source.path))


def absolute(source: Source) -> Source:
    return source.model_copy(update={"path": os.path.abspath(os.path.expanduser(source.path))})


def fetch(source: Source, listener: Listener) -> Path:
    path = Path(source.path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.\nGive --data a folder that holds images and their masks.")
    return path
