"""Digests of content, settings and code: what caches, and the test for an unchanged run, rest on."""

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any

from maskline.modules.cache import file_digest
from maskline.modules.config.runtime import AFFECT_THE_MODEL, RuntimeConfig
from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError
from maskline.modules.models.pretrained import RANDOM, is_hub_model, local_file

_MODULES = Path(__file__).parent
DATA_CODE = ("data", "preprocessing")
_IN_THE_SERVED_GRAPH = ("serving/export.py", "serving/tiles.py", "serving/decision.py")
TRAINING_CODE = (*DATA_CODE, "models", "planning", "training", *_IN_THE_SERVED_GRAPH)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def code_digest(parts: tuple[str, ...]) -> str:
    files = [file for part in parts for file in (_MODULES / part, *(_MODULES / part).rglob("*.py"))]
    return digest({file.relative_to(_MODULES).as_posix(): file.read_text("utf-8") for file in files if file.is_file()})


def code_version() -> dict[str, str | None]:
    """The digest tells an edited checkout from the release whose number it carries."""
    return {"maskline": _installed("maskline"), "digest": code_digest(("..",))} | {
        name: _installed(name) for name in ("tfx", "tensorflow")
    }


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def training_settings(config: Config) -> dict[str, Any]:
    """The part of the config that the Trainer sees. Defaults are left out, so a new key changes nothing."""
    runtime = set(RuntimeConfig.model_fields) - {"metadata_store", "beam_options"}
    return _stated(config, {"model": True, "train": True, "runtime": runtime, "seed": True})


def _stated(config: Config, parts: dict[str, Any]) -> dict[str, Any]:
    def pruned(settings: dict[str, Any]) -> dict[str, Any]:
        inner = {key: pruned(value) if isinstance(value, dict) else value for key, value in settings.items()}
        return {key: value for key, value in inner.items() if value != {}}

    return pruned(config.model_dump(mode="json", include=parts, exclude_defaults=True))


def initial_weights_digest(config: Config) -> str | None:
    """Of the file or folder named. `live` has none, or each push would make the next run train again."""
    if config.train.initial_weights in (None, "live"):
        source = config.model.encoder_weights or RANDOM
        return None if source == RANDOM or is_hub_model(source) else file_digest(local_file(source))
    path = Path(config.train.initial_weights or "")
    files = [path] if path.is_file() else sorted([*path.glob("variables/*"), *path.glob("**/step-*.npz")])
    if not files:
        raise InputError(
            f"train.initial_weights is {path}, where there is no model or checkpoint.\n"
            "Give `live`, a folder such as maskline-work/serving/1, a checkpoint, or a folder of checkpoints."
        )
    return digest([file_digest(file) for file in files])


def fingerprint(data_digest: str, config: Config) -> str:
    settings = _stated(config, {"model": True, "train": True, "runtime": AFFECT_THE_MODEL, "seed": True})
    return digest([data_digest, settings, initial_weights_digest(config), code_digest(TRAINING_CODE)])
