"""Calls TFX's entry point with what the platform gave a task.

Kubeflow's input has no artifact types and an extra output, and each breaks that entry point. Buckets become their
mounted folders on the way in, and URIs again on the way out.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from maskline.modules.config.schema import Config
from maskline.modules.mounts import mounted
from maskline.pipeline.beam_options import revealed_options
from maskline.pipeline.steps import MASKS_FOLDER
from maskline.pipeline.workdir import Workdir

Described = dict[str, dict[str, Any]]  # artifacts by name, each with its `uri` and `metadata`


class Invocation:
    def __init__(self, executor: str, given: dict[str, Any]) -> None:
        self._executor, self._output_file = executor, Path(mounted(given["outputs"]["outputFile"]))
        self._inputs, self._outputs = (_unwrapped(given[side]) for side in ("inputs", "outputs"))
        self._outputs.pop("executor-logs", None)

    @property
    def uris(self) -> list[str]:
        return [own["uri"] for own in self._outputs.values()]

    def skip(self) -> None:
        """Leaves the outputs empty."""
        self._make_folders()
        self._report({key: {"name": own.get("name", ""), "uri": own["uri"]} for key, own in self._outputs.items()})

    def execute(self, step: str, config: Config, workdir: Workdir, warnings: list[str]) -> Described:
        self._make_folders()
        self._call_tfx(step, config, workdir, warnings)
        made = _unwrapped(json.loads(self._output_file.read_bytes()))
        made = {key: own | {"uri": self._outputs[key]["uri"]} for key, own in made.items()}
        self._report(made)
        return made

    def _make_folders(self) -> None:
        for folder in (str(self._output_file.parent), *(mounted(own["uri"]) for own in self._outputs.values())):
            os.makedirs(folder, exist_ok=True)

    def _report(self, made: Described) -> None:
        self._output_file.write_text(json.dumps({"artifacts": _wrapped(made)}))

    def _call_tfx(self, step_id: str, config: Config, workdir: Workdir, warnings: list[str]) -> None:
        from google.protobuf.json_format import MessageToDict
        from tfx.orchestration.kubeflow.v2 import compiler_utils
        from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor

        from maskline.pipeline.graph import Storage, create_pipeline

        serving, training, masks = map(str, (workdir.serving, workdir.training, workdir.artifacts / MASKS_FOLDER))
        root = config.cloud.pipeline_root or config.cloud.shared_workdir
        pipeline = create_pipeline(config, Storage(root, serving, training, masks, cloud=True), warnings=warnings)
        step = next(own for own in pipeline.components if own.id == step_id)

        def typed(artifacts: Described, channels: dict[str, Any]) -> dict[str, Any]:
            def kind(key: str) -> dict[str, Any]:
                return MessageToDict(compiler_utils.build_input_artifact_spec(channels[key]).artifact_type)

            return _wrapped(
                {key: own | {"uri": mounted(own["uri"]), "type": kind(key)} for key, own in artifacts.items()}
            )

        properties = {name: value for name, value in step.exec_properties.items() if value is not None}
        values = {
            name: MessageToDict(compiler_utils.value_converter(own))["constant"] for name, own in properties.items()
        }
        kinds = {name: MessageToDict(compiler_utils.build_parameter_type_spec(own)) for name, own in properties.items()}
        invocation = {
            "inputs": {"artifacts": typed(self._inputs, step.inputs), "parameterValues": values},
            "outputs": {"artifacts": typed(self._outputs, step.outputs), "outputFile": str(self._output_file)},
        }
        arguments = argparse.Namespace(
            executor_class_path=self._executor,
            json_serialized_invocation_args=json.dumps(invocation),
            json_serialized_inputs_spec_args=json.dumps({"parameters": kinds}),
        )
        del sys.argv[1:]  # TFX's executors parse them again, as flags of their own
        options = revealed_options(pipeline.beam_pipeline_args, config.runtime.beam_options)
        kubeflow_v2_run_executor.main((arguments, options))


def _unwrapped(side: dict[str, Any]) -> Described:
    """The platform has a list for each name, and each of our channels has one artifact."""
    return {key: own["artifacts"][0] for key, own in side.get("artifacts", {}).items()}


def _wrapped(artifacts: Described) -> dict[str, Any]:
    return {key: {"artifacts": [own]} for key, own in artifacts.items()}
