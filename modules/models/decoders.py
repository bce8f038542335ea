"""Decoders for a pretrained encoder. They are light, so that a short budget goes into steps."""

from typing import Any

from keras import KerasTensor, layers

from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.parts import Parts

ByStride = dict[int, KerasTensor]
_WIDEST = 8  # times the width


def light_decoder(image: KerasTensor, encoded: ByStride, parts: Parts) -> KerasTensor:
    """A U-Net's, for an encoder with features at every stride. Returns features at `output_stride`."""
    config, stride = parts.config, max(encoded)
    assert config.width and config.output_stride
    features = parts.drop(encoded[stride])
    while stride > config.output_stride:
        stride //= 2
        filters, name = max(4, config.width * stride // 2), _level_name(stride)
        # Both are narrowed and then added: a 3x3 convolution of their concatenation is several times the work.
        coarse = parts.enlarge(parts.conv(features, filters, 1, f"{name}_narrow", use_bias=False), f"{name}_grow")
        fine = parts.conv(encoded.get(stride, image), filters, 1, f"{name}_skip", use_bias=False)
        features = layers.Add(name=f"{name}_join")([parts.crop(coarse, fine, name), fine])
        features = parts.activate(parts.normalise(features, f"{name}_norm1"), f"{name}_activation1")
        features = parts.conv(features, filters, 3, f"{name}_conv", use_bias=config.normalisation == "none")
        features = parts.activate(parts.normalise(features, f"{name}_norm2"), f"{name}_activation2")
    return features


def pixel_path_decoder(image: KerasTensor, encoded: ByStride, parts: Parts) -> KerasTensor:
    """The encoder says what is there. A few convolutions of the decoder's own see the pixels, and say exactly where."""
    config, stride = parts.config, max(encoded)
    assert config.width and config.output_stride
    width = config.width

    def filters_at(stride: int) -> int:
        return max(4, width * min(stride, 2 * _WIDEST) // 2)

    def block(x: KerasTensor, stride: int, size: int, name: str, **options: Any) -> KerasTensor:
        x = parts.conv(x, filters_at(stride), size, f"{name}_conv", use_bias=config.normalisation == "none", **options)
        return parts.activate(parts.normalise(x, f"{name}_norm"), f"{name}_activation")

    path, fine = {1: block(image, 1, 3, "path1")} if config.output_stride == 1 else {}, image
    for own in (own for own in (2, 4, 8) if own < stride):
        # Padded alike on odd and even sides, which `same` is not.
        fine = layers.ZeroPadding2D(1, name=f"path{own}_pad", **parts.layout)(fine)
        path[own] = fine = block(fine, own, 3, f"path{own}", strides=2, padding="valid")

    name = _level_name(stride)
    # A transformer's features already hold their surroundings; mixing neighbours again only overfits.
    size = 1 if encoder_named(config.encoder).largest_side else 3
    features = block(block(parts.drop(encoded[stride]), stride, 1, f"{name}_side"), stride, size, name)
    while stride > config.output_stride:
        stride //= 2
        name, joined = _level_name(stride), [path[stride]] if stride in path else []
        if stride in encoded:
            joined.append(block(encoded[stride], stride, 1, f"{name}_side"))
        coarse = parts.conv(features, filters_at(stride), 1, f"{name}_narrow", use_bias=False)
        coarse = parts.enlarge(coarse, f"{name}_grow", "bilinear" if stride > 2 else "nearest")  # which is quicker
        features = layers.Add(name=f"{name}_join")([parts.crop(coarse, joined[0], name), *joined])
        features = block(features, stride, 3, name)
    return features


def _level_name(stride: int) -> str:
    return f"up{stride.bit_length() - 1}"
