"""Prints docs/settings.md, from the config's own types."""

from typing import Any, Literal, get_args, get_origin

from maskline.modules.config.data import Source
from maskline.modules.config.schema import Config, describe_settings
from maskline.modules.config.values import Section
from maskline.modules.models.encoders import all_encoders

_INTRODUCTION = """# Settings

<!-- `make docs` writes this page. -->

Give a setting as `--set train.steps=500`, or in a file for `--config`. Where no default is shown, Maskline infers it
from the data, [plans it](planning.md), or does without. A size is a side or `HEIGHTxWIDTH`. A time is in seconds, or
such as `5m`. `maskline list settings` shows the values under your config.
"""
_MOST_USED = (
    *("data.sources", "data.classes", "data.ignore_value", "data.missing_masks", "data.group_pattern"),
    *("data.on_error", "data.pixel_size", "data.leave_out"),
    *("model.encoder", "model.max_latency", "model.input_size", "model.thresholds", "model.min_region"),
    *("train.time_budget", "train.steps", "train.batch_size", "train.validation_until"),
    *("gate.min_region_recall", "gate.max_false_alarm_rate", "gate.min_iou", "seed"),
)
_WORDS = {bool: "true or false", int: "whole number", float: "number", str: "text", dict: "mapping"}
_FOUND_KINDS = {"model.encoder": ", ".join(f"`{name}`" for name in ("none", *all_encoders()))}


def _kind(annotation: Any) -> str:
    origin, inner = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in inner)
    if origin is tuple:
        return "list" if ... in inner else "size or pair"
    if isinstance(origin, type) and (origin in _WORDS or issubclass(origin, Section)):
        return _WORDS.get(origin, "mapping")
    return " or ".join(dict.fromkeys(filter(None, map(_kind, inner))))


def _rows(section: Section, prefix: str = "") -> dict[str, str]:
    rows: dict[str, str] = {}
    described = describe_settings(section)
    for name, field in type(section).model_fields.items():
        if isinstance(inner := getattr(section, name), Section):
            rows |= _rows(inner, f"{prefix}{name}.")
        else:
            default = "" if field.is_required() else described[name]["shown"]
            kind = _FOUND_KINDS.get(prefix + name) or _kind(field.annotation)
            cells = [f"`{prefix}{name}`", kind, default and f"`{default}`", field.description or ""]
            rows[prefix + name] = "| {} |".format(" | ".join(cell.replace("|", "\\|") for cell in cells))
    return rows


def page() -> str:
    settings = _rows(Config())
    sections = {"The settings that people use most": [settings[name] for name in _MOST_USED]}
    for name, row in settings.items():
        sections.setdefault(name.partition(".")[0], []).append(row)
    sections["Each of data.sources"] = list(_rows(Source(path=".")).values())
    heading = "| Setting | Takes | Default | Meaning |\n| --- | --- | --- | --- |\n"
    tables = (f"\n## {name}\n\n{heading}" + "\n".join(rows) + "\n" for name, rows in sections.items())
    return _INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    print(page(), end="")
