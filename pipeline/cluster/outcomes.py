"""How a cluster's task calls its step, and what it leaves in the workdir, so that every command works there too.

Kubeflow's input has no artifact types and an extra output, and each breaks TFX's entry point. Buckets become their
mounted folders on the way in, and URIs again on the way out.
"""

import argparse
import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.data.description import DESCRIPTION_FILE, Description
from maskline.modules.data.survey.inventory import Findings, read_inventory
from maskline.modules.files import copy_folder, write_atomically
from maskline.modules.mounts import as_uri, mounted
from maskline.modules.planning.planner import require_fit
from maskline.modules.wording import counted
from maskline.pipeline.beam_options import revealed_options
from maskline.pipeline.metadata.history import History
from maskline.pipeline.metadata.logs import RESULT_FILE, FolderLog, StepOutput
from maskline.pipeline.runs import begin, result_of
from maskline.pipeline.steps import MASKS_FOLDER
from maskline.pipeline.workdir import Workdir

Described = dict[str, dict[str, Any]]  # artifacts by name, each with its `uri` and `metadata`

# What `promote`, `lineage` and the result need. Kubeflow keeps a step's outputs where the workdir's users can't look.
_KEPT = {"Ingest": ("description", "inventory"), "Trainer": ("model", "model_run"), "Gate": ("blessing",)}


class Invocation:
    def __init__(self, executor: str, given: dict[str, Any]) -> None:
        self._executor, self._output_file = executor, Path(mounted(given["outputs"]["outputFile"]))
        self._inputs, self._outputs = (_unwrapped(given[side]) for side in ("inputs", "outputs"))
        self._outputs.pop("executor-logs", None)

    @property
    def uris(self) -> list[str]:
        return [artifact["uri"] for artifact in self._outputs.values()]

    def skip(self) -> None:
        """Leaves the outputs empty."""
        self._make_folders()
        self._report(
            {key: {"name": artifact.get("name", ""), "uri": artifact["uri"]} for key, artifact in self._outputs.items()}
        )

    def execute(self, step: str, config: Config, workdir: Workdir, warnings: list[str]) -> Described:
        self._make_folders()
        self._call_tfx(step, config, workdir, warnings)
        made = _unwrapped(json.loads(self._output_file.read_bytes()))
        made = {key: artifact | {"uri": self._outputs[key]["uri"]} for key, artifact in made.items()}
        self._report(made)
        return made

    def _make_folders(self) -> None:
        for folder in (
            str(self._output_file.parent),
            *(mounted(artifact["uri"]) for artifact in self._outputs.values()),
        ):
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
        step = next(component for component in pipeline.components if component.id == step_id)

        def typed(artifacts: Described, channels: dict[str, Any]) -> dict[str, Any]:
            def kind(key: str) -> dict[str, Any]:
                return MessageToDict(compiler_utils.build_input_artifact_spec(channels[key]).artifact_type)

            return _wrapped(
                {
                    key: artifact | {"uri": mounted(artifact["uri"]), "type": kind(key)}
                    for key, artifact in artifacts.items()
                }
            )

        properties = {name: value for name, value in step.exec_properties.items() if value is not None}
        values = {
            name: MessageToDict(compiler_utils.value_converter(value))["constant"] for name, value in properties.items()
        }
        kinds = {
            name: MessageToDict(compiler_utils.build_parameter_type_spec(value)) for name, value in properties.items()
        }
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
    """Takes each channel's one artifact out of the list in which the platform keeps it."""
    return {key: channel["artifacts"][0] for key, channel in side.get("artifacts", {}).items()}


def _wrapped(artifacts: Described) -> dict[str, Any]:
    return {key: {"artifacts": [artifact]} for key, artifact in artifacts.items()}


def messages_file(run_id: str, step: str) -> str:
    """Gives the path of a step's messages inside the workdir."""
    return f"runs/{run_id}/messages/{step}.json"


def history_of(workdir: Workdir) -> History:
    return History(workdir, with_store=False)


def keep_outputs(workdir: Workdir, run_id: str, step: str, made: Described) -> dict[str, StepOutput]:
    outputs = {}
    for key, artifact in made.items():
        path = Path(mounted(artifact["uri"]))
        if key in _KEPT.get(step, ()) and not path.is_relative_to(workdir.root):
            path = _copied(path, workdir.artifacts / step / key / run_id)
        place = path.relative_to(workdir.root).as_posix() if path.is_relative_to(workdir.root) else artifact["uri"]
        outputs[key] = StepOutput(place=place, properties=artifact.get("metadata", {}))
    return outputs


def _copied(folder: Path, copy: Path) -> Path:
    shutil.rmtree(copy, ignore_errors=True)  # of a step that is tried again
    copy_folder(folder, copy)
    return copy


def after_ingest(workdir: Workdir, run_id: str, config: Config, outputs: dict[str, StepOutput]) -> None:
    """Tells what was found in the data, and stops a run that could not be judged or has nothing to train."""
    from maskline.pipeline.graph import with_mounted_paths

    about, inventory = (workdir.root / outputs[key].place for key in ("description", "inventory"))
    data, findings = Description.model_validate_json((about / DESCRIPTION_FILE).read_bytes()), Findings.read(inventory)
    pairs = counted(sum(data.splits.values()), "pair")
    for text in (f"{pairs}. Classes: {', '.join(data.class_names)}.", *findings.inferences):
        events.relay(events.note(f"  {text}"))
    listener = events.Warnings(events.relay)
    for text in findings.warnings:
        listener(events.warning(text))
    require_fit(config, data)
    begin(run_id, with_mounted_paths(config), data, read_inventory(inventory), history_of(workdir), listener)


def record_result(workdir: Workdir, run_id: str, config: Config) -> None:
    """Stores the result that `maskline run` would give, with addresses in place of this container's paths."""
    history = history_of(workdir)
    record = history.run(run_id)
    seconds = {step: logged.seconds for step, logged in FolderLog(workdir).steps(run_id).items()}
    seconds["total"] = round(sum(seconds.values()), 2)
    findings = Findings.read(record.outputs["Ingest", "inventory"])
    result = asdict(result_of(history, run_id, config, seconds, findings, []))
    result |= {name: as_uri(result[name]) for name in ("workdir", "model", "report", "plan") if result[name]}
    parts = {"model": ("Trainer", "model"), "blessing": ("Gate", "blessing")}
    origin = {name: as_uri(str(record.outputs[output])) for name, output in parts.items() if output in record.outputs}
    content = {"result": result, "origin": {"fingerprint": record.fingerprint, **origin}}
    write_atomically(workdir.runs / run_id / RESULT_FILE, json.dumps(content))
