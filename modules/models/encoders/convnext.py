"""ConvNeXt (Liu and others, 2022), pretrained on ImageNet-22k."""

from __future__ import annotations

from typing import TYPE_CHECKING

from maskline.modules.models.encoders import Encoder, Features, Pin

if TYPE_CHECKING:
    from keras import KerasTensor

    from maskline.modules.models.encoder_parts import EncoderParts

_BLOCKS, _WIDTHS = (3, 3, 9, 3), (96, 192, 384, 768)


def _convnext(image: KerasTensor, parts: EncoderParts) -> Features:
    x, stages = _normalise(parts.patches(image, _WIDTHS[0], 4, "stem_0"), parts, "stem_1"), []
    for stage, (count, width) in parts.stages(zip(_BLOCKS, _WIDTHS, strict=True)):
        name = f"stages_{stage.stage - 1}"
        if stage.stage > 1:
            x = stage.patches(_normalise(x, stage, f"{name}_downsample_0"), width, 2, f"{name}_downsample_1")
        for index in range(count):
            x = _block(x, stage, f"{name}_blocks_{index}")
        stages.append(x)
    return Features(stages)


def _normalise(x: KerasTensor, parts: EncoderParts, name: str) -> KerasTensor:
    return parts.to_grid(parts.layer_norm(parts.to_tokens(x, name), name), x, name)


def _block(x: KerasTensor, parts: EncoderParts, name: str) -> KerasTensor:
    tokens = parts.to_tokens(parts.depthwise(x, 7, f"{name}_conv_dw", bias=True), name)
    tokens = parts.scale(parts.mlp(parts.layer_norm(tokens, f"{name}_norm"), f"{name}_mlp"), name)
    return parts.add(parts.to_grid(tokens, x, name), x, f"{name}_add")


_PIN = Pin(
    "342f2588bb2ea79d793d0712c9be16ec6ae0149a", "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b"
)
ENCODERS = [Encoder("convnext-tiny", "timm/convnext_tiny.fb_in22k", _convnext, "stem_0", 1.8e5, _WIDTHS, _PIN)]
