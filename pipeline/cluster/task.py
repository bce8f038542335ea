"""What each task's container runs: TFX's entry point, given what this step needs for this run.

Kubeflow's input has no artifact types and an extra output, and each breaks that entry point. Buckets become their
mounted folders on the way in, and URIs again on the way out.
"""

import argparse
import gc
import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from maskline.modules.cloud.dataflow import see_buckets_as_workers_do, uses_dataflow
from maskline.modules.config.passwords import redacted
from maskline.modules.config.schema import Config
from maskline.modules.digests import digest
from maskline.modules.environment import RUN_VARIABLE, child_environment
from maskline.modules.errors import InputError, RunError
from maskline.modules.mounts import mounted
from maskline.pipeline.beam_options import revealed_options
from maskline.pipeline.cluster.outcomes import record_outcome
from maskline.pipeline.cluster.parameters import from_parameters
from maskline.pipeline.steps import BEAM_STEPS, MASKS_FOLDER
from maskline.pipeline.workdir import Workdir


def run_task(executor: str, given: dict[str, Any]) -> int:
    values = given["inputs"]["parameterValues"]
    config = from_parameters(values["config"], values["data"], values["settings"])
    if values["step"] in BEAM_STEPS and uses_dataflow(config.runtime.beam_options):
        see_buckets_as_workers_do()
    root = str(config.cloud.pipeline_root)
    given["outputs"]["artifacts"].pop("executor-logs", None)
    uris = {key: own["artifacts"][0]["uri"] for key, own in given["outputs"]["artifacts"].items()}
    for uri in uris.values():
        os.makedirs(mounted(uri), exist_ok=True)
    # A platform that leaves the placeholder as it is still gives each run's outputs their own places.
    named = re.fullmatch(r"[\w.-]+", values["run"])
    os.environ[RUN_VARIABLE] = values["run"] if named else digest(uris)[:12]
    workdir = Workdir(config.cloud.workdir or root).create_shared(config.cloud)

    output_file = Path(mounted(given["outputs"]["outputFile"]))
    _execute(executor, given, config, workdir, output_file)
    output = json.loads(output_file.read_bytes())
    for key, own in output["artifacts"].items():
        own["artifacts"][0]["uri"] = uris[key]
    output_file.write_text(json.dumps(output))

    if values["step"] != "Report":
        return 0
    inputs = {key: own["artifacts"][0] for key, own in given["inputs"]["artifacts"].items()}
    status = record_outcome(workdir, inputs, uris["report"])
    return 3 if status == "rejected" and config.cloud.fail_if_rejected else 0


def _execute(executor: str, given: dict[str, Any], config: Config, workdir: Workdir, output_file: Path) -> None:
    from google.protobuf.json_format import MessageToDict
    from tfx.orchestration.kubeflow.v2 import compiler_utils
    from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor

    from maskline.pipeline.graph import Storage, create_pipeline

    places = (workdir.serving, workdir.training, workdir.artifacts / MASKS_FOLDER)
    serving, training, masks = map(str, places)
    pipeline = create_pipeline(config, Storage(str(config.cloud.pipeline_root), serving, training, masks, cloud=True))
    step = next(own for own in pipeline.components if own.id == given["inputs"]["parameterValues"]["step"])

    def typed(artifacts: dict[str, Any], channels: dict[str, Any]) -> dict[str, Any]:
        def one(key: str, artifact: dict[str, Any]) -> dict[str, Any]:
            kind = MessageToDict(compiler_utils.build_input_artifact_spec(channels[key]).artifact_type)
            return artifact | {"uri": mounted(artifact["uri"]), "type": kind}

        return {key: {"artifacts": [one(key, item) for item in own["artifacts"]]} for key, own in artifacts.items()}

    properties = {name: value for name, value in step.exec_properties.items() if value is not None}
    values = {
        name: MessageToDict(compiler_utils.value_converter(value))["constant"] for name, value in properties.items()
    }
    kinds = {name: MessageToDict(compiler_utils.build_parameter_type_spec(value)) for name, value in properties.items()}
    invocation = {
        "inputs": {"artifacts": typed(given["inputs"].get("artifacts", {}), step.inputs), "parameterValues": values},
        "outputs": {"artifacts": typed(given["outputs"]["artifacts"], step.outputs), "outputFile": str(output_file)},
    }
    arguments = argparse.Namespace(
        executor_class_path=executor,
        json_serialized_invocation_args=json.dumps(invocation),
        json_serialized_inputs_spec_args=json.dumps({"parameters": kinds}),
    )
    del sys.argv[1:]  # TFX's executors parse them again, as flags of their own
    options = revealed_options(pipeline.beam_pipeline_args, config.runtime.beam_options)
    kubeflow_v2_run_executor.main((arguments, options))


def main() -> None:
    gc.set_threshold(200_000, 50, 100)  # TFX's imports and graphs are millions of long-lived objects
    os.environ.update(child_environment())
    parser = argparse.ArgumentParser()
    parser.add_argument("--executor_class_path", required=True)
    parser.add_argument("--json_serialized_invocation_args", required=True)
    arguments = parser.parse_args()
    try:
        status = run_task(arguments.executor_class_path, json.loads(arguments.json_serialized_invocation_args))
    except (InputError, RunError) as error:
        print(redacted(str(error)), file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        status = 130
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)  # tearing TensorFlow down takes seconds


if __name__ == "__main__":
    main()
