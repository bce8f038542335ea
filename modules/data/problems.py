"""What a check finds wrong with a data set, what it asks, and the order of authority by which it decides the rest."""

import shlex
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, Literal, TypeVar

from maskline.modules.errors import InputError, one_line

SKIP_FIX = "or leave the pair out with --set data.on_error=skip."

T = TypeVar("T")
Value = TypeVar("Value", covariant=True)
TWO_READINGS = "masks with two readings"


@dataclass(frozen=True, slots=True)
class Problem:
    kind: str  # problems of one kind are shown together, under this heading
    file: str
    finding: str
    fix: str
    severity: Literal["error", "warning"] = "error"
    skippable: bool = True  # whether leaving one pair out mends it

    @property
    def message(self) -> str:
        return f"{self.finding}\n{self.fix}"


def set_problem(kind: str, file: str, finding: str, fix: str) -> Problem:
    """Makes an error of the whole data set, which no skipping mends."""
    return Problem(kind, file, finding, fix, skippable=False)


def summarise(problems: list[Problem], most: int = 5) -> str:
    return "\n\n".join(describe_kinds(problems, most))


def describe_kinds(problems: list[Problem], most: int) -> list[str]:
    """Gives a paragraph for each kind of problem, with its first few files and their fix."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in sorted(problems, key=lambda problem: problem.severity):
        groups.setdefault((problem.severity, problem.kind), []).append(problem)
    paragraphs = []
    for (severity, kind), group in groups.items():
        lines = [one_line(problem.finding) for problem in group[:most]]
        if len(group) > most:
            lines.append(f"... and {len(group) - most} more. `maskline check --json` lists them all.")
        lines += dict.fromkeys(problem.fix for problem in group[:most])
        body = "\n".join(lines).replace("\n", "\n  ")
        paragraphs.append(f"{severity.capitalize()}: {kind} ({len(group)})\n  {body}")
    return paragraphs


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
        """Makes the error for a question without whose answer nothing can be read."""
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
        """Gives the value of the highest authority that has one. Of two equals, the first."""
        claim = min((claim for claim in claims if claim.value is not None), key=lambda claim: claim.authority)
        if claim.loss:
            self.questions.append(claim.loss)
        elif claim.shown:
            self.inferences.append(claim.shown)
        assert claim.value is not None
        return claim.value


def offer(case: str, setting: str) -> str:
    """Writes a setting in quotes, so that it can be pasted into a shell."""
    return f"{case}, use --set {shlex.quote(setting)}"
