"""Compiles the one graph with TFX's Kubeflow V2 runner, and makes its data and settings run-time parameters."""

import json
from pathlib import Path
from typing import Any, Literal

import yaml
from kfp.pipeline_spec import pipeline_spec_pb2
from tfx.orchestration.kubeflow.v2.kubeflow_v2_dag_runner import KubeflowV2DagRunner, KubeflowV2DagRunnerConfig

from maskline.modules.config.cloud import CloudConfig, Resources
from maskline.modules.config.data import Source
from maskline.modules.config.schema import Config
from maskline.pipeline.cluster.parameters import as_parameters
from maskline.pipeline.graph import Storage, create_pipeline

Target = Literal["vertex", "kfp"]
_COMMAND = ["python", "-m", "maskline.pipeline.cluster.task"]
_TEXT = {"parameterType": "STRING"}
_RUN_NAMES = {"vertex": "{{$.pipeline_job_name}}", "kfp": "{{$.pipeline_job_uuid}}"}  # Kubeflow's names repeat


def compile_job(config: Config, target: Target) -> dict[str, Any]:
    """A PipelineJob as Vertex takes it. Its `pipelineSpec` is what Kubeflow takes."""
    cloud = config.cloud
    # Only the graph's shape is kept. Each task builds it again from the run's parameters, for its own properties.
    outline = Config(data=config.data.model_copy(update={"sources": (Source(path="data"),)}))
    pipeline = create_pipeline(outline, Storage(str(cloud.pipeline_root), "serving", "training", "masks"))
    pipeline.pipeline_info.pipeline_name = cloud.name
    for step in pipeline.components:
        if step.id in cloud.resources:
            step.with_platform_config(_resource_spec(cloud.resources[step.id]))
    options = KubeflowV2DagRunnerConfig(cloud.name, cloud.image, _COMMAND, use_pipeline_spec_2_1=True)
    fixed, defaults = as_parameters(config)
    job = KubeflowV2DagRunner(options).run(pipeline, defaults, write_out=False)

    spec = job["pipelineSpec"]
    spec["defaultPipelineRoot"] = cloud.pipeline_root
    parameters = {name: _TEXT | {"defaultValue": value, "isOptional": True} for name, value in defaults.items()}
    spec["root"]["inputDefinitions"] = {"parameters": parameters}
    for step, task in spec["root"]["dag"]["tasks"].items():
        constants = {"step": step, "config": fixed, "run": _RUN_NAMES[target]}
        own: dict[str, Any] = {name: {"runtimeValue": {"constant": value}} for name, value in constants.items()}
        own |= {name: {"componentInputParameter": name} for name in defaults}
        task.setdefault("inputs", {})["parameters"] = own
        component = spec["components"][step]
        component.setdefault("inputDefinitions", {})["parameters"] = {name: dict(_TEXT) for name in own}
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        container["args"] = container["args"][: container["args"].index("{{$}}") + 1]

    job["labels"] = job.get("labels", {}) | cloud.labels
    job["runtimeConfig"]["failurePolicy"] = (
        f"PIPELINE_FAILURE_POLICY_FAIL_{'SLOW' if cloud.continue_on_failure else 'FAST'}"
    )
    return job | {
        key: own for key, own in (("serviceAccount", cloud.service_account), ("network", cloud.network)) if own
    }


def _resource_spec(wanted: Resources) -> Any:
    spec = pipeline_spec_pb2.PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec()
    spec.cpu_limit, spec.memory_limit = wanted.cpu or 0, wanted.memory_gb or 0
    if wanted.accelerator:
        spec.accelerator.type, spec.accelerator.count = wanted.accelerator, wanted.accelerator_count
    return spec


def as_text(job: dict[str, Any], cloud: CloudConfig, target: Target, file: Path) -> str:
    spec = job["pipelineSpec"]
    if target == "vertex":
        return yaml.safe_dump(spec) if file.suffix in (".yaml", ".yml") else json.dumps(job, indent=2, sort_keys=True)
    pod: dict[str, Any] = {"podMetadata": {"labels": cloud.labels}} if cloud.labels else {}
    if cloud.volumes:
        pod["pvcMount"] = [{"constant": claim, "mountPath": path} for claim, path in cloud.volumes.items()]
    if not pod:
        return json.dumps(spec, indent=2, sort_keys=True) if file.suffix == ".json" else yaml.safe_dump(spec)
    pods = json.loads(json.dumps(dict.fromkeys(spec["deploymentSpec"]["executors"], pod)))  # with no YAML aliases
    return yaml.safe_dump_all([spec, {"platforms": {"kubernetes": {"deploymentSpec": {"executors": pods}}}}])
