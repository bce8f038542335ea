"""The options that commands share, and which settings each command honours or refuses."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.modules.config.passwords import redacted
from maskline.modules.errors import InputError

if TYPE_CHECKING:
    from maskline.modules.config.model import ModelConfig
    from maskline.modules.config.schema import Config
    from maskline.modules.exports.card import Card
    from maskline.modules.inference.model import StoredModel
    from maskline.pipeline.metadata.history import History

_STORE = "runtime.metadata_store"
_TRAINING = ("data", "model", "train", "runtime", "seed")
_FOR_DATAFLOW = ("cloud.project", "cloud.region", "cloud.service_account", "cloud.image")
_DECISIONS = ("model.thresholds", "model.min_region", "model.min_score")
_FLOORS = ("gate.min_region_recall", "gate.max_false_alarm_rate")  # that tuning aims at
_GEOMETRY = ("model.input_size", "model.tile_size", "model.scale")
_IN_FOLDS = ("data", "model", "train", "seed", "runtime.precision", "runtime.xla", "runtime.code_folders")
_NOT_IN_FOLDS = (
    *("train.initial_weights", "train.patience", "train.keep", "train.best_metric", "data.leave_out"),
    *("train.validations", "train.validate_every", "train.validation_steps", "train.validation_until"),
)
_SET_BY_BENCHMARK = (
    *("train.steps", "train.epochs", "train.time_budget", "train.patience"),
    *("train.validations", "train.validate_every", "train.validation_steps"),
    *("runtime.log_every", "runtime.mlflow", "runtime.experiment", _STORE),
)
_COMPARE_MASKS = "To compare other values, write masks with `maskline predict --set ...`, and compare that folder."
good_option = click.option(
    "--good", metavar="FOLDER", multiple=True, help="Images of good parts, which need no masks; may repeat."
)
unlabelled_option = click.option(
    "--unlabelled", metavar="FOLDER", multiple=True, help="Images with no labels, to teach a quick model; may repeat."
)
model_option = click.option(
    "--model", metavar="VERSION|PATH", help="A version, a model's folder or an exported file.  [default: the live one]"
)
folds_option = click.option(
    "--folds", type=click.IntRange(2), default=5, show_default=True, help="How many parts the data is divided into."
)
time_budget_option = click.option("--time-budget", metavar="DURATION", help="How long to train, such as 90s, 5m or 2h.")


@dataclass(frozen=True)
class Uses:
    """Each entry is a setting, or a whole section."""

    honoured: tuple[str, ...]
    but_not: tuple[str, ...] = ()
    built_in: tuple[str, ...] = ()  # fixed when the model was trained, and refused unless they are the model's own
    refused: Mapping[str, str] = field(default_factory=dict)  # with what to do instead


USES = {
    "run": Uses((*_TRAINING, "gate", *_FOR_DATAFLOW)),
    "train": Uses((*_TRAINING, *_FLOORS, *_FOR_DATAFLOW)),
    "kubeflow": Uses((*_TRAINING, "gate", "cloud"), but_not=(_STORE,)),
    "check": Uses(("data",)),
    "predict": Uses((*_DECISIONS, "data.pixel_size", "data.pages"), built_in=_GEOMETRY),
    "serve": Uses((*_DECISIONS, "data.pixel_size", "data.pages"), built_in=_GEOMETRY),
    "tune": Uses(("data", *_FLOORS, _STORE)),
    "evaluate": Uses(("data", *_DECISIONS), built_in=_GEOMETRY),
    "evaluate --watch": Uses(()),
    "suggest": Uses(("data", *_DECISIONS, "model.encoder", "model.encoder_weights", _STORE)),
    "audit": Uses(_IN_FOLDS, but_not=_NOT_IN_FOLDS),
    "cross-validate": Uses((*_IN_FOLDS, "gate.confidence"), but_not=_NOT_IN_FOLDS),
    "compare": Uses(("data", "gate", _STORE), refused=dict.fromkeys(_DECISIONS, _COMPARE_MASKS)),
    "export": Uses(("data", "export", "gate", _STORE), built_in=(*_GEOMETRY, *_DECISIONS)),
    "benchmark": Uses(_TRAINING, but_not=_SET_BY_BENCHMARK),
    "benchmark --model": Uses(("data", *_DECISIONS), built_in=_GEOMETRY),
    "runs": Uses((_STORE,)),
    "lineage": Uses((_STORE,)),
    "report": Uses((_STORE,)),
    "rollback": Uses((_STORE,)),
    "promote": Uses((_STORE,)),
    "clean": Uses((_STORE, "gate.reference")),
    "list": Uses((*_TRAINING, "gate", "export", "cloud")),
}


def row_for(command: str, options: Mapping[str, Any]) -> str:
    """Finds the command's row in USES. An option that gives a command another job has a row of its own."""
    rows = (f"{command} --{name}" for name, value in options.items() if value)
    return next((row for row in rows if row in USES), command)


