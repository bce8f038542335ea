"""ResNets (He and others, 2016), pretrained on ImageNet."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from maskline.modules.models.encoders import Encoder, Features

if TYPE_CHECKING:
    from keras import KerasTensor

    from maskline.modules.models.encoder_parts import EncoderParts


def _resnet(blocks: tuple[int, ...], widening: int, image: KerasTensor, parts: EncoderParts) -> Features:
    stem = parts.relu(parts.batch_norm(parts.conv(image, 64, 7, "conv1", stride=2), "bn1"), "act1")
    x, stages = parts.max_pool(stem, "maxpool"), []
    for own, count in parts.stages(blocks):
        for index in range(count):
            stride = 2 if own.stage > 1 and not index else 1
            x = _block(x, own, f"layer{own.stage}_{index}", 32 * 2**own.stage, widening, stride)
        stages.append(x)
    return Features(stages, stem)


def _block(x: KerasTensor, parts: EncoderParts, name: str, width: int, widening: int, stride: int) -> KerasTensor:
    steps = [(width, 3, stride), (width, 3, 1)]  # filters, kernel size, stride
    if widening > 1:
        steps = [(width, 1, 1), (width, 3, stride), (widening * width, 1, 1)]
    shortcut = x
    if stride > 1 or parts.channels_of(x) != widening * width:
        shortcut = parts.conv(x, widening * width, 1, f"{name}_downsample_0", stride)
        shortcut = parts.batch_norm(shortcut, f"{name}_downsample_1")
    for number, (filters, size, own_stride) in enumerate(steps, start=1):
        x = parts.batch_norm(parts.conv(x, filters, size, f"{name}_conv{number}", own_stride), f"{name}_bn{number}")
        if number == len(steps):
            x = parts.add(x, shortcut, f"{name}_add")
        x = parts.relu(x, f"{name}_act{number}")
    return x


def _encoder(name: str, blocks: tuple[int, ...], widening: int, operations: float) -> Encoder:
    channels = (64 * widening, 128 * widening, 256 * widening, 512 * widening)
    build = partial(_resnet, blocks, widening)
    return Encoder(name, f"timm/{name}.a1_in1k", build, "conv1", operations, channels, has_stem=True)


ENCODERS = [
    _encoder("resnet18", (2, 2, 2, 2), 1, 7.2e4),
    _encoder("resnet34", (3, 4, 6, 3), 1, 1.46e5),
    _encoder("resnet50", (3, 4, 6, 3), 4, 1.64e5),
]
