"""What the work on one pixel costs, in the floating-point operations of machine.py's convolution."""

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.schema import Config
from maskline.modules.models.encoders import encoder_named
from maskline.modules.planning.situation import Situation

_PUBLISHED = {"xception": 5e5, "nvidia-tiny": 6e5, "nvidia-original": 4e6}
_USERS_NETWORK = 5e5  # a guess
_DECODER, _PIXEL_PATH_DECODER = 6e4, 1.2e5
_TRAINING, _ENCODING = 3.4, 2.0  # times the operations of a prediction


def affordable_operations(config: Config, situation: Situation) -> float | None:
    """In the whole run, if it is timed."""
    return situation.machine.flops * (config.train.time_budget or 0) if situation.machine else None


def encoding_cost(encoder: str | None, stages: int | None = None) -> float:
    return _ENCODING * encoder_named(encoder).operations * (stages or 4) / 4


def training_cost(model: ModelConfig, encoded: bool = False) -> float:
    """`encoded` leaves out an encoder that runs only once."""
    if model.architecture != "unet":
        return _PUBLISHED.get(model.architecture, _USERS_NETWORK)
    if model.encoder == "none":
        return 300 * (model.width or 16) ** 2 * (model.depth or 4)  # each level is about as much work as the first
    if encoded:
        return _PIXEL_PATH_DECODER
    stages = model.encoder_stages or 4
    trained = max(0, stages - (model.frozen_stages or 0))
    # Stages are about equal work, and one that trains is twice a frozen one. The stem and the decoder are as two.
    whole = _DECODER + _TRAINING * encoder_named(model.encoder or "resnet18").operations
    return whole * (2 + stages + trained) / 10