def _among(name: str, entries: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{entry}.") for entry in entries)


def require_accepted(command: str, stated: Iterable[str]) -> None:
    for name in stated:
        if advice := USES[command].refused.get(name):
            raise InputError(f"`maskline {command}` can't apply {name}.\nLeave it out. {advice}")


def without_effect(command: str, stated: Iterable[str]) -> list[str]:
    uses = USES[command]
    return [name for name in stated if _among(name, uses.but_not) or not _among(name, uses.honoured + uses.built_in)]


def applies_decisions(command: str) -> bool:
    return all(_among(name, USES[command].honoured) for name in _DECISIONS)


def unlike_the_model(command: str, settings: "ModelConfig", card: "Card") -> dict[str, str]:
    """Gives the built-in settings that are stated with another value than the model's, each with the finding and the
    fix."""
    from maskline.modules.inference.model import with_decisions

    geometry, found = card.geometry, {}
    if geometry.mode == "tiles":
        fixed: dict[str, Any] = {"tile_size": geometry.height, "scale": geometry.scale}
        works = f"works in tiles of {geometry.height} pixels, at the scale {geometry.scale:g}"
    else:
        fixed, works = (
            {"input_size": geometry.size},
            f"works on whole images, resized to {geometry.height}x{geometry.width}",
        )
    for name in USES[command].built_in:
        key = name.removeprefix("model.")
        if (value := getattr(settings, key)) is None:
            continue
        retrain = f"train a model with `maskline run --set {name}=...`."
        if name in _GEOMETRY and value != fixed.get(key):
            found[name] = (
                f"`maskline {command}` can't apply {name}. This model {works}, which was fixed when it was trained.\n"
                f"Leave the setting out, or {retrain}"
            )
        elif name in _DECISIONS and with_decisions(card, **{key: value}) != card:
            found[name] = (
                f"`maskline {command}` can't apply {name}. The file gets the values that the model was trained with.\n"
                f"Leave the setting out here, and give it to `maskline predict --model FILE`; or {retrain}"
            )
    return found


def describes_training(stated: Collection[str]) -> bool:
    """Says whether these settings say how to train. Such a config may be meant for another model."""
    return any(_among(name, ("model", "train", "seed")) and name not in _GEOMETRY + _DECISIONS for name in stated)


@dataclass(frozen=True)
class Shared:
    workdir: str | None
    files: Sequence[str]
    overrides: Sequence[str | dict[str, Any]]
    as_json: bool
    command: str  # its row in USES
    good: Sequence[str] = ()
    verbose: bool = False
    unlabelled: Sequence[str] = ()

    def config(
        self, data: Sequence[str] = (), time_budget: str | None = None, start_anew: str | None = None
    ) -> "Config":
        from maskline.modules.config.loading import load_config

        flags = {"data.sources": list(data) or None, "train.time_budget": time_budget, "gate.start_anew": start_anew}
        flags |= {"data.good": list(self.good) or None, "data.unlabelled": list(self.unlabelled) or None}
        named = {key: value for key, value in flags.items() if value is not None}
        return load_config(*self.files, overrides=[*self.overrides, named])

    def check_uses(self) -> None:
        from maskline.modules.config.loading import stated_names

        require_accepted(self.command, stated_names(*self.files, overrides=self.overrides))
        self._tell_unused(without_effect(self.command, stated_names(overrides=self.overrides)))

    def _tell_unused(self, names: Sequence[str]) -> None:
        if names:
            click.echo(f"These settings have no effect on `maskline {self.command}`: {', '.join(names)}.", err=True)

    def stored_model(self, path: Path) -> "StoredModel":
        """Reads a model with the stated thresholds and smallest regions, if this command applies them."""
        from maskline.modules.inference.model import StoredModel

        stored = StoredModel.read(path)
        if not (self.files or self.overrides):
            return stored
        from maskline.modules.config.loading import stated_names

        settings, typed = self.config().model, stated_names(overrides=self.overrides)
        unlike = unlike_the_model(self.command, settings, stored.card)
        for name, message in unlike.items():
            if name in typed or not describes_training(stated_names(*self.files)):
                raise InputError(message)
        self._tell_unused(list(unlike))
        if "data.pages" in USES[self.command].honoured:
            stored = stored.reading_pages_as(self.config().data.pages)
        return stored.deciding_by(settings) if applies_decisions(self.command) else stored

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
    @click.option("--verbose", is_flag=True, help="Also show the plan, each step's time, and every score.")
    @wraps(command)
    def with_shared(
        workdir: str | None, files: Sequence[str], overrides: Sequence[str], as_json: bool, **arguments: Any
    ) -> int:
        row = row_for(str(click.get_current_context().command.name), arguments)
        taken = {name: arguments.pop(name) for name in ("good", "unlabelled", "verbose") if name in arguments}
        shared = Shared(workdir, files, overrides, as_json, row, **taken)
        if files or overrides:
            shared.check_uses()
        status = command(shared, **arguments)
        _warn_if_withdrawn_is_live(workdir)
        return status

    return with_shared


def data_option(command: Callable[..., int]) -> Callable[..., int]:
    labelled = click.option("--data", metavar="PATH", multiple=True, help="A folder, archive or URL; may repeat.")
    return labelled(good_option(command))


def runtime_option(default: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    choices = click.Choice(["onnxruntime", "openvino", "openvino-bf16", "litert", "tensorflow"])
    return click.option("--runtime", type=choices, help=f"What runs the model.  [default: {default}]")
