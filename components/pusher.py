"""TFX's Pusher, pushing to a staging folder from which the model is published in one step."""

import json
import shutil
from pathlib import Path
from typing import Any

from tfx import components
from tfx.components.pusher import executor
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec
from tfx.proto import pusher_pb2
from tfx.types import BaseChannel
from tfx.utils import proto_utils

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts, read_verdict
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.evaluation.metrics import headline
from maskline.modules.releases.publishing import RefusedError, publish
from maskline.modules.releases.serving_folder import SEEN_FILE, Release
from maskline.modules.releases.training_record import TRAINING_FILE


def _destination(folder: str) -> pusher_pb2.PushDestination:
    return pusher_pb2.PushDestination(filesystem=pusher_pb2.PushDestination.Filesystem(base_directory=folder))


def _serving_folder(properties: dict[str, Any]) -> Path:
    destination = proto_utils.json_to_proto(properties["push_destination"], pusher_pb2.PushDestination())
    return Path(destination.filesystem.base_directory)


class PusherExecutor(executor.Executor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        self._publish(inputs, outputs, properties)
        # Whatever the verdict, so that a deployment which failed last time is made up for.
        cloud = CloudConfig.model_validate((json.loads(properties.get("custom_config") or "{}") or {}).get("cloud", {}))
        if cloud.serving.model:
            from maskline.modules.cloud.vertex import deploy_live

            deploy_live(_serving_folder(properties), cloud)

    def _publish(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        serving, pushed = _serving_folder(properties), outputs["pushed_model"][0]
        blessing, push = inputs["model_blessing"][0], super().Do
        pushed.set_string_custom_property("run_id", tfx_internals.run_id(self) or "")
        if not self.CheckBlessing(inputs):
            push(inputs, outputs, properties)  # which records that it pushed nothing
            return

        def stage(scratch: Path) -> Path:
            push(inputs, outputs, {"push_destination": proto_utils.proto_to_json(_destination(str(scratch)))})
            staged = Path(pushed.get_string_custom_property("pushed_destination"))
            for name in (SEEN_FILE, TRAINING_FILE):
                shutil.copyfile(Path(blessing.uri, name), staged / name)
            return staged

        verdict = read_verdict(blessing)
        draft = Release(
            fingerprint=verdict.fingerprint,
            run_id=tfx_internals.run_id(self),
            baseline=verdict.baseline,
            reason=verdict.started_anew,
            reference=verdict.next_reference,
            references=verdict.next_references,
            metrics=headline(verdict.metrics),
        )
        try:
            version = str(publish(serving, stage, draft).version)
        except RefusedError as error:
            version = ""
            pushed.set_string_custom_property("refusal", str(error))
            pushed.set_string_custom_property("decision", error.decision)
        pushed.set_int_custom_property("pushed", int(bool(version)))
        pushed.set_string_custom_property("pushed_destination", version and str(serving / version))
        pushed.set_string_custom_property("pushed_version", version)


class Pusher(components.Pusher):
    EXECUTOR_SPEC = ExecutorClassSpec(PusherExecutor)

    def __init__(self, model: BaseChannel, blessing: BaseChannel, serving: str, custom_config: dict[str, Any]) -> None:
        super().__init__(
            model=model, model_blessing=blessing, push_destination=_destination(serving), custom_config=custom_config
        )
