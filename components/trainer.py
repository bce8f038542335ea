"""TFX's Trainer, which can also hand its whole work to the replicas of a Vertex CustomJob."""

import json
from typing import Any

from tfx import components
from tfx.components.trainer.executor import GenericExecutor
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec
from tfx.types import artifact_utils

from maskline.components.artifacts import Artifacts
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.digests import digest


class TrainerExecutor(GenericExecutor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        cloud = CloudConfig.model_validate(json.loads(properties["custom_config"]).get("cloud", {}))
        if not cloud.training.is_wanted:
            super().Do(inputs, outputs, properties)
            return
        from maskline.modules.cloud.custom_jobs import job_spec_for, run_custom_job

        arguments = {
            "--executor_class_path": f"{GenericExecutor.__module__}.{GenericExecutor.__name__}",
            "--inputs": artifact_utils.jsonify_artifact_dict(inputs),
            "--outputs": artifact_utils.jsonify_artifact_dict(outputs),
            "--exec-properties": json.dumps(properties),
        }
        words = [word for pair in arguments.items() for word in pair]
        spec = job_spec_for(cloud, ["python", "-m", "tfx.scripts.run_executor"], words)
        run_custom_job(cloud, f"{cloud.name}-trainer", spec, digest(outputs["model"][0].uri)[:32])


class Trainer(components.Trainer):
    EXECUTOR_SPEC = ExecutorClassSpec(TrainerExecutor)
