"""ResNets (He and others, 2016), pretrained on ImageNet."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from maskline.modules.models.encoders import Encoder, Features, Pin

if TYPE_CHECKING:
    from keras import KerasTensor

    from maskline.modules.models.encoder_parts import EncoderParts


def _resnet(blocks: tuple[int, ...], widening: int, image: KerasTensor, parts: EncoderParts) -> Features:
    stem = parts.relu(parts.batch_norm(parts.conv(image, 64, 7, "conv1", stride=2), "bn1"), "act1")
    x, stages = parts.max_pool(stem, "maxpool"), []
    for stage, count in parts.stages(blocks):
        for index in range(count):
            stride = 2 if stage.stage > 1 and not index else 1
            x = _block(x, stage, f"layer{stage.stage}_{index}", 32 * 2**stage.stage, widening, stride)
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
    return Encoder(name, f"timm/{name}.a1_in1k", build, "conv1", operations, channels, _PINS[name], has_stem=True)


_PINS = {
    "resnet18": Pin(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf", "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
    ),
    "resnet34": Pin(
        "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf", "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2"
    ),
    "resnet50": Pin(
        "767268603ca0cb0bfe326fa87277f19c419566ef", "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"
    ),
}
ENCODERS = [
    _encoder("resnet18", (2, 2, 2, 2), 1, 7.2e4),
    _encoder("resnet34", (3, 4, 6, 3), 1, 1.46e5),
    _encoder("resnet50", (3, 4, 6, 3), 4, 1.64e5),
]
