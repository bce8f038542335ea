"""Published networks.

The two of NVIDIA's UNet_Industrial have no normalisation layers. The Xception-style network of Azure ML's Oxford Pets
pipeline has residuals, and no skip connections.
"""

from keras import KerasTensor, layers

from maskline.modules.models.parts import Parts

# The filters of the encoder's levels; then of two convolutions and an upsampling, from the bottleneck up.
Filters = tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]
TINY: Filters = ((32, 32, 64, 128), ((256, 256, 128), (128, 64, 64), (64, 32, 32), (32, 16, 16), (32, 32)))
ORIGINAL: Filters = (
    (64, 128, 256, 512),
    ((1024, 1024, 512), (512, 256, 256), (256, 128, 128), (128, 64, 64), (64, 64)),
)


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
