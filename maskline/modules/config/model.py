"""The `model` section."""

from typing import Literal

from pydantic import Field

from maskline.modules.config.values import Count, Section, Size


class ModelConfig(Section):
    architecture: Literal["unet", "xception", "nvidia-tiny", "nvidia-original"] = Field(
        "unet", description="The network."
    )
    encoder: Literal["none"] | None = Field(None, description="A pretrained encoder.")
    input_size: Size | None = Field(None, description="The working size: one side, or height and width.")
    depth: int = Field(4, ge=1, le=8, description="`unet`: how many times the encoder halves the size.")
    width: Count = Field(16, description="`unet`: filters at the first level.")
    normalisation: Literal["batch", "group", "instance", "none"] = Field(
        "batch", description="`unet` and `xception`: what follows each convolution."
    )
    upsampling: Literal["transposed", "nearest", "bilinear"] = Field("transposed", description="`unet`: how it grows.")
    dropout: float = Field(0.0, ge=0, lt=1, description="The share of the bottleneck's channels dropped.")
    activation: Literal["relu", "leaky_relu", "prelu", "prelu_shared", "selu", "crelu", "elu"] = Field(
        "relu", description="`prelu` learns a slope for each channel, `prelu_shared` one for each layer."
    )
    initialiser: Literal["he_normal", "he_uniform", "glorot_normal", "glorot_uniform", "orthogonal"] = Field(
        "he_normal", description="Of the convolutions' kernels."
    )
    input_normalisation: Literal["z_score", "zero_one", "zero_centered", "none"] = Field(
        "z_score", description="`zero_one` and `zero_centered` map the pixel type's range to 0..1 and -1..1."
    )
    compute_layout: Literal["nhwc", "nchw"] = Field(
        "nhwc", description="Of tensors in training. `nchw` needs an accelerator or XLA."
    )
