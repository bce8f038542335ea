"""Which settings each command honours, and which it refuses.

Scripts give one config to every command, so any other setting is accepted. If it was given with --set, the user is
told that it has no effect.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from maskline.modules.errors import InputError

if TYPE_CHECKING:
    from maskline.modules.config.model import ModelConfig
    from maskline.modules.exports.card import Card

_STORE = "runtime.metadata_store"
_TRAINING = ("data", "model", "train", "runtime", "seed")
_FOR_DATAFLOW = ("cloud.project", "cloud.region", "cloud.service_account", "cloud.image")
_DECISIONS = ("model.thresholds", "model.min_region")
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


@dataclass(frozen=True)
class Uses:
    """Each entry is a setting, or a whole section."""

    honoured: tuple[str, ...]
    but_not: tuple[str, ...] = ()
    built_in: tuple[str, ...] = ()  # fixed when the model was trained, and refused unless they are the model's own
    refused: Mapping[str, str] = field(default_factory=dict)  # with what to do instead


_COMPARE_MASKS = "To compare other values, write masks with `maskline predict --set ...`, and compare that folder."
USES = {
    "run": Uses((*_TRAINING, "gate", *_FOR_DATAFLOW)),
    "train": Uses((*_TRAINING, *_FLOORS, *_FOR_DATAFLOW)),
    "kubeflow": Uses((*_TRAINING, "gate", "cloud"), but_not=(_STORE,)),
    "check": Uses(("data",)),
    "predict": Uses((*_DECISIONS, "data.pixel_size"), built_in=_GEOMETRY),
    "serve": Uses((*_DECISIONS, "data.pixel_size"), built_in=_GEOMETRY),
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
    """An option may give a command another job, and then has a row of its own."""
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
    """The built-in settings that are stated with another value than the model's, each with the finding and the fix."""
    from maskline.modules.inference.stored_model import with_decisions

    geometry, found = card.geometry, {}
    if geometry.mode == "tiles":
        own: dict[str, Any] = {"tile_size": geometry.height, "scale": geometry.scale}
        works = f"works in tiles of {geometry.height} pixels, at the scale {geometry.scale:g}"
    else:
        own, works = (
            {"input_size": geometry.size},
            f"works on whole images, resized to {geometry.height}x{geometry.width}",
        )
    for name in USES[command].built_in:
        key = name.removeprefix("model.")
        if (value := getattr(settings, key)) is None:
            continue
        retrain = f"train a model with `maskline run --set {name}=...`."
        if name in _GEOMETRY and value != own.get(key):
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
    """A config that says how to train may be meant for another model than the one at hand."""
    return any(_among(name, ("model", "train", "seed")) and name not in _GEOMETRY + _DECISIONS for name in stated)
