"""Any container as a pipeline step, run as a Vertex CustomJob: the successor of TFX's create_ai_platform_training."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tfx.dsl.component.experimental import component_utils
from tfx.dsl.component.experimental.placeholders import (
    ConcatPlaceholder,
    InputUriPlaceholder,
    InputValuePlaceholder,
    OutputUriPlaceholder,
)
from tfx.dsl.components.base.base_component import BaseComponent
from tfx.dsl.components.base.base_executor import BaseExecutor
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec
from tfx.types import Artifact, BaseChannel, ValueArtifact
from tfx.types.component_spec import ChannelParameter, ExecutionParameter

from maskline.components.artifacts import Artifacts
from maskline.modules.cloud.vertex import job_spec_for, run_custom_job
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.files import digest

_JOB = "vertex_job"
Argument: TypeAlias = str | InputValuePlaceholder | InputUriPlaceholder | OutputUriPlaceholder | ConcatPlaceholder


def create_vertex_training(
    name: str,
    project: str,
    region: str | None = None,
    image: str | None = None,
    command: Sequence[Argument] = (),
    args: Sequence[Argument] = (),
    machine_type: str | None = None,
    job_spec: Mapping[str, Any] | None = None,
    job_name: str | None = None,
    labels: Mapping[str, str] | None = None,
    inputs: Mapping[str, BaseChannel] | None = None,
    outputs: Mapping[str, type[Artifact]] | None = None,
    parameters: Mapping[str, int | float | str] | None = None,
    cloud: Mapping[str, Any] | None = None,
) -> BaseComponent:
    """Makes a step that runs a container on Vertex. A `job_spec` wins over `machine_type`, and keeps its own image and
    arguments. `cloud` has other settings of that section, such as `service_account`."""
    inputs, outputs, parameters = inputs or {}, outputs or {}, parameters or {}
    if not region:
        raise ValueError("A region is needed.")
    for key, value in parameters.items():
        if not isinstance(value, int | float | str):
            raise TypeError(f"The parameter {key} must be an int, a float or a str, and is a {type(value).__name__}.")
    training = {"job_spec": job_spec} if job_spec else {"machine_type": machine_type or "n1-standard-4"}
    stated = {"project": project, "region": region, "image": image, "labels": labels or {}, "training": training}
    settings = CloudConfig.model_validate({**(cloud or {}), **stated})
    pools = job_spec_for(settings, ()).worker_pool_specs
    if any(pool.replica_count and "container_spec" in pool and not pool.container_spec.image_uri for pool in pools):
        raise ValueError("An image is needed, here or in the job spec.")

    def parts(argument: Argument) -> list[list[str]]:  # of a kind and a name
        if isinstance(argument, str):
            return [["text", argument]]
        if isinstance(argument, ConcatPlaceholder):
            return [part for item in argument.items for part in parts(item)]
        if isinstance(argument, OutputUriPlaceholder):
            kind, key, known = "output", argument.output_name, set(outputs)
        elif isinstance(argument, InputUriPlaceholder):
            kind, key, known = "input", argument.input_name, set(inputs)
        elif isinstance(argument, InputValuePlaceholder):
            values = {key for key, channel in inputs.items() if issubclass(channel.type, ValueArtifact)}
            kind, key, known = "value", argument.input_name, {*parameters, *values}
        else:
            raise TypeError(f"An argument must be a str or a placeholder, and {argument!r} is neither.")
        if key not in known:
            raise ValueError(f"A placeholder names {key}, and the step has no such {kind}.")
        return [[kind, key]]

    job = {
        "name": job_name or name,
        "cloud": settings.model_dump(mode="json", exclude_defaults=True),
        "command": [parts(argument) for argument in command],
        "args": [parts(argument) for argument in args],
    }
    values = {**parameters, _JOB: json.dumps(job)}
    return component_utils.create_tfx_component_class(
        name=name,
        tfx_executor_spec=ExecutorClassSpec(VertexTrainingExecutor),
        input_channel_parameters={key: ChannelParameter(type=channel.type) for key, channel in inputs.items()},
        output_channel_parameters={key: ChannelParameter(type=kind) for key, kind in outputs.items()},
        execution_parameters={key: ExecutionParameter(type=type(value)) for key, value in values.items()},
    )(**inputs, **values)


class VertexTrainingExecutor(BaseExecutor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        job = json.loads(properties[_JOB])
        resolvers = {
            "text": lambda text: text,
            "input": lambda key: inputs[key][0].uri,
            "output": lambda key: outputs[key][0].uri,
            "value": lambda key: str(properties[key] if key in properties else inputs[key][0].read()),
        }
        command, args = (
            ["".join(resolvers[kind](key) for kind, key in parts) for parts in job[line]]
            for line in ("command", "args")
        )
        cloud = CloudConfig.model_validate(job["cloud"])
        # Its outputs' places tell one run's step from another's. With none, a retry can't be told from a new run.
        places = sorted(artifact.uri for artifacts in outputs.values() for artifact in artifacts) or [
            secrets.token_hex()
        ]
        run_custom_job(cloud, job["name"], job_spec_for(cloud, command, args), digest(places)[:32])
