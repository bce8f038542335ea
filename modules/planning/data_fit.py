"""Refuses settings that don't fit the data."""

from collections.abc import Iterable

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.errors import InputError, suggestion


def require_fit(config: Config, description: Description) -> None:
    train, names = config.train, description.class_names
    for name in train.class_weights:
        _require_choice("train.class_weights", name, names)
    foreground = [name for index, name in enumerate(names) if index != description.background]
    for key, by_name in (("model.thresholds", config.model.thresholds), ("model.min_region", config.model.min_region)):
        for name in by_name if isinstance(by_name, dict) else ():
            _require_choice(key, name, foreground)
    for name in config.gate.min_iou if isinstance(config.gate.min_iou, dict) else ():
        _require_choice("gate.min_iou", name, names)
    scored = [name for name, pixels in zip(names, description.class_pixels["validation"], strict=True) if pixels]
    by_class = [f"{kind}.{name}" for kind in ("iou", "dice") for name in scored]
    _require_choice("train.best_metric", train.best_metric, ["miou", "mean_dice", "pixel_accuracy", "loss", *by_class])
    if config.model.input_normalisation in ("zero_one", "zero_centered") and description.dtype == "float32":
        raise InputError(
            f"model.input_normalisation is {config.model.input_normalisation}, which needs to know the largest "
            "possible pixel value. Your images hold floats, which have none.\n"
            "Use --set model.input_normalisation=z_score"
        )


def _require_choice(key: str, given: str, choices: Iterable[str]) -> None:
    if given not in choices:
        raise InputError(
            f"{key} names {given!r}, which is not a choice for your data's classes. {suggestion(given, choices)}"
        )
