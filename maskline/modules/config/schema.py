"""Every setting, with its type and default. None leaves a choice to the planner."""

from typing import Literal

from pydantic import Field

from maskline.modules.config.data import DataConfig
from maskline.modules.config.values import Count, Duration, Section, Share, Size


class ModelConfig(Section):
    architecture: Literal["unet"] = Field("unet", description="The network.")
    encoder: Literal["none"] | None = Field(None, description="A pretrained encoder.")
    input_size: Size | None = Field(None, description="The working size: one side, or height and width.")
    depth: int = Field(4, ge=1, le=8, description="How many times the encoder halves the size.")
    width: Count = Field(16, description="Filters at the first level.")


class TrainConfig(Section):
    steps: Count | None = Field(None, description="Ends training after this many batches.")
    epochs: float | None = Field(None, gt=0, description="Ends training after this many passes.")
    time_budget: Duration | None = Field(None, description="Ends training after this long, such as `5m`.")
    batch_size: Count | None = Field(None, description="Images in a step, over all workers.")
    learning_rate: float | None = Field(None, ge=0, description="The peak rate.")


class RuntimeConfig(Section):
    workers: int = Field(1, ge=1, le=1, description="Training processes on this machine.")
    precision: Literal["auto", "float32", "bfloat16"] = Field("auto", description="Of training's arithmetic.")


class GateConfig(Section):
    min_miou: Share = Field(0.0, description="The lowest mIoU that may go live.")
    max_drop: Share = Field(0.0, description="How far mIoU may fall below the live model's.")
    blind_margin: Share = Field(0.08, description="The lead needed over a predictor that ignores the image.")


class ExportConfig(Section):
    """Reserved: it has no settings yet."""


class CloudConfig(Section):
    """Reserved: it has no settings yet."""


class Config(Section):
    data: DataConfig = Field(default_factory=DataConfig.model_construct)
    model: ModelConfig = Field(default_factory=ModelConfig.model_construct)
    train: TrainConfig = Field(default_factory=TrainConfig.model_construct)
    runtime: RuntimeConfig = Field(default_factory=RuntimeConfig.model_construct)
    gate: GateConfig = Field(default_factory=GateConfig.model_construct)
    export: ExportConfig = Field(default_factory=ExportConfig.model_construct)
    cloud: CloudConfig = Field(default_factory=CloudConfig.model_construct)
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds weights, shuffling and augmentation.")
