"""TFX's Trainer, which can also hand its whole work to the replicas of a Vertex CustomJob."""

import json
import os
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from tfx import components
from tfx.components.trainer.executor import GenericExecutor
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec
from tfx.types import artifact_utils

from maskline.components.artifacts import Artifacts
from maskline.modules import events
from maskline.modules.cloud.messages import Replay, recorded_in
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError, RunError
from maskline.modules.files import digest
from maskline.modules.training.distribution.cluster import detect_membership
from maskline.modules.training.distribution.strategies import require_accelerators


class TrainerExecutor(GenericExecutor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        cloud = CloudConfig.model_validate(json.loads(properties["custom_config"]).get("cloud", {}))
        if not cloud.training.is_wanted:
            super().Do(inputs, outputs, properties)
            return
        from maskline.modules.cloud.vertex import job_spec_for, run_custom_job

        arguments = {
            "--executor_class_path": f"{__name__}.{ReplicaExecutor.__name__}",
            "--inputs": artifact_utils.jsonify_artifact_dict(inputs),
            "--outputs": artifact_utils.jsonify_artifact_dict(outputs),
            "--exec-properties": json.dumps(properties),
        }
        words = [word for pair in arguments.items() for word in pair]
        spec = job_spec_for(cloud, ["python", "-m", "tfx.scripts.run_executor"], words)
        failures: list[events.Failure] = []
        replay = Replay(lambda event: failures.append(event) if event["kind"] == "failure" else events.relay(event))

        def listen() -> None:
            with suppress(OSError):  # the chief has told nothing yet
                replay(_messages_file(outputs).read_bytes())

        try:
            run_custom_job(cloud, f"{cloud.name}-trainer", spec, digest(outputs["model"][0].uri)[:32], listen)
        except RunError as error:
            if not failures:
                raise
            raise (InputError if failures[-1]["bad_input"] else RunError)(failures[-1]["message"]) from error


def _messages_file(outputs: Artifacts) -> Path:
    return Path(outputs["model_run"][0].uri, "messages.json")


class ReplicaExecutor(GenericExecutor):
    """On each machine of the CustomJob. The chief's messages go back to the step that waits for it."""

    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        from maskline.modules.cloud.vertex import load_secrets

        sent = json.loads(properties["custom_config"])
        config = Config.model_validate(sent["settings"] | {"cloud": sent["cloud"]})
        member = detect_membership({"TF_CONFIG": os.environ.get("TF_CONFIG", "")})
        role = member.cluster.role(member.rank)[0] if member and member.cluster else "chief"
        pool = dict(zip(("chief", "worker", "ps"), config.cloud.training.pools, strict=False))[role]
        with recorded_in(_messages_file(outputs)) if role == "chief" else nullcontext():
            try:
                load_secrets(config.cloud)
                if pool.accelerator and pool.accelerator_count:
                    require_accelerators(pool.accelerator, pool.accelerator_count, "cloud.training", config.runtime)
                super().Do(inputs, outputs, properties)
            except (InputError, RunError) as error:
                events.relay(events.failure(error, str(error)))
                raise


class Trainer(components.Trainer):
    EXECUTOR_SPEC = ExecutorClassSpec(TrainerExecutor)
