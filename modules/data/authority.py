"""The one order of authority, by which everything about a data set is decided."""

import shlex
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, TypeVar

from maskline.modules.errors import InputError

T = TypeVar("T")
Value = TypeVar("Value", covariant=True)
TWO_READINGS = "masks with two readings"


class Authority(IntEnum):
    """An earlier one overrules a later one."""

    SETTING = 0  # the user's
    DECLARATION = 1  # a file in the data states it
    CONVENTION = 2  # it is what the format's own tool would do
    GUESS = 3  # from names or pixels


@dataclass(frozen=True)
class Question:
    finding: str
    answers: dict[str, str]  # the setting for each case, such as {"If 255 is a class": "data.ignore_value=none"}
    kind: str = TWO_READINGS

    @property
    def fix(self) -> str:
        return "\n".join(offer(case, setting) for case, setting in self.answers.items())

    def error(self) -> InputError:
        """For a question without whose answer nothing can be read."""
        return InputError(f"{self.finding}\n{self.fix}")


@dataclass(frozen=True)
class Claim(Generic[Value]):
    authority: Authority
    value: Value | None  # None: this authority says nothing
    shown: str = ""  # tells the user what was taken, and which setting overrules it
    loss: Question | None = None  # asked in its place, if the value would drop or merge labelled pixels


@dataclass(kw_only=True)
class Decisions:
    """What the user is told of, and what only the user can answer."""

    inferences: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)

    def settle(self, *claims: Claim[T]) -> T:
        """The value of the highest authority that has one. Of two equals, the first."""
        claim = min((own for own in claims if own.value is not None), key=lambda own: own.authority)
        if claim.loss:
            self.questions.append(claim.loss)
        elif claim.shown:
            self.inferences.append(claim.shown)
        assert claim.value is not None
        return claim.value


def offer(case: str, setting: str) -> str:
    """Quoted, so that it can be pasted into a shell."""
    return f"{case}, use --set {shlex.quote(setting)}"
