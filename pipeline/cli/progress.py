"""Shows events on stderr: a live bar on a terminal, and a line now and then in a log."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from maskline.modules.config.values import format_duration
from maskline.modules.errors import one_line
from maskline.modules.events import Event
from maskline.pipeline.cli.display import console, describe_pairs, short_path
from maskline.pipeline.cli.text import printable

_SECONDS_BETWEEN_LINES = {False: 45, True: 15}  # in a log, by whether it is verbose


class ProgressDisplay:
    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        # A descriptor of its own, which still reaches the terminal while native libraries are silenced.
        self._stream = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="backslashreplace")
        self._console = console(self._stream)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,  # no thread, as the check forks
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", note="", visible=False)
        self._drawn = self._logged = time.monotonic()
        self._warned: set[str] = set()

    def __enter__(self) -> "ProgressDisplay":
        self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.live.stop()
        self._stream.close()

    def __call__(self, event: Event) -> None:
        match event["kind"]:
            case "progress":
                done, total = event["done"], event["total"]
                note = event["note"] or f"{done:,} of {total:,}"
                self._show(event["task"], done / total if total else None, note)
            case "training":
                left = "" if event["left"] is None else f"{format_duration(event['left'])} left, "
                self._show(event["task"], event["done"], left + event["note"])
            case "step" if event["finished"]:
                self._detail(f"  {event['name']:<18}{event['seconds']:>7.1f}s")
            case "step":
                self._show(event["name"], None, "")
            case "launch":
                self._detail(f"Starting the pipeline. Its log is {short_path(event['log'])}")
                self._show("Loading TFX", None, "")
            case "survey":
                self._print_survey(event["survey"], event["with_splits"])
            case "job":
                self._print_plan(event["reasons"] if self._verbose else ())
                for remark in event["remarks"][0 if self._verbose else 1 :]:  # the verdict has the latency
                    self._print(f"  {remark}")
                self._detail(
                    f"  Checkpoints, logs and TensorBoard's files go to {short_path(os.path.dirname(event['path']))}",
                    "dim",
                )
            case "note":
                self._print(event["text"])
            case "warning":
                self.warn([event["text"]])
        if time.monotonic() - self._drawn > 0.1:
            self._drawn = time.monotonic()
            self._bar.refresh()

    def warn(self, warnings: Iterable[str]) -> None:
        for text in self.not_yet_shown(warnings):
            self._warned.add(text)
            self._print(text, "yellow")

    def not_yet_shown(self, warnings: Iterable[str]) -> list[str]:
        """Picks from a result's warnings those that did not come as events."""
        return [text for text in warnings if text not in self._warned]

    def _show(self, task: str, done: float | None, note: str) -> None:
        self._bar.tasks[0].total = None if done is None else 1.01  # never finished, so the spinner turns
        self._bar.update(
            self._task, description=task, completed=done or 0, note=printable(one_line(note)), visible=True
        )
        is_due = time.monotonic() - self._logged > _SECONDS_BETWEEN_LINES[self._verbose]
        if note and is_due and not self._console.is_terminal:
            self._print(f"  {task}: {'' if done is None else f'{done:.0%}, '}{note}")

    def _print(self, text: str, style: str | None = None) -> None:
        self._logged = time.monotonic()
        self._console.print(printable(text), style=style, soft_wrap=True)

    def _detail(self, text: str, style: str | None = None) -> None:
        if self._verbose:
            self._print(text, style)

    def _print_plan(self, reasons: Sequence[tuple[str, str]]) -> None:
        from maskline.modules.planning.plan import SEPARATOR

        if reasons:
            self._print("  The plan for training. To change any of these choices, give it with --set:")
        for choice, reason in reasons:
            first, *others = choice.split(SEPARATOR)
            self._console.print(
                f"    {one_line(first):<38} ", Text(printable(one_line(reason)), "dim"), sep="", soft_wrap=True
            )
            for setting in others:
                self._print(f"    {one_line(setting)}")

    def _print_survey(self, survey: Any, with_splits: bool) -> None:
        data = survey.description
        self._print(f"{describe_pairs(data, with_splits)} Classes: {one_line(', '.join(data.class_names))}.")
        for inference in survey.inferences:
            if inference not in survey.split_inferences:
                self._print(f"  {one_line(inference)}", "dim")
            elif with_splits:
                self._detail(f"  {one_line(inference)}", "dim")
        self.warn(survey.warnings)
