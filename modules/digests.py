"""Digests of values, files and the code."""

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def code_version() -> dict[str, str | None]:
    """For the lineage. The digest tells an edited checkout from the release whose number it carries."""
    files = [*_PACKAGE.glob("*.py"), *_PACKAGE.glob("*/**/*.py")]  # `**` alone would not enter a checkout's links
    source = {file.relative_to(_PACKAGE).as_posix(): file.read_text("utf-8") for file in files}
    return {"maskline": _installed("maskline"), "digest": digest(source)} | {
        name: _installed(name) for name in ("tfx", "tensorflow")
    }


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
