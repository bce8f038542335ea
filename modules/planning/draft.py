"""A config on its way to being a plan, with a reason for each choice."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from maskline.modules.config.schema import Config
from maskline.modules.config.values import Section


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
