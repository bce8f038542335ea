"""The classic U-Net, published networks, and the light decoders for a pretrained encoder.

The two networks of NVIDIA's UNet_Industrial have no normalisation layers. The Xception-style network of Azure ML's
Oxford Pets pipeline has residuals, and no skip connections.
"""

from typing import Any

from keras import KerasTensor, layers

from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.layers import Parts

# The filters of the encoder's levels; then of two convolutions and an upsampling, from the bottleneck up.
Filters = tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]
TINY: Filters = ((32, 32, 64, 128), ((256, 256, 128), (128, 64, 64), (64, 32, 32), (32, 16, 16), (32, 32)))
ORIGINAL: Filters = (
    (64, 128, 256, 512),
    ((1024, 1024, 512), (512, 256, 256), (256, 128, 128), (128, 64, 64), (64, 64)),
)

ByStride = dict[int, KerasTensor]
_WIDEST = 8  # times the width


def unet(features: KerasTensor, parts: Parts) -> KerasTensor:
    config, depth, width = parts.config, parts.config.depth, parts.config.width
    assert depth and width

    def block(x: KerasTensor, level: int, name: str) -> KerasTensor:
        for index in (1, 2):
            biased = config.normalisation == "none"
            x = parts.conv(x, width * 2**level, 3, f"{name}_conv{index}", use_bias=biased)
            x = parts.activate(parts.normalise(x, f"{name}_norm{index}"), f"{name}_activation{index}")
        return x

    skip_connections = []
    for level in range(depth):
        skip_connections.append(block(features, level, f"down{level}"))
        features = parts.pool(skip_connections[-1], f"down{level}_pool")
    features = parts.drop(block(features, depth, "bottleneck"))
    for level in reversed(range(depth)):
        filters, name = width * 2**level, f"up{level}"
        if config.upsampling == "transposed":
            features = parts.conv(features, filters, 2, f"{name}_grow", transposed=True, strides=2)
        else:  # narrowed first, which is a quarter of the work
            features = parts.enlarge(
                parts.conv(features, filters, 1, f"{name}_narrow"), f"{name}_grow", config.upsampling
            )
        features = block(parts.join(features, skip_connections[level], f"{name}_join"), level, name)
    return features


def nvidia(filters: Filters, features: KerasTensor, parts: Parts) -> KerasTensor:
    def conv(x: KerasTensor, count: int, name: str, size: int = 3) -> KerasTensor:
        return parts.activate(parts.conv(x, count, size, name), f"{name}_activation")

    skip_connections = []
    for level, count in enumerate(filters[0]):
        skip_connections.append(conv(conv(features, count, f"down{level}_conv1"), count, f"down{level}_conv2"))
        features = parts.pool(skip_connections[-1], f"down{level}_pool")
    for level, (first, second, *upward) in enumerate(filters[1]):
        features = conv(conv(features, first, f"up{level}_conv1"), second, f"up{level}_conv2")
        features = parts.drop(features) if level == 0 else features
        if upward:
            features = conv(parts.enlarge(features, f"up{level}_grow"), upward[0], f"up{level}_conv3", size=2)
            features = parts.join(features, skip_connections.pop(), f"up{level}_join")
    return features


def xception(features: KerasTensor, parts: Parts) -> KerasTensor:
    finer = [features]  # one of each size, to crop the decoder's features to
    # As `same` does on an even side. On an odd one it would pad the near end too, and so shift the features.
    features = layers.ZeroPadding2D(((0, 2), (0, 2)), name="entry_pad", **parts.layout)(features)
    features = parts.conv(features, 32, 3, "entry_conv", strides=2, padding="valid")
    features = parts.activate(parts.normalise(features, "entry_norm"), "entry_activation")

    for level, filters in enumerate((64, 128, 256)):
        name, x = f"down{level}", features
        finer.append(features)
        for index in (1, 2):
            x = parts.separable_conv(parts.activate(x, f"{name}_activation{index}"), filters, f"{name}_conv{index}")
            x = parts.normalise(x, f"{name}_norm{index}")
        residual = parts.conv(features, filters, 1, f"{name}_residual", strides=2)
        features = layers.Add(name=f"{name}_add")([parts.pool(x, f"{name}_pool", size=3), residual])
    features = parts.drop(features)

    for level, filters in enumerate((256, 128, 64, 32)):
        name, x = f"up{level}", features
        for index in (1, 2):
            x = parts.activate(x, f"{name}_activation{index}")
            x = parts.normalise(
                parts.conv(x, filters, 3, f"{name}_conv{index}", transposed=True), f"{name}_norm{index}"
            )
        # Enlarging after the 1x1 convolution and the sum gives the same values for a quarter of the work.
        residual = parts.conv(features, filters, 1, f"{name}_residual")
        features = parts.enlarge(layers.Add(name=f"{name}_add")([x, residual]), f"{name}_grow")
        features = parts.crop(features, finer.pop(), name)
    return features


def light_decoder(image: KerasTensor, encoded: ByStride, parts: Parts) -> KerasTensor:
    """Builds a U-Net's decoder, for an encoder with features at every stride. Returns features at `output_stride`."""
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
    """Builds a decoder with a few convolutions on the pixels. The encoder says what is there, and these say where."""
    config, stride = parts.config, max(encoded)
    assert config.width and config.output_stride
    width = config.width

    def filters_at(stride: int) -> int:
        return max(4, width * min(stride, 2 * _WIDEST) // 2)

    def block(x: KerasTensor, stride: int, size: int, name: str, **options: Any) -> KerasTensor:
        x = parts.conv(x, filters_at(stride), size, f"{name}_conv", use_bias=config.normalisation == "none", **options)
        return parts.activate(parts.normalise(x, f"{name}_norm"), f"{name}_activation")

    path, fine = {1: block(image, 1, 3, "path1")} if config.output_stride == 1 else {}, image
    sides = dict(encoded)
    for finer in (level for level in (2, 4, 8) if level < stride):
        if finer in encoded and 2 * finer not in encoded:  # a FineStage, which the path goes on from
            path[finer] = fine = block(sides.pop(finer), finer, 1, f"path{finer}")
            continue
        # Padded alike on odd and even sides, which `same` is not.
        fine = layers.ZeroPadding2D(1, name=f"path{finer}_pad", **parts.layout)(fine)
        path[finer] = fine = block(fine, finer, 3, f"path{finer}", strides=2, padding="valid")

    name = _level_name(stride)
    # A transformer's features already hold their surroundings; mixing neighbours again only overfits.
    size = 1 if encoder_named(config.encoder).largest_side else 3
    features = block(block(parts.drop(encoded[stride]), stride, 1, f"{name}_side"), stride, size, name)
    while stride > config.output_stride:
        stride //= 2
        name, joined = _level_name(stride), [path[stride]] if stride in path else []
        if stride in sides:
            joined.append(block(sides[stride], stride, 1, f"{name}_side"))
        coarse = parts.conv(features, filters_at(stride), 1, f"{name}_narrow", use_bias=False)
        coarse = parts.enlarge(coarse, f"{name}_grow", "bilinear" if stride > 2 else "nearest")  # which is quicker
        features = layers.Add(name=f"{name}_join")([parts.crop(coarse, joined[0], name), *joined])
        features = block(features, stride, 3, name)
    return features


def _level_name(stride: int) -> str:
    return f"up{stride.bit_length() - 1}"
