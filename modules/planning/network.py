"""Chooses the network, and estimates what it costs to train."""

import math
from collections.abc import Collection
from typing import Any

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.models.encoders.pretrained import HUB_MODELS, RANDOM
from maskline.modules.planning.plan import Draft
from maskline.modules.preprocessing.geometry import LEAST_WIDTH

# The settings that decide which weights a network has.
SHAPE_KEYS = {"encoder", "encoder_stages", "output_stride", "depth", "width"}
# What one pixel of training costs, in the floating-point operations of machine.py's convolution.
_COSTS = {"resnet18": 3e5, "resnet34": 5.5e5, "resnet50": 7e5}
_OTHER_COSTS = {"xception": 5e5, "nvidia-tiny": 6e5, "nvidia-original": 4e6}
# A larger encoder is taken where the run still affords it this many pixels: 20,000 and 100,000 samples of 256x256.
_PIXELS_FOR = {"resnet50": 6.5e9, "resnet34": 1.3e9, "resnet18": 0}
_SHORT_RUN = 5e8  # pixels through the whole network; about 20,000 samples of 160x160


def cost_of_a_pixel(model: ModelConfig) -> float:
    if model.architecture != "unet":
        return _OTHER_COSTS[model.architecture]
    if model.encoder == "none":
        return 300 * (model.width or 16) ** 2 * (model.depth or 4)  # each level is about as much work as the first
    stages = model.encoder_stages or 4
    trained = max(0, stages - (model.frozen_stages or 0))
    # Stages are about equal work, and one that trains is twice a frozen one. The stem and the decoder are as two.
    return _COSTS[model.encoder or "resnet18"] * (2 + stages + trained) / 10


def is_photographs(data: Description) -> bool:
    """Of the kind that the encoders were pretrained on, as far as the survey can tell."""
    return (data.channels, data.dtype) == (3, "uint8") and not data.is_sparse


def is_frozen(model: ModelConfig) -> bool:
    return model.has_encoder and (model.frozen_stages or 0) >= (model.encoder_stages or 4)


def choose_encoder(draft: Draft, flops: float, unavailable: Collection[str], inherited: dict[str, Any]) -> None:
    """`flops` is what the whole run can spend; 0 if that is unknown."""
    model = draft.config.model
    if model.depth is None and inherited.get("encoder") == (model.encoder or inherited.get("encoder")):
        draft.choose(
            "the network must match the one in train.initial_weights",
            {f"model.{key}": inherited.get(key) for key in sorted(SHAPE_KEYS)},
        )
    if model.architecture != "unet" or model.depth:
        draft.choose("", {"model.encoder": "none"})
    if model.encoder_weights:
        draft.choose(
            "assumed; if model.encoder_weights is for another network, set model.encoder", {"model.encoder": "resnet18"}
        )
    usable = [name for name in _PIXELS_FOR if name not in unavailable and flops / _COSTS[name] >= _PIXELS_FOR[name]]
    if not usable:
        draft.choose(
            "no pretrained weights could be downloaded, so the network learns from scratch", {"model.encoder": "none"}
        )
    elif usable[0] == "resnet18":
        draft.choose(
            "already trained on photos (ImageNet), and small enough to learn quickly", {"model.encoder": usable[0]}
        )
    else:
        draft.choose(
            "already trained on photos (ImageNet), and the time budget allows this larger one",
            {"model.encoder": usable[0]},
        )
    if draft.config.model.has_encoder and not draft.config.train.initial_weights:
        draft.choose("", {"model.encoder_weights": HUB_MODELS[str(draft.config.model.encoder)]})


def choose_stages(draft: Draft, data: Description, pixels: float) -> None:
    """`pixels` is how many the run could take through the whole network."""
    model = draft.config.model
    if not model.has_encoder:
        return
    if pixels < _SHORT_RUN and data.is_sparse:
        draft.choose(
            "the labelled regions are small, so the encoder's last stage is left out to save time",
            {"model.encoder_stages": 3},
        )
    draft.choose(
        "the whole encoder is used, so that the network sees more around each pixel", {"model.encoder_stages": 4}
    )
    if model.encoder_weights == RANDOM and not draft.config.train.initial_weights:
        reason, frozen = "the whole encoder is trained, because it starts from random weights", 0
    elif data.channels not in (1, 3):
        reason, frozen = f"the whole encoder is trained, because it has never seen {data.channels} channels", 0
    elif pixels >= _SHORT_RUN:
        reason, frozen = "there is enough time to train the whole encoder on your images", 0
    elif is_photographs(data):
        reason, frozen = "the encoder already suits colour photos, so it is not trained, which saves time", 4
    else:
        reason, frozen = "the encoder's first stage suits any image; the others are trained on yours", 1
    draft.choose(reason, {"model.frozen_stages": frozen})


def choose_decoder(draft: Draft, data: Description, scale: float, window: tuple[int, int], samples: float) -> None:
    model = draft.config.model
    if model.architecture != "unet":
        return
    if not model.has_encoder:
        depth = max(2, min(5, int(math.log2(min(window) / 8))))
        draft.choose(
            f"the network halves each image {depth} times, to see more around each pixel", {"model.depth": depth}
        )
        if samples > 1e5:
            draft.choose("there is enough time to train a wider network", {"model.width": 32})
        draft.choose("a narrow network learns faster in a short run", {"model.width": 16})
        return
    if samples > 1e5:
        draft.choose("there is enough time to predict every pixel separately", {"model.output_stride": 1})
    name, width = data.thin_class[0], data.thin_class[1] * scale
    stride = 1 if width < LEAST_WIDTH else 2
    finding = "every pixel is predicted separately" if stride == 1 else "predicting every second pixel is fine enough"
    draft.choose(
        f"{name} is {width:.1f} pixels wide as the network sees it, so {finding}", {"model.output_stride": stride}
    )
    if is_frozen(model):
        draft.choose("a wider decoder, because it is the only part that is trained", {"model.width": 32})
    if samples > 5e4:
        draft.choose("there is enough time to train a wider decoder", {"model.width": 32})
    if len(data.classes) > 8:
        draft.choose(f"a wider decoder, to tell {len(data.classes)} classes apart", {"model.width": 32})
    draft.choose("a narrow decoder learns faster in a short run", {"model.width": 16})
