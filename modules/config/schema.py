"""Every setting, with its type and default. None leaves a choice to the planner."""

from pydantic import Field

from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.data import DataConfig
from maskline.modules.config.gate import GateConfig
from maskline.modules.config.model import ModelConfig
from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.config.train import TrainConfig
from maskline.modules.config.values import Count, Section


class ExportConfig(Section):
    check_images: Count = Field(32, description="The most validation images that a float export is checked on.")
    calibration_images: Count = Field(64, description="The most training images that an int8 export is calibrated on.")


class Config(Section):
    data: DataConfig = Field(default_factory=DataConfig.model_construct)
    model: ModelConfig = Field(default_factory=ModelConfig.model_construct)
    train: TrainConfig = Field(default_factory=TrainConfig.model_construct)
    runtime: RuntimeConfig = Field(default_factory=RuntimeConfig.model_construct)
    gate: GateConfig = Field(default_factory=GateConfig.model_construct)
    export: ExportConfig = Field(default_factory=ExportConfig.model_construct)
    cloud: CloudConfig = Field(default_factory=CloudConfig.model_construct)
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds weights, shuffling and augmentation.")
