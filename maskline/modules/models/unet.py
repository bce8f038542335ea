"""The classic U-Net."""

import keras
from keras import layers

from maskline.modules.config.schema import ModelConfig
from maskline.modules.models.layers import CropLike, PadToMultiple


def build_unet(config: ModelConfig, channels: int, classes: int) -> keras.Model:
    def block(features: keras.KerasTensor, filters: int, name: str) -> keras.KerasTensor:
        for index in (1, 2):
            features = layers.Conv2D(
                filters,
                3,
                padding="same",
                use_bias=False,
                kernel_initializer="he_normal",
                name=f"{name}_conv{index}",
            )(features)
            # Keras's momentum of 0.99 leaves the statistics stale after a short run.
            features = layers.BatchNormalization(momentum=0.9, name=f"{name}_norm{index}")(features)
            features = layers.ReLU(name=f"{name}_relu{index}")(features)
        return features

    image = keras.Input((None, None, channels), name="image")
    features = PadToMultiple(2**config.depth, name="pad")(image)
    skip_connections = []
    for level in range(config.depth):
        skip_connections.append(block(features, config.width * 2**level, f"down{level}"))
        features = layers.MaxPooling2D(name=f"down{level}_pool")(skip_connections[-1])
    features = block(features, config.width * 2**config.depth, "bottleneck")
    for level in reversed(range(config.depth)):
        features = layers.Conv2DTranspose(config.width * 2**level, 2, 2, name=f"up{level}_grow")(features)
        features = layers.Concatenate(name=f"up{level}_join")([features, skip_connections[level]])
        features = block(features, config.width * 2**level, f"up{level}")
    logits = layers.Conv2D(classes, 1, name="head")(features)
    return keras.Model(image, CropLike(name="crop", dtype="float32")([logits, image]), name="unet")
