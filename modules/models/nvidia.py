"""The two networks of NVIDIA's UNet_Industrial. They have no normalisation layers."""

from keras import KerasTensor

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
