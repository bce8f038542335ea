"""Fills in what the user left open, and refuses settings that don't fit the data."""

import math
from collections.abc import Iterable
from typing import Any

from maskline.modules.config.schema import Config
from maskline.modules.config.values import Section
from maskline.modules.data.description import Description
from maskline.modules.errors import InputError, suggestion
from maskline.modules.preprocessing.geometry import working_size

DEFAULT_BUDGET = 300.0
DEFAULT_BATCH_SIZE = 8
# For each optimiser: rate, momentum, decay of squared gradients, weight decay.
_OPTIMISER_DEFAULTS = {
    "sgd": (3e-2, 0.9, 0.0, 0.0),
    "rmsprop": (1e-3, 0.0, 0.9, 0.0),
    "centered_rmsprop": (1e-3, 0.0, 0.9, 0.0),
    "adam": (3e-3, 0.9, 0.999, 0.0),
    "adamw": (3e-3, 0.9, 0.999, 1e-2),
}


def make_plan(config: Config, description: Description, train_records: int) -> Config:
    """Nothing here depends on timings or on the number of workers."""
    require_fit(config, description)
    train = config.train
    batch_size = train.batch_size or DEFAULT_BATCH_SIZE
    epoch_steps = train_records / batch_size
    steps = min(filter(None, [train.steps, train.epochs and math.ceil(train.epochs * epoch_steps)]), default=None)
    counts_validations = train.patience or train.schedule == "plateau"
    defaults = dict(
        zip(
            ("learning_rate", "momentum", "square_decay", "weight_decay"),
            _OPTIMISER_DEFAULTS[train.optimiser],
            strict=True,
        )
    )
    train = _filled(
        train.model_copy(update={"steps": steps}),
        batch_size=batch_size,
        time_budget=None if steps else DEFAULT_BUDGET,
        validate_every=math.ceil(epoch_steps) if counts_validations else None,
        **defaults,
    )
    model = _filled(config.model, input_size=working_size(description, None))
    precision = "float32" if config.runtime.precision == "auto" else config.runtime.precision
    runtime = config.runtime.model_copy(update={"precision": precision})
    return config.model_copy(update={"train": train, "model": model, "runtime": runtime})


def _filled(section: Section, **choices: Any) -> Any:
    return section.model_copy(update={key: value for key, value in choices.items() if getattr(section, key) is None})


def require_fit(config: Config, description: Description) -> None:
    train, names = config.train, description.class_names
    for name in train.class_weights:
        _require_choice("train.class_weights", name, names)
    scored = [name for name, pixels in zip(names, description.class_pixels["validation"], strict=True) if pixels]
    by_class = [f"{kind}.{name}" for kind in ("iou", "dice") for name in scored]
    _require_choice("train.best_metric", train.best_metric, ["miou", "mean_dice", "pixel_accuracy", "loss", *by_class])
    if config.model.input_normalisation in ("zero_one", "zero_centered") and description.dtype == "float32":
        raise InputError(
            f"model.input_normalisation is {config.model.input_normalisation}, but float pixels have no fixed range.\n"
            "Use --set model.input_normalisation=z_score"
        )


def _require_choice(key: str, given: str, choices: Iterable[str]) -> None:
    if given not in choices:
        raise InputError(f"{key} has {given!r}, which this data doesn't offer. {suggestion(given, choices)}")
