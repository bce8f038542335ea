"""DINOv2 (Oquab and others, 2023): a vision transformer, pretrained on photos without labels."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from maskline.modules.models.encoders import Encoder, Features, FineStage, Pin, Tensors

if TYPE_CHECKING:
    from keras import KerasTensor

    from maskline.modules.models.encoder_parts import EncoderParts

_WIDTH, _HEADS, _BLOCKS_A_STAGE = 384, 6, 3
_PATCH = 16  # it was pretrained on 14, which no decoder can reach by doubling
_PRETRAINED_GRID, _LARGEST_GRID = 37, 128  # patches along a side


def _dinov2(image: KerasTensor, parts: EncoderParts) -> Features:
    grid = parts.patches(image, _WIDTH, _PATCH, "patch_embed_proj")
    x, stages = parts.embed(grid, _PRETRAINED_GRID, _LARGEST_GRID, "embedding"), []
    for stage, first in parts.stages(range(0, 4 * _BLOCKS_A_STAGE, _BLOCKS_A_STAGE)):
        for index in range(first, first + _BLOCKS_A_STAGE):
            x = _block(x, stage, f"blocks_{index}")
        name = f"norm{stage.stage}"
        stages.append(stage.to_grid(stage.layer_norm(x, name), grid, name, skipped=1))
    return Features(stages)


def _block(x: KerasTensor, parts: EncoderParts, name: str) -> KerasTensor:
    change = parts.attention(parts.layer_norm(x, f"{name}_norm1"), _HEADS, f"{name}_attn")
    x = parts.add(x, parts.scale(change, f"{name}_ls1"), f"{name}_add1")
    change = parts.mlp(parts.layer_norm(x, f"{name}_norm2"), f"{name}_mlp")
    return parts.add(x, parts.scale(change, f"{name}_ls2"), f"{name}_add2")


def _adapt(tensors: Tensors) -> Tensors:
    if not {"patch_embed.proj.weight", "pos_embed", "cls_token", "norm.weight", "norm.bias"} <= set(tensors):
        return tensors  # another network's, which is refused once its names are compared with ours
    kernel, positions = tensors["patch_embed.proj.weight"], tensors["pos_embed"][0]
    # Shrinking an image by 14/16 mixes pixels only within a patch, so a 16x16 kernel can do that too.
    centres = (np.arange(kernel.shape[-1]) + 0.5) * _PATCH / kernel.shape[-1] - 0.5
    shrinking = np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(_PATCH)))  # [14, 16], bilinear
    return tensors | {
        "patch_embed.proj.weight": shrinking.T @ kernel @ shrinking,
        "embedding.class_token": tensors["cls_token"][0, 0] + positions[0],
        "embedding.positions": positions[1:],
        # Each stage's output goes through the final normalisation.
        **{f"norm{stage}.{kind}": tensors[f"norm.{kind}"] for stage in range(1, 5) for kind in ("weight", "bias")},
    }


_SMALL = Encoder(
    "dinov2-small",
    "timm/vit_small_patch14_dinov2.lvd142m",
    _dinov2,
    "patch_embed_proj",
    operations=2e5,
    channels=(_WIDTH, _WIDTH, _WIDTH, _WIDTH),
    pin=Pin(
        "4610ca143709d58a633b6397a74412c2c3842454", "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"
    ),
    strides=(_PATCH, _PATCH, _PATCH, _PATCH),
    largest_side=_PATCH * _LARGEST_GRID,
    adapt=_adapt,
)
ENCODERS = [
    _SMALL,
    replace(_SMALL, name="dinov2-hybrid", operations=2.2e5, fine=FineStage("resnet18", ("conv1", "bn1", "layer1"))),
]
