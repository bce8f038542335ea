"""The options that commands share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.modules.config.passwords import redacted
from maskline.modules.errors import InputError
from maskline.pipeline.cli import setting_uses

if TYPE_CHECKING:
    from maskline.modules.config.schema import Config
    from maskline.modules.inference.stored_model import StoredModel
    from maskline.pipeline.metadata.history import History


@dataclass(frozen=True)
class Shared:
    workdir: str | None
    files: Sequence[str]
    overrides: Sequence[str | dict[str, Any]]
    as_json: bool
    command: str  # its row in setting_uses.py

    def config(
        self, data: Sequence[str] = (), time_budget: str | None = None, start_anew: str | None = None
    ) -> "Config":
        from maskline.modules.config.loading import load_config

        flags = {"data.sources": list(data) or None, "train.time_budget": time_budget, "gate.start_anew": start_anew}
        named = {key: value for key, value in flags.items() if value is not None}
        return load_config(*self.files, overrides=[*self.overrides, named])

    def check_uses(self) -> None:
        from maskline.modules.config.loading import stated_names

        setting_uses.require_accepted(self.command, stated_names(*self.files, overrides=self.overrides))
        self._tell_unused(setting_uses.without_effect(self.command, stated_names(overrides=self.overrides)))

    def _tell_unused(self, names: Sequence[str]) -> None:
        if names:
            click.echo(f"These settings have no effect on `maskline {self.command}`: {', '.join(names)}.", err=True)

    def stored_model(self, path: Path) -> "StoredModel":
        """With the stated thresholds and smallest regions, if this command applies them."""
        from maskline.modules.inference.stored_model import StoredModel

        stored = StoredModel.read(path)
        if not (self.files or self.overrides):
            return stored
        from maskline.modules.config.loading import stated_names

        settings, typed = self.config().model, stated_names(overrides=self.overrides)
        unlike = setting_uses.unlike_the_model(self.command, settings, stored.card)
        for name, message in unlike.items():
            if name in typed or not setting_uses.describes_training(stated_names(*self.files)):
                raise InputError(message)
        self._tell_unused(list(unlike))
        return stored.deciding_by(settings) if setting_uses.applies_decisions(self.command) else stored

    def history(self) -> "History":
        store = self.config().runtime.metadata_store

        from maskline.pipeline.metadata.history import History
        from maskline.pipeline.workdir import Workdir

        return History(Workdir.existing(self.workdir), store)


def reason_text(_: click.Context, __: click.Parameter, typed: str | None) -> str | None:
    if typed is not None and not typed.strip():
        raise click.BadParameter("It is empty. Say why, for whoever reads the history.")
    return typed and redacted(typed.strip()).encode("utf-8", "backslashreplace").decode()


def _warn_if_withdrawn_is_live(workdir: str | None) -> None:
    from maskline.modules.releases.integrity import why_withdrawn_is_live
    from maskline.pipeline.cli.display import say
    from maskline.pipeline.workdir import Workdir

    with suppress(InputError, OSError):  # this command may have needed no workdir
        if message := why_withdrawn_is_live(Workdir.existing(workdir).serving):
            say(message, "yellow", stderr=True)


def shared_options(command: Callable[..., int]) -> Callable[..., int]:
    @click.option("--workdir", metavar="DIR", help="Where models and history are kept.  [default: maskline-work]")
    @click.option("--config", "files", metavar="FILE", multiple=True, help="YAML, JSON or a preset; may repeat.")
    @click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="One setting; may repeat.")
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON value, and nothing else, on stdout.")
    @wraps(command)
    def with_shared(
        workdir: str | None, files: Sequence[str], overrides: Sequence[str], as_json: bool, **own: Any
    ) -> int:
        row = setting_uses.row_for(str(click.get_current_context().command.name), own)
        shared = Shared(workdir, files, overrides, as_json, row)
        if files or overrides:
            shared.check_uses()
        status = command(shared, **own)
        _warn_if_withdrawn_is_live(workdir)
        return status

    return with_shared


def runtime_option(default: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    choices = click.Choice(["onnxruntime", "openvino", "litert", "tensorflow"])
    return click.option("--runtime", type=choices, help=f"What runs the model.  [default: {default}]")


data_option = click.option("--data", metavar="PATH", multiple=True, help="A folder, archive or URL; may repeat.")
model_option = click.option(
    "--model", metavar="VERSION|PATH", help="A version, a model's folder or an exported file.  [default: the live one]"
)
folds_option = click.option(
    "--folds", type=click.IntRange(2), default=5, show_default=True, help="How many parts the data is divided into."
)
time_budget_option = click.option("--time-budget", metavar="DURATION", help="How long to train, such as 90s, 5m or 2h.")
