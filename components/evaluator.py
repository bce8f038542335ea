"""TFX's Evaluator, configured at run time from the data's description."""

import json
from typing import Any

from tfx.components.evaluator import executor
from tfx.dsl.components.base.base_beam_component import BaseBeamComponent
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.types import BaseChannel, Channel, ComponentSpec, standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import proto_utils

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts, model_folder, read_description, references_in, version_in
from maskline.modules.config.gate import GateConfig
from maskline.modules.evaluation.gate.verdict import can_compare_live, can_compare_reference
from maskline.modules.evaluation.metrics import BASELINE, reference_role
from maskline.modules.evaluation.tfma.extractor import forget_other_models
from maskline.modules.evaluation.tfma.metric import Settings, make_eval_config
from maskline.modules.exports.card import read_card


class EvaluatorSpec(ComponentSpec):
    PARAMETERS = {"masks_folder": ExecutionParameter(type=str), "rules": ExecutionParameter(type=str)}
    INPUTS = {
        "examples": ChannelParameter(type=standard_artifacts.Examples),
        "description": ChannelParameter(type=standard_artifacts.HyperParameters),
        "model": ChannelParameter(type=standard_artifacts.Model),
        "baseline_model": ChannelParameter(type=standard_artifacts.Model),
        "reference_model": ChannelParameter(type=standard_artifacts.Model),
    }
    OUTPUTS = {"evaluation": ChannelParameter(type=standard_artifacts.ModelEvaluation)}


class EvaluatorExecutor(executor.Executor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        data, rules = read_description(inputs["description"][0]), GateConfig.model_validate_json(properties["rules"])
        candidate, live = model_folder(inputs["model"][0]), inputs["baseline_model"][0]
        rivals, version = {}, version_in(live)
        if version and can_compare_live(read_card(model_folder(live)), version, data, rules):
            rivals[BASELINE] = model_folder(live)
            for version, folder in references_in(inputs["reference_model"][0]).items():
                if can_compare_reference(read_card(folder), version, data, rules):
                    rivals[reference_role(version)] = folder
        forget_other_models(properties["masks_folder"], [candidate, *rivals.values()])
        settings = Settings(
            description=data,
            masks_folder=properties["masks_folder"],
            output_folder=outputs["evaluation"][0].uri,
            references={role: str(folder) for role, folder in rivals.items() if role != BASELINE},
        )
        stock_inputs = {**inputs, "baseline_model": [live] if rivals else []}
        stock_properties = {
            "eval_config": proto_utils.proto_to_json(make_eval_config(settings)),
            "example_splits": json.dumps(["test"]),
            "module_path": "maskline.modules.evaluation.tfma.hooks",
        }
        with tfx_internals.bounded_batches():
            super().Do(stock_inputs, outputs, stock_properties)


class Evaluator(BaseBeamComponent):
    SPEC_CLASS = EvaluatorSpec
    EXECUTOR_SPEC = BeamExecutorSpec(EvaluatorExecutor)

    def __init__(self, masks_folder: str, rules: str, **inputs: BaseChannel) -> None:
        evaluation = Channel(standard_artifacts.ModelEvaluation)
        super().__init__(EvaluatorSpec(masks_folder=masks_folder, rules=rules, evaluation=evaluation, **inputs))
