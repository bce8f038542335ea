"""The base of every config section, and the kinds of value that people type."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d*)?|\.\d+)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)\s*"
# Far past any use, and small enough for the arithmetic: counts are multiplied in 64 bits, and rates are 32-bit floats.
_LARGEST = {int: 10**15, float: 1e38}
_LONGEST_SECONDS = 10**9
LARGEST_SIDE = 2**16  # pixels


AnySection = TypeVar("AnySection", bound="Section")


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
            is_choice = any(get_origin(kind) is Literal for kind in kinds)
            if isinstance(values.get(name), str) and is_choice and not names_code(values[name].strip()):
                values[name] = values[name].strip().lower()
            elif name in values and values[name] is None and not field.is_required():
                del values[name]  # an empty value means the default
        return values

    @field_validator("*")
    @classmethod
    def _within_reach(cls, value: Any, info: ValidationInfo) -> Any:
        """Bounds every number in every section, so that a new setting can't be forgotten."""
        for number in _numbers_in(value) if info.field_name != "loss_bound" else ():  # that one is only compared
            if abs(number) > _LARGEST[type(number)]:
                raise ValueError(f"should be no further from 0 than {_LARGEST[type(number)]:g}")
        return value

    def with_settings(self: AnySection, settings: Mapping[str, Any]) -> AnySection:
        """Gives a copy with these values, which are named as in `train.augment.zoom`. It does not check them."""
        section = self
        for key, value in settings.items():
            name, _, rest = key.partition(".")
            inner = getattr(section, name).with_settings({rest: value}) if rest else value
            section = section.model_copy(update={name: inner})
        return section


def _numbers_in(value: Any) -> Iterator[int | float]:
    if type(value) in _LARGEST:
        yield value
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(item)


def parse_duration(typed: Any) -> Any:
    seconds = _seconds_in(typed.strip().lower()) if isinstance(typed, str) else typed
    if isinstance(seconds, int | float) and not 0 <= seconds <= _LONGEST_SECONDS:  # NaN is neither
        raise ValueError("should be a duration between 0 and 30 years, such as 90s, 5m or 1h30m")
    return seconds


def _seconds_in(text: str) -> float:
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


def _length(typed: Any) -> Any:
    found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(nm|[uµμ]m|mm|cm|m)", str(typed).strip().lower())
    if not found or not 0 < float(found[1]) < 1e9:
        raise ValueError("should be a length with a decimal point and a unit (nm, um, mm, cm or m), such as 0.05mm")
    return found[1] + re.sub("[µμ]", "u", found[2])


def _latency(typed: Any) -> Any:
    """Turns a latency into text in milliseconds. A bare number could be seconds or milliseconds, so it is refused."""
    found = re.fullmatch(
        r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|msecs?|milliseconds?|s|secs?|seconds?)", str(typed).strip().lower()
    )
    milliseconds = float(found[1]) * (1 if found[2].startswith("m") else 1000) if found else 0
    if not 0.001 <= milliseconds <= 1000 * _LONGEST_SECONDS:
        raise ValueError("should be a time with its unit, such as 50ms or 0.2s")
    return f"{milliseconds:.3f}".rstrip("0").rstrip(".") + "ms"


def names_code(name: str) -> bool:
    """Says whether it has the form `package.module:function`."""
    module, colon, function = name.partition(":")
    return bool(colon) and all(part.isidentifier() for part in (*module.split("."), function))


def _name_or_code(names: tuple[str, ...], typed: Any) -> Any:
    text = str(typed).strip()
    if names_code(text):  # Python's names keep their letter case
        return text
    for name in names:
        if key_name(name) == key_name(text):
            return name
    raise ValueError(f"should be {', '.join(map(repr, names))}, or your own function as package.module:function")


def or_code(names: Any) -> BeforeValidator:
    """Makes the validator for a setting that takes one of a Literal's names, or a function of the user's."""
    return BeforeValidator(partial(_name_or_code, get_args(names)))


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    parts = ((minutes // 60, "h"), (minutes % 60, "m"), (rest, "s"))
    return "".join(f"{count}{unit}" for count, unit in parts if count) or f"{seconds:.1f}s"


Count = Annotated[int, Field(gt=0)]
Items = Annotated[int, Field(gt=0, lt=2**31)]  # of what is held in memory at once
Parallel = Annotated[int, Field(gt=0, le=2**16)]  # threads, processes, devices or machines
Side = Annotated[int, Field(gt=0, le=LARGEST_SIDE)]
Share = Annotated[float, Field(ge=0, le=1)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration)]
Latency = Annotated[str, BeforeValidator(_latency)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_size)]  # height, width
Length = Annotated[str, BeforeValidator(_length)]
Pattern = Annotated[str, AfterValidator(_pattern)]
