"""Chooses the network, and estimates what it costs to train."""

import math
from collections.abc import Collection
from typing import Any

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.models.pretrained import HUB_MODELS, RANDOM
from maskline.modules.planning.draft import Draft

# The settings that decide which weights a network has.
SHAPE_KEYS = {"encoder", "encoder_stages", "output_stride", "depth", "width"}
# Floating-point operations to train on one pixel, with a stage or two frozen.
_COSTS = {"resnet18": 2.2e5, "resnet34": 4.5e5, "resnet50": 5.5e5}
_OTHER_COSTS = {"xception": 5e5, "nvidia-tiny": 6e5, "nvidia-original": 4e6}
# A larger encoder is taken where the run still affords it this many pixels: 20,000 and 100,000 samples of 256x256.
_PIXELS_FOR = {"resnet50": 6.5e9, "resnet34": 1.3e9, "resnet18": 0}


def cost_of_a_pixel(model: ModelConfig) -> float:
    if model.architecture != "unet":
        return _OTHER_COSTS[model.architecture]
    if model.encoder == "none":
        return 300 * (model.width or 16) ** 2 * (model.depth or 4)  # each level is about as much work as the first
    return _COSTS[model.encoder or "resnet18"]


def choose_encoder(draft: Draft, flops: float, unavailable: Collection[str], inherited: dict[str, Any]) -> None:
    """`flops` is what the whole run can spend; 0 if that is unknown."""
    model = draft.config.model
    if model.depth is None and inherited.get("encoder") == (model.encoder or inherited.get("encoder")):
        draft.choose("as in train.initial_weights", {f"model.{key}": inherited.get(key) for key in sorted(SHAPE_KEYS)})
    if model.architecture != "unet" or model.depth:
        draft.choose("", {"model.encoder": "none"})
    if model.encoder_weights:
        draft.choose("the smallest; name the one that model.encoder_weights is for", {"model.encoder": "resnet18"})
    usable = [name for name in _PIXELS_FOR if name not in unavailable and flops / _COSTS[name] >= _PIXELS_FOR[name]]
    if not usable:
        draft.choose("no pretrained weights could be downloaded", {"model.encoder": "none"})
    elif usable[0] == "resnet18":
        draft.choose("pretrained on ImageNet, and the quickest to learn", {"model.encoder": usable[0]})
    else:
        draft.choose(
            "pretrained on ImageNet, and the largest that the budget trains well", {"model.encoder": usable[0]}
        )
    if draft.config.model.has_encoder and not draft.config.train.initial_weights:
        draft.choose("", {"model.encoder_weights": HUB_MODELS[str(draft.config.model.encoder)]})


def choose_shape(draft: Draft, data: Description, scale: float, window: tuple[int, int], samples: float) -> None:
    model, train = draft.config.model, draft.config.train
    if model.architecture != "unet":
        return
    if not model.has_encoder:
        depth = max(2, min(5, int(math.log2(min(window) / 8))))
        draft.choose("halves the window down to about 8 pixels", {"model.depth": depth})
        draft.choose("narrow for a short run, and wider for a long one", {"model.width": 32 if samples > 1e5 else 16})
        return
    name, width = data.thinnest[0], data.thinnest[1] * scale
    stride = 1 if width < 1.5 or samples > 5e4 else 2
    reason = f"{name} is down to {width:.1f} pixels across at the working size"
    draft.choose(
        "a long run can afford the finest logits" if samples > 5e4 else reason, {"model.output_stride": stride}
    )
    draft.choose(
        "a light decoder leaves more of the budget for steps",
        {"model.encoder_stages": 4, "model.width": 32 if samples > 2e4 or len(data.classes) > 16 else 16},
    )
    if model.encoder_weights == RANDOM and not train.initial_weights:
        draft.choose("the weights are random", {"model.frozen_stages": 0})
    elif data.channels not in (1, 3):
        draft.choose(f"the first filters must adapt to {data.channels} channels", {"model.frozen_stages": 0})
    elif samples > 2e4:
        draft.choose("the run is long enough to adapt every stage", {"model.frozen_stages": 0})
    else:
        draft.choose("early filters suit most images, and a frozen stage costs a third", {"model.frozen_stages": 1})
