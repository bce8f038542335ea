"""A U-Net on a pretrained encoder. Its decoder is light, so that a short budget goes into steps."""

from keras import KerasTensor, layers

from maskline.modules.models.encoders.resnet import resnet
from maskline.modules.models.parts import Parts


def light_unet(image: KerasTensor, parts: Parts) -> KerasTensor:
    """Returns features at `output_stride`."""
    config = parts.config
    assert config.width and config.output_stride
    skip_connections = [image, *resnet(image, parts)]  # level n has a stride of 2**n
    features = parts.drop(skip_connections.pop())
    while 2 ** len(skip_connections) > config.output_stride:
        skip_connection = skip_connections.pop()
        level = len(skip_connections)
        filters, name = max(4, config.width * 2**level // 2), f"up{level}"
        # Both are narrowed and then added: a 3x3 convolution of their concatenation is several times the work.
        coarse = parts.enlarge(parts.conv(features, filters, 1, f"{name}_narrow", use_bias=False), f"{name}_grow")
        fine = parts.conv(skip_connection, filters, 1, f"{name}_skip", use_bias=False)
        features = layers.Add(name=f"{name}_join")([parts.crop(coarse, fine, name), fine])
        features = parts.activate(parts.normalise(features, f"{name}_norm1"), f"{name}_activation1")
        features = parts.conv(features, filters, 3, f"{name}_conv", use_bias=config.normalisation == "none")
        features = parts.activate(parts.normalise(features, f"{name}_norm2"), f"{name}_activation2")
    return features
