"""A config as a compiled spec carries it: a fixed part, and the two parameters that each run may change."""

import json
from typing import Any

from maskline.modules.config.loading import load_config
from maskline.modules.config.passwords import Public
from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError
from maskline.modules.text_files import parse_yaml

_AT_RUN_TIME = ("model", "train", "seed")


def as_parameters(config: Config) -> tuple[str, dict[str, str]]:
    """The fixed part, and the defaults of `data` and `settings`."""
    fixed = _pruned(config.model_dump(mode="json", exclude_defaults=True))
    settings = {name: fixed.pop(name) for name in _AT_RUN_TIME if name in fixed}
    paths = [source.path for source in config.data.sources]
    return json.dumps(fixed), {
        "data": json.dumps(paths) if paths[1:] else "".join(paths),
        "settings": json.dumps(settings),
    }


def _pruned(settings: dict[str, Any]) -> dict[str, Any]:
    inner = {
        key: _pruned(own) if key in Config.model_fields and isinstance(own, dict) else own
        for key, own in settings.items()
    }
    return {key: own for key, own in inner.items() if own != {}}


def _as_public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_public(own) for key, own in value.items()}
    if isinstance(value, list):
        return [_as_public(own) for own in value]
    return Public(value) if isinstance(value, str) else value


def from_parameters(fixed: str, data: str, settings: str) -> Config:
    """A new path keeps the settings of the source in its place."""
    base = _as_public(json.loads(fixed))
    try:
        stated, paths = parse_yaml(settings) or {}, json.loads(data) if data.startswith("[") else [data]
    except Exception as error:
        finding = getattr(error, "problem", error)  # without YAML's quote of the text, which may hold a secret
        raise InputError(f"The run's parameters can't be read: {finding}\nWrite `settings` as JSON or YAML.") from None
    if not isinstance(stated, dict) or not all(paths):
        raise InputError(
            "The run needs a path as its `data`, and sections as its `settings`.\n"
            'Give, for example, gs://bucket/parts and {"train": {"time_budget": "30m"}}'
        )
    sources: list[dict[str, Any]] = [*base.get("data", {}).get("sources", []), *[{}] * len(paths)]
    placed = [source | {"path": path} for source, path in zip(sources, paths, strict=False)]
    return load_config(overrides=[base, stated, {"data.sources": placed}])
