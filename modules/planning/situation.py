"""All that a plan rests on, besides the config."""

from dataclasses import dataclass, field
from typing import Any

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description, Stored
from maskline.modules.planning.machine import Machine, Workers
from maskline.modules.planning.network import SHAPE_KEYS
from maskline.modules.preprocessing.geometry import Geometry


class Option(Stored):
    """One of the networks among which latency decides."""

    encoder: str
    shrink: float = 1.0  # of the sides that the plan would otherwise work at


class Speed(Stored):
    """The option that was chosen, with the latencies that were measured for that."""

    option: Option
    milliseconds: float
    live_milliseconds: float | None = None  # if that set the limit
    best: tuple[Option, float] | None = None  # a better option that was too slow


class LiveNetwork(Stored):
    """From the live model's card."""

    network: dict[str, Any]
    geometry: Geometry
    views: int

    @property
    def encoder(self) -> str:
        return self.network.get("encoder", "none")

    def agrees_with(self, model: ModelConfig) -> bool:
        """In every setting of the network's shape that is not open."""
        own = {"architecture": "unet", "encoder": "none", "pixel_path": False} | self.network
        stated = model.model_dump(include={"architecture", *SHAPE_KEYS}, exclude_none=True)
        return all(own.get(key) == value for key, value in stated.items())


@dataclass(frozen=True)
class Situation:
    data: Description
    train_records: int
    machine: Machine | None = None  # only for a run that is timed
    inherited: dict[str, Any] = field(default_factory=dict)  # the `model` settings of train.initial_weights
    live: LiveNetwork | None = None
    speed: Speed | None = None  # without it, the best option is taken
    workers: Workers | None = None  # if a launcher has started them
