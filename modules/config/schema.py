"""Every setting, with its type, default and description. None leaves a choice to the planner."""

import json
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import Field

from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.data import DataConfig
from maskline.modules.config.gate import GateConfig
from maskline.modules.config.model import ModelConfig
from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.config.train import PlannedTrain, TrainConfig
from maskline.modules.config.values import Count, Section


class ExportConfig(Section):
    check_images: Count = Field(32, description="The most validation images that a float export is checked on.")
    calibration_images: Count = Field(64, description="The most training images that an int8 export is calibrated on.")


class Config(Section):
    data: DataConfig = Field(default_factory=DataConfig.model_construct)
    model: ModelConfig = Field(default_factory=ModelConfig.model_construct)
    train: TrainConfig = Field(default_factory=TrainConfig.model_construct)
    runtime: RuntimeConfig = Field(default_factory=RuntimeConfig.model_construct)
    gate: GateConfig = Field(default_factory=GateConfig.model_construct)
    export: ExportConfig = Field(default_factory=ExportConfig.model_construct)
    cloud: CloudConfig = Field(default_factory=CloudConfig.model_construct)
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds weights, shuffling and augmentation.")


def without_needless_images(config: Config) -> Config:
    """Drops the unlabelled images where no limit on latency calls for a quick model, which alone gains from them."""
    return config if config.model.max_latency else config.with_settings({"data.unlabelled": ()})


class Plan(Config):
    """A config in which the planner has made every open choice."""

    train: PlannedTrain

    @classmethod
    def of(cls, config: Config) -> "Plan":
        return cls(**dict(config) | {"train": config.train.model_dump(exclude_none=True)})


def describe_settings(
    section: Section, prefix: str = "", found_choices: Mapping[str, list[str]] = {}
) -> dict[str, dict[str, Any]]:
    """Describes each setting. `found_choices` are for settings whose choices are files, and not a part of their
    type."""
    described: dict[str, dict[str, Any]] = {}
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        if isinstance(inner := getattr(section, name), Section):
            described |= describe_settings(inner, f"{prefix}{name}.", found_choices)
            continue
        value, choices = values[name], found_choices.get(prefix + name) or _choices(field.annotation)
        described[prefix + name] = {
            "value": value,
            "shown": "" if value in (None, [], {}) else value if isinstance(value, str) else json.dumps(value),
            "choices": choices,
            "meaning": (field.description or "") + (f" One of: {', '.join(choices)}." if choices else ""),
        }
    return described


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]
