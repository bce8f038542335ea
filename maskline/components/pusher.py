"""TFX's Pusher, pushing to a staging folder from which the model is published in one step."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tfx import components
from tfx.components.pusher import executor
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec
from tfx.proto import pusher_pb2
from tfx.types import BaseChannel
from tfx.utils import proto_utils

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts
from maskline.modules.serving.releases import LiveModelChangedError, publish


def _destination(folder: str) -> pusher_pb2.PushDestination:
    return pusher_pb2.PushDestination(filesystem=pusher_pb2.PushDestination.Filesystem(base_directory=folder))


class PusherExecutor(executor.Executor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        destination = proto_utils.json_to_proto(properties["push_destination"], pusher_pb2.PushDestination())
        serving, pushed = Path(destination.filesystem.base_directory), outputs["pushed_model"][0]
        serving.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".staging-", dir=serving.parent) as staging:
            super().Do(inputs, outputs, {"push_destination": proto_utils.proto_to_json(_destination(staging))})
            if not pushed.get_int_custom_property("pushed"):
                return
            verdict = json.loads(inputs["model_blessing"][0].get_string_custom_property("verdict"))
            staged = Path(pushed.get_string_custom_property("pushed_destination"))
            try:
                version = publish(
                    staged, serving, verdict["baseline"], {"run_id": tfx_internals.run_id(self), **verdict}
                )
            except LiveModelChangedError as error:
                pushed.set_int_custom_property("pushed", 0)
                pushed.set_string_custom_property("refusal", str(error))
                version = None
        pushed.set_string_custom_property("pushed_destination", str(serving / str(version)) if version else "")
        pushed.set_string_custom_property("pushed_version", str(version or ""))


class Pusher(components.Pusher):
    EXECUTOR_SPEC = ExecutorClassSpec(PusherExecutor)

    def __init__(self, model: BaseChannel, blessing: BaseChannel, serving: str) -> None:
        super().__init__(model=model, model_blessing=blessing, push_destination=_destination(serving))
