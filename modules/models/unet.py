"""The classic U-Net."""

from keras import KerasTensor

from maskline.modules.models.parts import Parts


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
