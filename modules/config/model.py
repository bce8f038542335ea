"""The `model` section."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints, model_validator

from maskline.modules.config.values import LARGEST_SIDE, Latency, Section, Size, or_code

Threshold = Annotated[float, Field(gt=0, lt=1)]
Area = Annotated[int, Field(ge=0, lt=2**31)]
ArchitectureName = Literal["unet", "xception", "nvidia-tiny", "nvidia-original", "none"]
_OF_AN_ENCODER = ("encoder_weights", "encoder_stages", "frozen_stages", "output_stride", "pixel_path")


class ModelConfig(Section):
    architecture: Annotated[ArchitectureName | str, or_code(ArchitectureName)] = Field(
        "unet", description="The network, or your own as `package.module:function`. `none` is prototypes alone."
    )
    encoder: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)] | None = Field(
        None, description="`unet`: a pretrained encoder, under a light decoder. `none` is the classic U-Net."
    )
    encoder_weights: str | None = Field(
        None, description="A safetensors file, a model on the Hugging Face Hub, or `random`. By default timm's."
    )
    encoder_stages: int | None = Field(None, ge=1, le=4, description="How many of the encoder's four stages are used.")
    frozen_stages: int | None = Field(None, ge=0, le=4, description="How many of them keep their weights.")
    output_stride: int | None = Field(
        None, ge=1, le=4, description="With an encoder: logits are computed for every 1, 2 or 4 pixels."
    )
    pixel_path: bool | None = Field(
        None, description="With an encoder: the decoder also has a few convolutions of its own on the pixels."
    )
    max_latency: Latency | None = Field(
        None, description="The longest that one image may take on this machine, such as `50ms`. The plan meets it."
    )
    input_size: Size | None = Field(
        None, description="Works on whole images of this size: a side, or height and width."
    )
    patch_size: Size | None = Field(None, description="Trains on patches of this size, and predicts in tiles.")
    scale: float | None = Field(
        None, ge=0.001, le=4, description="Of the images that patches are cut from; 1 is in full."
    )
    tile_size: int | None = Field(
        None, ge=96, le=LARGEST_SIDE, multiple_of=32, description="The largest side predicted at once."
    )
    thresholds: Threshold | dict[str, Threshold] | None = Field(
        None, description="For all classes or by name: the probability needed against the background. By default tuned."
    )
    min_region: Area | dict[str, Area] | None = Field(
        None, description="For all classes or by name: regions of fewer pixels become background. By default tuned."
    )
    min_score: Annotated[float, Field(allow_inf_nan=False)] | None = Field(
        None, description="A part with a lower score is clean, and its mask is empty. By default set on good parts."
    )
    prototypes: int | None = Field(
        None, ge=0, le=16384, description="How many typical patches of good parts each image is compared with; or 0."
    )
    anomaly_size: Size | None = Field(None, description="The size at which an image is compared with the prototypes.")
    depth: int | None = Field(None, ge=1, le=8, description="The classic U-Net: how many times it halves the size.")
    width: int | None = Field(
        None, gt=0, le=4096, description="`unet`: filters at the first level, or an encoder's second."
    )
    normalisation: Literal["batch", "group", "instance", "none"] = Field(
        "batch", description="`unet` and `xception`: what follows each convolution."
    )
    upsampling: Literal["transposed", "nearest", "bilinear"] = Field(
        "transposed", description="The classic U-Net: how it grows."
    )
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

    @property
    def is_trained(self) -> bool:
        return self.architecture != "none"

    @property
    def has_encoder(self) -> bool:
        return self.encoder not in (None, "none")

    @property
    def stages(self) -> int:
        """How many of the encoder's stages are used."""
        return self.encoder_stages or 4

    @property
    def stride(self) -> int:
        """How many pixels share one logit, along each side."""
        return self.output_stride or 1

    @property
    def max_milliseconds(self) -> float | None:
        return float(self.max_latency.removesuffix("ms")) if self.max_latency else None

    @property
    def decides_by_pixels(self) -> bool:
        """Whether the stated thresholds and smallest regions are meant to decide alone, with no least score."""
        return self.thresholds is not None and self.min_region is not None and self.min_score is None

    @property
    def asks_for_encoder(self) -> bool:
        return self.has_encoder or any(getattr(self, key) is not None for key in _OF_AN_ENCODER)

    @model_validator(mode="after")
    def _fit_together(self) -> "ModelConfig":
        if self.input_size and (self.patch_size or self.scale or self.tile_size):
            raise ValueError(
                "has input_size, which is for whole images, and also patch_size, scale or tile_size, which are for "
                "patches; leave one kind out"
            )
        if self.asks_for_encoder and (self.architecture != "unet" or self.depth or self.encoder == "none"):
            raise ValueError(
                "has settings for a pretrained encoder, which can't be used with depth, with encoder=none or with "
                "another architecture than unet; leave one kind out"
            )
        if self.tile_size and self.patch_size and self.tile_size < max(self.patch_size):
            raise ValueError("has a tile_size below its patch_size; raise it, or leave it out")
        if self.output_stride == 3:
            raise ValueError("has the output_stride 3; use 1, 2 or 4")
        if self.output_stride == 4 and self.encoder_stages == 1:
            raise ValueError(
                "has one encoder stage and an output_stride of 4, which leave the decoder nothing to do; change one"
            )
        return self
