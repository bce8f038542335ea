"""Checkpoints: one zip of arrays each, renamed into place when whole, and checksummed when read."""

import io
import json
import logging
import os
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.config.train import PlannedTrain
from maskline.modules.files import write_atomically

_CALM_STEPS = 2000  # without an overflow, before the loss scale is doubled
CHECKPOINT_FORMAT = 1
_FROZEN_FILE = "frozen.npz"
_DAMAGE = (FileNotFoundError, zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError)
Arrays = dict[str, np.ndarray]


@dataclass
class State:
    step: int = 0
    seconds: float = 0.0
    encoding_seconds: float = 0.0  # of those, which the schedule leaves out
    waiting_seconds: float = 0.0  # for input
    recoveries: int = 0
    recovered_step: int = 0  # to which the last recovery went back
    loss_scale: float = 1.0
    calm_steps: int = 0
    validated_step: int = 0
    validated_share: float = 0.0
    metrics: dict[str, Any] | None = None  # of the weights that would be exported now
    best_score: float | None = None
    stale_validations: int = 0
    plateaus: int = 0

    def share_done(self, config: PlannedTrain) -> float:
        if config.patience and self.stale_validations >= config.patience:
            return 1.0
        # Training gets its share of the budget even if the validation images alone took longer to encode.
        budget = config.time_budget and max(config.time_budget - self.encoding_seconds, config.time_budget / 4)
        limits = ((self.step, config.steps), (self.seconds - self.encoding_seconds, budget))
        return min(1.0, max(used / limit for used, limit in limits if limit))

    def _share_held_out(self, config: PlannedTrain) -> float:
        """Says how much is done of the part of the run in which the validation images are not trained on."""
        return min(1.0, self.share_done(config) / config.validation_until)

    def trains_on_validation(self, config: PlannedTrain) -> bool:
        return config.trains_on_validation and self.validated_share >= 1

    def validation_is_due(self, config: PlannedTrain) -> bool:
        done = self._share_held_out(config)
        if self.trains_on_validation(config):
            return False
        if config.validate_every:
            return done >= 1 or self.step // config.validate_every > self.validated_step // config.validate_every
        return int(config.validations * done) > int(config.validations * self.validated_share)

    def record_validation(self, metrics: dict[str, Any], config: PlannedTrain) -> bool:
        """Returns whether these are now the weights to export."""
        self.validated_step, self.validated_share = self.step, self._share_held_out(config)
        kind, _, name = config.best_metric.partition(".")
        kind = "f1" if kind == "miou" and "f1" in metrics else kind  # objects are judged as objects
        value = (metrics[kind][name] if name else metrics[kind]) or 0.0
        score = -value if kind == "loss" else value
        tied = score == self.best_score
        if self.best_score is None or score > self.best_score:
            self.best_score, self.stale_validations = score, 0
        else:
            self.stale_validations += 1
            self.plateaus += self.stale_validations % config.plateau_patience == 0
        # Of equal scores the later wins: a tiny validation split may tell nothing apart.
        chosen = self.stale_validations == 0 or tied or config.keep == "last" or config.trains_on_validation
        self.metrics = metrics if chosen else self.metrics
        return chosen

    def adapt_loss_scale(self, steps: int, overflowed: bool) -> None:
        self.calm_steps = 0 if overflowed else self.calm_steps + steps
        if overflowed or self.calm_steps >= _CALM_STEPS:
            self.loss_scale, self.calm_steps = max(1.0, self.loss_scale * (0.5 if overflowed else 2)), 0


@dataclass(frozen=True)
class Checkpoint:
    state: State
    arrays: Arrays  # weights/NAME, average/NAME, chosen/NAME, and the optimiser's slots
    class_names: list[str]
    network: dict[str, Any]  # the `model` settings that the weights fit

    def part(self, prefix: str) -> Arrays:
        return part_of(self.arrays, prefix)

    @property
    def current_weights(self) -> Arrays:
        return self.part("average") or self.part("weights")


def part_of(arrays: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}


def list_checkpoints(folder: str) -> list[str]:
    """Lists the checkpoints, oldest first."""
    return sorted(map(str, Path(folder).glob("step-*.npz")))


def write_checkpoint(folder: str, checkpoint: Checkpoint, kept: int) -> None:
    about = {"format_version": CHECKPOINT_FORMAT, "state": asdict(checkpoint.state), "classes": checkpoint.class_names}
    about["network"] = checkpoint.network
    content = io.BytesIO()
    np.savez(content, about=np.array(json.dumps(about)), **checkpoint.arrays)  # type: ignore[arg-type]
    path = os.path.join(folder, f"step-{checkpoint.state.step:09}.npz")
    write_atomically(path, content.getvalue())
    earlier = [other for other in list_checkpoints(folder) if other <= path]
    for other in earlier[:-kept]:
        os.remove(other)
    for partial in Path(folder).glob(".*.partial"):  # of a save that was killed
        partial.unlink()


def write_frozen(folder: str, weights: Arrays) -> None:
    """Stores the weights of an encoder that runs only once. They never change, so the checkpoints leave them out."""
    content = io.BytesIO()
    np.savez(content, **weights)  # type: ignore[arg-type]
    write_atomically(os.path.join(folder, _FROZEN_FILE), content.getvalue())


def read_frozen(folder: str) -> Arrays:
    """Reads a frozen encoder's weights. Gives none if their file is missing or damaged."""
    try:
        return _read_arrays(os.path.join(folder, _FROZEN_FILE))
    except _DAMAGE:
        return {}


def _read_arrays(path: str) -> Arrays:
    with np.load(io.BytesIO(Path(path).read_bytes())) as archive:
        return dict(archive)


def read_checkpoint(path: str) -> Checkpoint | None:
    """Reads a checkpoint. Gives None if its file is missing or damaged."""
    try:
        arrays = _read_arrays(path)
        about = json.loads(str(arrays.pop("about")))
        return Checkpoint(State(**about["state"]), arrays, about["classes"], about.get("network", {}))
    except _DAMAGE:
        logging.warning("%s is damaged or incomplete, so this checkpoint is not used.", path)
        return None


def newest_checkpoint(folder: str) -> Checkpoint | None:
    return next(filter(None, map(read_checkpoint, reversed(list_checkpoints(folder)))), None)
