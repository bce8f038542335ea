"""Describes every setting, from the config's own types."""

import json
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from maskline.modules.config.values import Section


def describe_settings(
    section: Section, prefix: str = "", found_choices: Mapping[str, list[str]] = {}
) -> dict[str, dict[str, Any]]:
    """`found_choices` are those of settings whose choices are files, not a part of their type."""
    described: dict[str, dict[str, Any]] = {}
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        if isinstance(inner := getattr(section, name), Section):
            described |= describe_settings(inner, f"{prefix}{name}.", found_choices)
            continue
        value, choices = values[name], found_choices.get(prefix + name) or _choices(field.annotation)
        described[prefix + name] = {
            "value": value,
            "shown": "" if value in (None, [], {}) else value if isinstance(value, str) else json.dumps(value),
            "choices": choices,
            "meaning": (field.description or "") + (f" One of: {', '.join(choices)}." if choices else ""),
        }
    return described


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]
