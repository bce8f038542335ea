"""What a check finds wrong with a data set."""

from dataclasses import dataclass
from typing import Literal

from maskline.modules.errors import one_line

SKIP_FIX = "or leave the pair out with --set data.on_error=skip."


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
    """An error of the whole data set, which no skipping mends."""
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
