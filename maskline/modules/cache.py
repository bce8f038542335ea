"""Where Maskline keeps what it can fetch or make again."""

import hashlib
import os
from pathlib import Path


def cache_folder(kind: str, key: str) -> Path:
    """A path for one thing of a kind. It is not created."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maskline"
    root = Path(os.environ.get("MASKLINE_CACHE") or default).absolute()
    return root / kind / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
