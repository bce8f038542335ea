"""Compiles the one graph with TFX's Kubeflow V2 runner, and makes the spec fit for its platform."""

import copy
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import yaml
from kfp.pipeline_spec import pipeline_spec_pb2
from tfx.orchestration.kubeflow.v2.kubeflow_v2_dag_runner import KubeflowV2DagRunner, KubeflowV2DagRunnerConfig

from maskline.modules.cloud.vertex import container_variables
from maskline.modules.config.cloud import CloudConfig, Resources
from maskline.modules.config.data import Source
from maskline.modules.config.schema import Config
from maskline.modules.mounts import as_uri
from maskline.pipeline.cluster.requirements import as_parameters
from maskline.pipeline.graph import Storage, create_pipeline
from maskline.pipeline.steps import VERDICT_TASK

Target = Literal["vertex", "kfp"]
_COMMAND = ["python", "-m", "maskline.pipeline.cluster.task"]
_TEXT = {"parameterType": "STRING"}
_RUN_NAMES = {"vertex": "{{$.pipeline_job_name}}", "kfp": "{{$.pipeline_job_uuid}}"}  # Kubeflow's names repeat


def pod_of(step: str, cloud: CloudConfig) -> dict[str, Any]:
    """Gives a step's Kubernetes settings, which may be none."""
    resources, keys = cloud.resources.get(step, Resources()), defaultdict(list)
    for variable, place in cloud.secrets.items():
        secret, _, key = place.partition("/")
        keys[secret].append({"secretKey": key, "envVar": variable})
    nodes = cloud.node_selector | resources.node_selector
    pod = {
        "podMetadata": {"labels": dict(cloud.labels)} if cloud.labels else None,
        "pvcMount": [{"constant": claim, "mountPath": path} for claim, path in cloud.volumes.items()],
        "secretAsEnv": [{"secretName": secret, "keyToEnv": pairs} for secret, pairs in keys.items()],
        "nodeSelector": {"labels": nodes} if nodes else None,
        "tolerations": [item.for_kubernetes() for item in (*cloud.tolerations, *resources.tolerations)],
        "imagePullSecret": [{"secretName": secret} for secret in cloud.pull_secrets],
    }
    return {name: value for name, value in pod.items() if value}


def compile_job(config: Config, target: Target) -> dict[str, Any]:
    """Compiles a PipelineJob as Vertex takes it. Its `pipelineSpec` is what Kubeflow takes."""
    cloud = config.cloud
    # Only the graph's shape is kept. Each task builds it again from the run's parameters, for its own properties.
    outline = Config(data=config.data).with_settings({"data.sources": (Source(path="data"),)})
    root = cloud.pipeline_root or (as_uri(cloud.shared_workdir) if target == "vertex" else None)
    pipeline = create_pipeline(outline, Storage(root or "root", "serving", "training", "masks"))
    pipeline.pipeline_info.pipeline_name = cloud.name
    for step in pipeline.components:
        if step.id in cloud.resources:
            step.with_platform_config(_resource_spec(cloud.resources[step.id], target))
    options = KubeflowV2DagRunnerConfig(cloud.name, cloud.image, _COMMAND, use_pipeline_spec_2_1=True)
    # A task of its own fails a rejected run, so that the platform shows a crash in Report as something else.
    fixed, defaults = as_parameters(config.with_settings({"cloud.fail_if_rejected": False}))
    job = KubeflowV2DagRunner(options).run(pipeline, defaults, write_out=False)

    spec = job["pipelineSpec"]
    if root:
        spec["defaultPipelineRoot"] = root
    else:  # Kubeflow then takes its namespace's own
        del job["runtimeConfig"]["gcsOutputDirectory"]
    if cloud.fail_if_rejected:
        _add_verdict_task(spec)
    parameters = {name: _TEXT | {"defaultValue": value, "isOptional": True} for name, value in defaults.items()}
    spec["root"]["inputDefinitions"] = {"parameters": parameters}
    for step, task in spec["root"]["dag"]["tasks"].items():
        settings = as_parameters(config)[0] if step == VERDICT_TASK else fixed
        constants = {"step": step, "config": settings, "run": _RUN_NAMES[target]}
        literals: dict[str, Any] = {name: {"runtimeValue": {"constant": value}} for name, value in constants.items()}
        literals |= {name: {"componentInputParameter": name} for name in defaults}
        task.setdefault("inputs", {})["parameters"] = literals
        component = spec["components"][step]
        component.setdefault("inputDefinitions", {})["parameters"] = {name: dict(_TEXT) for name in literals}
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        container["args"] = container["args"][: container["args"].index("{{$}}") + 1]
        if cloud.environment:
            container["env"] = container_variables(cloud)

    job["labels"] = job.get("labels", {}) | cloud.labels
    job["runtimeConfig"]["failurePolicy"] = (
        f"PIPELINE_FAILURE_POLICY_FAIL_{'SLOW' if cloud.continue_on_failure else 'FAST'}"
    )
    return job | {
        key: value for key, value in (("serviceAccount", cloud.service_account), ("network", cloud.network)) if value
    }


def _add_verdict_task(spec: dict[str, Any]) -> None:
    """Adds the task that fails a rejected run. It follows Report, and has an empty output."""
    tasks, executors, label = (
        spec["root"]["dag"]["tasks"],
        spec["deploymentSpec"]["executors"],
        f"{VERDICT_TASK}_executor",
    )
    report = spec["components"]["Report"]
    executors[label] = copy.deepcopy(executors[report["executorLabel"]])
    executors[label]["container"].pop("resources", None)
    spec["components"][VERDICT_TASK] = {
        "executorLabel": label,
        "outputDefinitions": copy.deepcopy(report["outputDefinitions"]),
    }
    tasks[VERDICT_TASK] = {
        "componentRef": {"name": VERDICT_TASK},
        "taskInfo": {"name": VERDICT_TASK},
        "dependentTasks": ["Report"],
    }


def _resource_spec(wanted: Resources, target: Target) -> Any:
    spec = pipeline_spec_pb2.PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec()
    spec.cpu_limit, spec.memory_limit = wanted.cpu or 0, wanted.memory_gb or 0
    if wanted.accelerator:
        # Kubernetes has one name for all of a maker's GPUs.
        is_model = target == "kfp" and wanted.accelerator.upper().startswith(("NVIDIA_", "NVIDIA-"))
        spec.accelerator.type = "nvidia.com/gpu" if is_model else wanted.accelerator
        spec.accelerator.count = wanted.accelerator_count
    return spec


def as_text(job: dict[str, Any], cloud: CloudConfig, target: Target, file: Path) -> str:
    spec = job["pipelineSpec"]
    if target == "vertex":
        return yaml.safe_dump(spec) if file.suffix in (".yaml", ".yml") else json.dumps(job, indent=2, sort_keys=True)
    pods = {
        component["executorLabel"]: pod
        for step, component in spec["components"].items()
        if (pod := pod_of(step, cloud))
    }
    if not pods:
        return json.dumps(spec, indent=2, sort_keys=True) if file.suffix == ".json" else yaml.safe_dump(spec)
    return yaml.safe_dump_all([spec, {"platforms": {"kubernetes": {"deploymentSpec": {"executors": pods}}}}])
