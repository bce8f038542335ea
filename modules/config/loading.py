"""Builds a Config from defaults, files, `key=value` overrides and keywords, the later winning."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from maskline.modules.config.passwords import conceal, redacted
from maskline.modules.config.schema import Config
from maskline.modules.config.values import Section, as_list, key_name
from maskline.modules.errors import InputError, suggestion
from maskline.modules.files import require_reachable
from maskline.modules.text_files import parse_yaml, read_yaml

PRESETS = Path(__file__).parent / "presets"
_FROM_PRESET = "preset "
_LENGTHS = (["train", "steps"], ["train", "epochs"])
_PLACES = (["data", "sources"], ["data", "good"], ["data", "unlabelled"])
_MAY_HOLD_SECRETS = (
    "runtime.environment",
    "runtime.beam_options",
    "cloud.environment",
)  # so a faulty value is not quoted
Override = str | Mapping[str, Any]  # "train.steps=100", or {"train.steps": 100}


def load_config(*files: str | os.PathLike[str], overrides: Iterable[Override] | Override = ()) -> Config:
    """Reads YAML or JSON files and presets in order, then overrides such as "train.steps=100"."""
    merged: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for key, value, origin in _settings(files, overrides):
        for path, item in _by_key(key.split("."), value):
            if path in _LENGTHS and item is not None:
                # Or a preset's 7 epochs would cut the user's 1,000 steps short.
                for length in _LENGTHS:
                    if (
                        origins.get(".".join(length), "").startswith(_FROM_PRESET)
                        and origins[".".join(length)] != origin
                    ):
                        _assign(merged, length, None)
            _assign(merged, path, item)
            origins[".".join(path[:2])] = origin
    try:
        return Config.model_validate(conceal(merged, _declared_harmless(merged)))
    except ValidationError as error:
        # A list with one bad item also counts as too short; that says nothing new.
        found = [item for item in error.errors() if item["type"] != "too_short"] or error.errors()
        raise InputError("\n".join(dict.fromkeys(_explain(item, origins) for item in found))) from None


def stated_names(*files: str | os.PathLike[str], overrides: Iterable[Override] | Override = ()) -> list[str]:
    """Gives the settings to which these give a value."""
    stated = {
        ".".join(path) + ".": item
        for key, value, _ in _settings(files, overrides)
        for path, item in _by_key(key.split("."), value)
    }
    keys = [key for key, item in stated.items() if item is not None]
    return [name for name in setting_names() if any(key.startswith(f"{name}.") for key in keys)]


def _settings(
    files: Iterable[str | os.PathLike[str]], overrides: Iterable[Override] | Override
) -> list[tuple[str, Any, str]]:
    """Lists each setting's key, value and origin."""
    settings = [setting for file in files for setting in _file_settings(os.fspath(file))]
    for override in [overrides] if isinstance(overrides, str | Mapping) else overrides:
        if isinstance(override, str):
            settings.append(_parse_override(override))
        else:
            settings += [(key, value, "") for key, value in override.items()]
    return settings


def _declared_harmless(merged: dict[str, Any]) -> list[str]:
    runtime = merged.get("runtime")
    names = runtime.get("not_secret") if isinstance(runtime, dict) else None
    return [str(name).lstrip("-") for name in as_list(names or [])]


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def _subsection(section: type[Section], name: str) -> type[Section] | None:
    inner = section.model_fields[name].annotation if name in section.model_fields else None
    return inner if isinstance(inner, type) and not get_args(inner) and issubclass(inner, Section) else None


def setting_names(section: type[Section] = Config) -> list[str]:
    names = []
    for name in section.model_fields:
        inner = _subsection(section, name)
        names += [f"{name}.{key}" for key in setting_names(inner)] if inner else [name]
    return names


def _file_settings(name: str) -> list[tuple[str, Any, str]]:
    path = Path(name).expanduser()
    require_reachable(path)
    if not path.is_file() and name in preset_names():
        path, name = PRESETS / f"{name}.yaml", _FROM_PRESET + name
    if not path.is_file():
        raise InputError(
            f"The config {name} is neither a file nor a preset.\n"
            f"Give the path of a YAML or JSON file, or a preset. {suggestion(name, preset_names())}"
        )
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings.\nWrite them as sections, such as `train: {{steps: 100}}`.")
    flat = [item for key, value in content.items() for item in _by_key(key.split("."), value)]
    return [(".".join(key), _beside(path, value) if key in _PLACES else value, f"{name}: ") for key, value in flat]


def _beside(file: Path, sources: Any) -> Any:
    """Looks for a relative source beside its config file, and then in the current folder."""

    def locate(source: Any) -> Any:
        if isinstance(source, dict):
            return {key: locate(item) if key_name(key) == "path" else item for key, item in source.items()}
        for spelling in (source, source.replace("\\", "/")) if isinstance(source, str) else ():
            if os.path.exists(file.parent / spelling):
                return str(file.parent / spelling)
        return source

    return sources and [locate(source) for source in as_list(sources)]


