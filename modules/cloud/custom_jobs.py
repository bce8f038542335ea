"""Runs a container as a Vertex CustomJob, to its end."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from google.protobuf import json_format

from maskline.modules.cloud.polling import looks
from maskline.modules.cloud.vertex import connect, explained, location, patiently
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.errors import RunError

_STEP_LABEL = "maskline-step"
_FAILED = ("JOB_STATE_FAILED", "JOB_STATE_CANCELLED", "JOB_STATE_EXPIRED")


def parse_job_spec(spec: Mapping[str, Any]) -> Any:
    """In either spelling of its keys. Raises ValueError."""
    from google.cloud.aiplatform_v1 import CustomJobSpec

    def typed(value: Any, key: str = "") -> Any:  # config files are read as text
        if isinstance(value, Mapping):
            return {name: typed(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [typed(item, key) for item in value]
        return {"true": True, "false": False}.get(value, value) if key not in ("args", "command", "value") else value

    try:
        return CustomJobSpec.wrap(json_format.ParseDict(typed(spec), CustomJobSpec.pb()()))
    except json_format.ParseError as error:
        raise ValueError(f"The job spec is not a CustomJobSpec: {str(error).splitlines()[0]}") from error


def container_variables(cloud: CloudConfig) -> list[dict[str, str]]:
    """Both platforms would read `$(NAME)` as another variable."""
    return [{"name": name, "value": value.replace("$(", "$$(")} for name, value in cloud.environment.items()]


def job_spec_for(cloud: CloudConfig, command: Sequence[str], arguments: Sequence[str] = ()) -> Any:
    """What a stated spec says stands: only what it leaves open is filled in."""
    pools = [
        {
            "replica_count": own.replicas,
            "machine_spec": {"machine_type": own.machine_type}
            | (
                {"accelerator_type": own.accelerator, "accelerator_count": own.accelerator_count}
                if own.accelerator
                else {}
            ),
        }
        for own in ([] if cloud.training.job_spec else cloud.training.pools)
        if own.replicas
    ]
    spec = parse_job_spec(cloud.training.job_spec or {"worker_pool_specs": pools})
    if not spec.worker_pool_specs:
        raise ValueError("The job spec has no worker pool, so no machine would train.")
    for pool in spec.worker_pool_specs:
        if pool.replica_count and "python_package_spec" not in pool:
            container = pool.container_spec
            container.image_uri = container.image_uri or cloud.image or ""
            if not (container.command or container.args):
                container.command, container.args = list(command), list(arguments)
            stated = {variable.name for variable in container.env}
            container.env.extend(own for own in container_variables(cloud) if own["name"] not in stated)
            pool.container_spec = container
    spec.service_account = spec.service_account or cloud.service_account or ""
    spec.network = spec.network or cloud.network or ""
    return spec


def run_custom_job(
    cloud: CloudConfig, name: str, spec: Any, step: str, at_each_look: Callable[[], None] = lambda: None
) -> None:
    """`step` is the same whenever one step is tried again, which then finds its job instead of starting a second."""
    with explained(), _terminated_as_interrupted():
        client, retrying = connect("Job", cloud), patiently(cloud)

        @retrying
        def find() -> Any:
            jobs = client.list_custom_jobs({"parent": location(cloud), "filter": f'labels.{_STEP_LABEL}="{step}"'})
            return next((job for job in jobs if job.state.name not in (*_FAILED, "JOB_STATE_CANCELLING")), None)

        @retrying  # a request that timed out may yet have made the job, so each try looks first
        def start() -> Any:
            job = {"display_name": name, "job_spec": spec, "labels": {**cloud.labels, _STEP_LABEL: step}}
            return find() or client.create_custom_job(parent=location(cloud), custom_job=job)

        try:
            job = start()
            logging.info("Waiting for %s", job.name)
            for _ in looks(cloud.poll_interval):
                job = client.get_custom_job(name=job.name, retry=retrying)
                at_each_look()
                if job.state.name == "JOB_STATE_SUCCEEDED":
                    return
                if job.state.name in _FAILED:
                    raise RunError(f"The training job {job.name} ended as {job.state.name}. {job.error.message}")
        except (KeyboardInterrupt, SystemExit):
            if job := find():
                client.cancel_custom_job(name=job.name, retry=retrying)
            raise


@contextmanager
def _terminated_as_interrupted() -> Iterator[None]:
    """A platform cancels a step with SIGTERM."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
