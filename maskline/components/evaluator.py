"""TFX's Evaluator, configured at run time from the data's description."""

import json
from pathlib import Path
from typing import Any

from tfx.components.evaluator import executor
from tfx.dsl.components.base.base_beam_component import BaseBeamComponent
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.types import BaseChannel, Channel, ComponentSpec, standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import path_utils, proto_utils

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts, live_version_in, read_description
from maskline.modules.evaluation.gate import require_comparable
from maskline.modules.evaluation.predicted_masks import forget_other_models
from maskline.modules.evaluation.tfma_counts import make_eval_config
from maskline.modules.serving.card import read_card


class EvaluatorSpec(ComponentSpec):
    PARAMETERS = {"masks_folder": ExecutionParameter(type=str)}
    INPUTS = {
        "examples": ChannelParameter(type=standard_artifacts.Examples),
        "description": ChannelParameter(type=standard_artifacts.HyperParameters),
        "model": ChannelParameter(type=standard_artifacts.Model),
        "baseline_model": ChannelParameter(type=standard_artifacts.Model),
    }
    OUTPUTS = {"evaluation": ChannelParameter(type=standard_artifacts.ModelEvaluation)}


class EvaluatorExecutor(executor.Executor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        description, live = read_description(inputs["description"][0]), inputs["baseline_model"][0]
        if version := live_version_in(live):
            require_comparable(read_card(Path(path_utils.serving_model_dir(live.uri))), version, description)
        models = [inputs["model"][0], *([live] if version else [])]
        forget_other_models(properties["masks_folder"], (Path(path_utils.serving_model_dir(m.uri)) for m in models))
        stock_properties = {
            "eval_config": proto_utils.proto_to_json(make_eval_config(description, properties["masks_folder"])),
            "example_splits": json.dumps(["test"]),
            "module_path": "maskline.modules.evaluation.tfma_hooks",
        }
        with tfx_internals.bounded_batches():
            super().Do({**inputs, "baseline_model": models[1:]}, outputs, stock_properties)


class Evaluator(BaseBeamComponent):
    SPEC_CLASS = EvaluatorSpec
    EXECUTOR_SPEC = BeamExecutorSpec(EvaluatorExecutor)

    def __init__(self, masks_folder: str, **inputs: BaseChannel) -> None:
        evaluation = Channel(standard_artifacts.ModelEvaluation)
        super().__init__(EvaluatorSpec(masks_folder=masks_folder, evaluation=evaluation, **inputs))
