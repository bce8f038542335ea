"""A plan: a config with a reason for each choice, as the planner fills it in and as people read it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import yaml

from maskline.modules.config.runtime import AFFECT_THE_MODEL
from maskline.modules.config.schema import Config
from maskline.modules.config.values import Section, format_duration

PLAN_FILE = "plan.yaml"
SEPARATOR = "; "  # between the settings of one choice
Reasons = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Choice:
    settings: dict[str, Any]  # by dotted key
    reason: str


@dataclass
class Draft:
    config: Config
    choices: list[Choice] = field(default_factory=list)

    def choose(self, reason: str, settings: dict[str, Any]) -> None:
        """Only those that are still open: what the user stated stands."""
        taken = {key: value for key, value in settings.items() if value is not None and self._is_open(key)}
        self.assign(taken)
        if taken and reason:
            self.choices.append(Choice(taken, reason))

    def assign(self, settings: dict[str, Any]) -> None:
        for key, value in settings.items():
            self.config = _with(self.config, key.split("."), value)

    def _is_open(self, key: str) -> bool:
        return reduce(getattr, key.split("."), self.config) in (None, "auto")


def _with(section: Section, path: list[str], value: Any) -> Any:
    name, *rest = path
    return section.model_copy(update={name: _with(getattr(section, name), rest, value) if rest else value})


def reasons(plan: Draft) -> Reasons:
    """The settings of each choice, as --set takes them, and its reason."""
    return tuple(
        (SEPARATOR.join(f"{key}={_typed(key, value)}" for key, value in choice.settings.items()), choice.reason)
        for choice in plan.choices
    )


def _typed(key: str, value: Any) -> str:
    if key == "train.time_budget":
        return format_duration(value)
    if isinstance(value, dict) and set(value.values()) != {1}:
        return "{" + ", ".join(f"{name}: {weight:g}" for name, weight in value.items()) + "}"
    if isinstance(value, dict | tuple):
        return ("+" if isinstance(value, dict) else "x").join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def as_config(plan: Config, explained: Reasons, remarks: Sequence[str] = ()) -> str:
    parts: dict[str, Any] = {"model": True, "train": True, "runtime": AFFECT_THE_MODEL, "seed": True}
    settings = plan.model_dump(mode="json", include=parts, exclude_none=True)
    # Class names are users' text, and a line break would end a comment.
    comments = [f"# {choice}: {''.join(c if c.isprintable() else ' ' for c in why)}\n" for choice, why in explained]
    comments += [f"# {remark}\n" for remark in remarks]
    return "".join(comments) + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
