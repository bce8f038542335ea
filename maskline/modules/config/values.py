"""The base of every config section, and the kinds of value that people type."""

import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d*)?|\.\d+)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)\s*"


def key_name(typed: str) -> str:
    return typed.strip().lower().replace("-", "_")


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _ignore_letter_case(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        values = {key_name(str(key)): value for key, value in given.items()}
        for name, field in cls.model_fields.items():
            kinds = (field.annotation, *get_args(field.annotation))
            if isinstance(values.get(name), str) and any(get_origin(kind) is Literal for kind in kinds):
                values[name] = values[name].strip().lower()
            elif name in values and values[name] is None and not field.is_required():
                del values[name]  # an empty value means the default
        return values


def parse_duration(typed: Any) -> Any:
    if not isinstance(typed, str):
        return typed
    text = typed.strip().lower()
    if re.fullmatch(f"(?:{_SPAN})+", text):
        return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_SPAN, text))
    try:
        return float(text)
    except ValueError:
        raise ValueError("should be a duration such as 90s, 5m or 1h30m") from None


def _size(typed: Any) -> Any:
    sides = re.split(r"[x,]", typed.lower()) if isinstance(typed, str) else typed
    sides = [sides] if isinstance(sides, int) else sides
    return list(sides) * 2 if isinstance(sides, list | tuple) and len(sides) == 1 else sides


def _pattern(typed: str) -> str:
    try:
        groups = re.compile(typed).groups
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    if not groups:
        raise ValueError("should have a group in brackets, such as (.*)_mask")
    return typed


def as_list(typed: Any) -> Any:
    return typed if isinstance(typed, list | tuple) else [typed]


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    parts = ((minutes // 60, "h"), (minutes % 60, "m"), (rest, "s"))
    return "".join(f"{count}{unit}" for count, unit in parts if count) or f"{seconds:.1f}s"


Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration)]
Size = Annotated[tuple[Count, Count], BeforeValidator(_size)]  # height, width
Pattern = Annotated[str, AfterValidator(_pattern)]
