"""Finds which of the properties that people give their shapes is the class."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.authority import Authority, Claim, Decisions, Question
from maskline.modules.data.limits import MAX_CLASSES
from maskline.modules.data.pairing.tables import heading
from maskline.modules.errors import InputError, suggestion

_USUAL = ("classification", "classname", "class", "label", "category", "classid", "categoryid", "labelid")
_ONE_CLASS, _NO_CLASS = "foreground", "unclassified"


def labels_of(shapes: Sequence[dict[str, Any]], settings: LayoutSettings, origin: str, found: Decisions) -> list[str]:
    """Takes each shape's properties."""
    values: dict[str, set[str]] = defaultdict(set)
    for properties in shapes:
        for key, value in properties.items():
            values[key].add(_as_name(value))
    values = {key: own - {""} for key, own in values.items() if own != {""}}
    field = found.settle(_by_setting(values, settings, origin), *_by_data(values, len(shapes)))
    return [(_as_name(properties.get(field)) or _NO_CLASS) if field else _ONE_CLASS for properties in shapes]


def _by_setting(values: dict[str, set[str]], settings: LayoutSettings, origin: str) -> Claim[str]:
    if (typed := settings.class_field) is None:
        return Claim(Authority.SETTING, None)
    fields = {"none": ""} | {key.casefold(): key for key in values}
    if typed.casefold() not in fields:
        raise InputError(
            f"data.class_field is {typed}, but no shape in {origin} has that property.\n"
            + suggestion(typed, [*values, "none"])
        )
    return Claim(Authority.SETTING, typed if typed in values else fields[typed.casefold()])


def _by_data(values: dict[str, set[str]], shapes: int) -> list[Claim[str]]:
    def claim(authority: Authority, field: str | None) -> Claim[str]:
        shown = f"Each shape's class is its property {field}. To choose another, set data.class_field."
        return Claim(authority, field, shown)

    # Not those that differ in nearly every shape, such as an id or an area.
    dividing = [key for key, own in values.items() if 1 < len(own) <= min(MAX_CLASSES, max(2, shapes // 3))]
    dividing = [
        key for key in dividing if heading(key) not in ("id", "fid", "osmid", "objectid", "objecttype", "islocked")
    ]
    usual = next((key for name in _USUAL for key in values if heading(key) == name), None)
    only = next(iter(values)) if len(values) == 1 else None
    is_word = only and not any(name[0].isdigit() for name in values[only]) and len(values[only]) <= MAX_CLASSES
    answers = {f"If it is {key} ({', '.join(sorted(values[key])[:3])})": f"data.class_field={key}" for key in dividing}
    question = Question(
        "The shapes have properties that may be their classes.",
        answers | {"If all shapes are one class": "data.class_field=none"},
    )
    one_class = "All shapes are one class, as no property seems to name one. "
    return [
        claim(Authority.CONVENTION, usual),
        claim(Authority.GUESS, only if is_word or dividing == [only] else None),
        Claim(Authority.GUESS, "", one_class + "If one does, set data.class_field.", question if dividing else None),
    ]


def _as_name(value: Any) -> str:
    if isinstance(value, dict):  # QuPath's classification, or VIA's check boxes
        ticked = [key for key, on in value.items() if on is True]
        return _as_name(value.get("name") or value.get("names") or ticked)
    if isinstance(value, list):
        return ": ".join(map(_as_name, value))
    return (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    )
