"""MobileNetV4 (Qin and others, 2024), pretrained on ImageNet."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from maskline.modules.models.encoders import Encoder, Features, Pin

if TYPE_CHECKING:
    from keras import KerasTensor

    from maskline.modules.models.encoder_parts import EncoderParts


class _Bottleneck(NamedTuple):
    """The kernel sizes are those of two depthwise convolutions, before and after widening; 0 leaves one out."""

    start_size: int
    middle_size: int
    wide: int


_FILTERS = ((32, 32), (96, 64))  # of the two convolutions in each of the first two stages
_THIRD = ((5, 5, 192), *[(0, 3, 192)] * 4, (3, 0, 384))
_FOURTH = ((3, 3, 576), (5, 5, 512), (0, 5, 512), (0, 5, 384), (0, 3, 512), (0, 3, 512))
_BOTTLENECKS = ((96, _THIRD), (128, _FOURTH))


def _mobilenet(image: KerasTensor, parts: EncoderParts) -> Features:
    stem = parts.relu(parts.batch_norm(parts.conv(image, 32, 3, "conv_stem", stride=2), "bn1"), "act1")
    x, stages = stem, []
    for stage, number in parts.stages(range(4)):
        if number < len(_FILTERS):
            x = _plain(x, stage, f"blocks_{number}_0", _FILTERS[number][0], size=3, stride=2)
            x = _plain(x, stage, f"blocks_{number}_1", _FILTERS[number][1])
        else:
            filters, shapes = _BOTTLENECKS[number - len(_FILTERS)]
            for index, shape in enumerate(shapes):
                x = _bottleneck(x, stage, f"blocks_{number}_{index}", _Bottleneck(*shape), filters, 1 if index else 2)
        stages.append(_plain(x, stage, "blocks_4_0", 960) if stage.stage == 4 else x)
    return Features(stages, stem)


def _plain(x: KerasTensor, parts: EncoderParts, name: str, filters: int, size: int = 1, stride: int = 1) -> KerasTensor:
    x = parts.conv(x, filters, size, f"{name}_conv", stride)
    return parts.relu(parts.batch_norm(x, f"{name}_bn1"), f"{name}_act")


def _bottleneck(
    x: KerasTensor, parts: EncoderParts, name: str, shape: _Bottleneck, filters: int, stride: int
) -> KerasTensor:
    shortcut = x
    if shape.start_size:
        x = parts.batch_norm(parts.depthwise(x, shape.start_size, f"{name}_dw_start_conv"), f"{name}_dw_start_bn")
    x = parts.batch_norm(parts.conv(x, shape.wide, 1, f"{name}_pw_exp_conv"), f"{name}_pw_exp_bn")
    x = parts.relu(x, f"{name}_pw_exp_act")
    if shape.middle_size:
        x = parts.depthwise(x, shape.middle_size, f"{name}_dw_mid_conv", stride)
        x = parts.relu(parts.batch_norm(x, f"{name}_dw_mid_bn"), f"{name}_dw_mid_act")
    x = parts.batch_norm(parts.conv(x, filters, 1, f"{name}_pw_proj_conv"), f"{name}_pw_proj_bn")
    return parts.add(x, shortcut, f"{name}_add") if stride == 1 else x


_WEIGHTS = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
_PIN = Pin(
    "331fb803779522b685cf942e15f914fb6741c1eb", "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4"
)
ENCODERS = [
    Encoder("mobilenetv4-small", _WEIGHTS, _mobilenet, "conv_stem", 7.4e3, (32, 64, 96, 960), _PIN, has_stem=True)
]
