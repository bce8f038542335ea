"""ResNet encoders, laid out as timm's are, so that its weights give its features."""

from dataclasses import dataclass

from keras import KerasTensor, layers

from maskline.modules.models.encoders.pretrained import RANDOM
from maskline.modules.models.layers import BatchNorm
from maskline.modules.models.parts import NORM_MOMENTUM, Parts

PREFIX = "encoder_"  # then timm's name for the layer, with underscores for its dots


@dataclass(frozen=True)
class Shape:
    blocks: tuple[int, ...]  # in each stage
    bottleneck: bool = False


SHAPES = {"resnet18": Shape((2, 2, 2, 2)), "resnet34": Shape((3, 4, 6, 3)), "resnet50": Shape((3, 4, 6, 3), True)}


def resnet(features: KerasTensor, parts: Parts) -> list[KerasTensor]:
    """The features of the stem and of each stage, at strides of 2, 4, 8 and so on."""
    config = parts.config
    shape, frozen = SHAPES[str(config.encoder)], config.frozen_stages or 0
    initialiser = "he_normal" if config.encoder_weights in (None, RANDOM) else "zeros"  # drawing them takes a second

    def pad(x: KerasTensor, amount: int, name: str) -> KerasTensor:
        # PyTorch pads both sides; at a stride of 2, TensorFlow's `same` pads only the far one.
        return layers.ZeroPadding2D(amount, name=f"{PREFIX}{name}_pad", **parts.layout)(x)

    def conv(x: KerasTensor, filters: int, size: int, stride: int, names: tuple[str, str], stage: int) -> KerasTensor:
        options = {"trainable": stage > frozen, "name": PREFIX + names[0], "use_bias": False, **parts.layout}
        x = pad(x, size // 2, names[0]) if stride > 1 and size > 1 else x
        x = layers.Conv2D(
            filters, size, stride, "valid" if stride > 1 else "same", kernel_initializer=initialiser, **options
        )(x)
        return BatchNorm(parts.axis, NORM_MOMENTUM, 1e-5, trainable=stage > frozen, name=PREFIX + names[1])(x)

    def relu(x: KerasTensor, name: str) -> KerasTensor:
        return layers.Activation("relu", name=PREFIX + name)(x)

    def block(x: KerasTensor, stage: int, index: int) -> KerasTensor:
        name, width, stride = f"layer{stage}_{index}", 32 * 2**stage, 2 if stage > 1 and not index else 1
        steps = [(width, 3, stride), (width, 3, 1)]  # filters, kernel size, stride
        if shape.bottleneck:
            steps = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        shortcut, filters = x, steps[-1][0]
        if stride > 1 or x.shape[parts.axis] != filters:
            shortcut = conv(x, filters, 1, stride, (f"{name}_downsample_0", f"{name}_downsample_1"), stage)
        for number, step in enumerate(steps, start=1):
            x = conv(x, *step, (f"{name}_conv{number}", f"{name}_bn{number}"), stage)
            if number == len(steps):
                x = layers.Add(name=f"{PREFIX}{name}_add")([x, shortcut])
            x = relu(x, f"{name}_act{number}")
        return x

    levels = [relu(conv(features, 64, 7, 2, ("conv1", "bn1"), stage=1), "act1")]
    # After ReLU nothing is below 0, so zeros pad as well as minus infinity.
    features = layers.MaxPooling2D(3, 2, name=f"{PREFIX}maxpool", **parts.layout)(pad(levels[0], 1, "maxpool"))
    for stage, blocks in enumerate(shape.blocks[: config.encoder_stages], start=1):
        for index in range(blocks):
            features = block(features, stage, index)
        levels.append(features)
    return levels
