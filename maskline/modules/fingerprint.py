"""Digests of content, settings and code: what caches, and the test for an unchanged run, rest on."""

import hashlib
import json
from pathlib import Path
from typing import Any

from maskline.modules.config.schema import Config

_MODULES = Path(__file__).parent
DATA_CODE = ("data", "preprocessing")
TRAINING_CODE = (*DATA_CODE, "models", "training", "serving/export.py")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def code_digest(parts: tuple[str, ...]) -> str:
    files = [file for part in parts for file in (_MODULES / part, *(_MODULES / part).rglob("*.py"))]
    return digest({file.relative_to(_MODULES).as_posix(): file.read_text("utf-8") for file in files if file.is_file()})


def training_settings(config: Config) -> dict[str, Any]:
    """The part of the config that the Trainer sees. Defaults are left out, so a new key changes nothing."""
    settings = config.model_dump(mode="json", include={"model", "train", "runtime", "seed"}, exclude_defaults=True)
    return {key: value for key, value in settings.items() if value != {}}


def fingerprint(data_digest: str, config: Config) -> str:
    return digest([data_digest, training_settings(config), code_digest(TRAINING_CODE)])