def _parse_override(text: str) -> tuple[str, Any, str]:
    key, equals, typed = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise InputError(f"--set {redacted(text)} is not a setting.\nWrite key=value, such as --set train.steps=100.")
    # Plain text is kept whole, since paths, colours and patterns are full of YAML's special characters.
    if typed[:1] not in ("[", "{", "'", '"') and typed not in ("", "null", "~"):
        return key, typed, ""
    try:
        return key, parse_yaml(typed), ""
    except yaml.YAMLError:
        if key.endswith("pattern"):
            return key, typed, ""
        raise InputError(
            f"--set {redacted(key)} has a value that can't be read.\n"
            "Write a list as [a, b], a mapping as {a: 1, b: 2}."
        ) from None


def _by_key(path: list[str], value: Any, section: type[Section] = Config) -> Iterator[tuple[list[str], Any]]:
    """Sections merge key by key; the value of one key is replaced whole."""
    name, inner = key_name(path[0]), _subsection(section, key_name(path[0]))
    if inner is None or (len(path) == 1 and not isinstance(value, Mapping | None)):
        yield [name, *path[1:]], value
        return
    entries = [(path[1:], value)] if path[1:] else [(key.split("."), item) for key, item in (value or {}).items()]
    for rest, item in entries:
        yield from (([name, *below], leaf) for below, leaf in _by_key(rest, item, inner))


def _assign(merged: dict[str, Any], path: list[str], value: Any) -> None:
    holder: Any = merged
    for depth, part in enumerate(path[:-1]):
        holder = holder.setdefault(part, {})
        if not isinstance(holder, dict):
            whole = ".".join(path[: depth + 1])
            raise InputError(f"{'.'.join(path)} can't be set by itself.\nSet the whole of {whole} instead.")
    holder[path[-1]] = value


def _explain(error: Any, origins: dict[str, str]) -> str:
    place = [str(part) for part in error["loc"]]
    key, origin = ".".join(place), origins.get(".".join(place[:2]), "")
    given = _in_brief(error["input"])
    if error["type"] == "extra_forbidden":
        return f"{origin}{key} is not a setting. {_nearest_setting(place, error['input'])}"
    if place[0] == "gate" and len(place) > 2 and place[1] == "reference":
        return f"{origin}gate.reference is {given}, but should be a version, `best` or `none`."
    if place[-1] == "[key]":
        key = ".".join(place[:-2])
    if error["type"] == "missing":
        return f"{origin}{key} is missing. Add it."
    if error["type"] == "model_type":
        return f"{origin}{key} is {given}, but should be a section of `key: value` settings."
    rule = error["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    rule = "is too large" if error["type"] == "int_parsing_size" else rule.split(", unable to ")[0]
    if ".".join(place[:2]) in _MAY_HOLD_SECRETS or (isinstance(error["input"], dict) and _is_section(place)):
        return f"{origin}{key} {rule}."
    return f"{origin}{key} is {given}, but {rule}. Correct it, or leave it out for the default."


def _is_section(place: list[str]) -> bool:
    return any(name.startswith(".".join([*place, ""])) for name in setting_names())


def _in_brief(value: Any) -> str:
    if isinstance(value, int) and abs(value) >= 10**40:  # Python refuses to print the longest
        return "a number of over 40 digits"
    text = redacted(repr(value))
    return text if len(text) <= 120 else f"{text[:40]}... ({len(text):,} characters)"


def _nearest_setting(place: list[str], value: Any) -> str:
    if any(part.isdigit() for part in place[:-1]):  # inside a list of sections, such as data.sources
        holder: Any = Config.model_fields[place[0]].annotation
        inner = get_args(holder.model_fields[place[1]].annotation)[0]
        return suggestion(place[-1], inner.model_fields)
    names = setting_names()
    if len(place) == 1 and isinstance(value, dict):
        return suggestion(".".join([*place, *list(value)[:1]]), names)
    parent = ".".join(place[:-1])
    by_ending = {name.split(".")[-1]: name for name in names}
    siblings = [name for name in names if name.startswith(f"{parent}.")]
    for ending in (
        difflib.get_close_matches(place[-1], by_ending, n=1, cutoff=0.9)
        or difflib.get_close_matches(place[-1], [name.split(".")[-1] for name in siblings], n=1)
        or difflib.get_close_matches(place[-1], by_ending, n=1, cutoff=0.7)
    ):
        dotted = f"{parent}.{ending}"
        return f"Did you mean {dotted if dotted in names else by_ending[ending]}?"
    return f"Choose from: {', '.join(siblings or Config.model_fields)}."
