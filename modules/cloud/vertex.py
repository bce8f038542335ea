"""Calls Vertex AI: secrets, CustomJobs, and the model registry and endpoint, which follow the serving folder."""

import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.api_core import exceptions, retry
from google.auth.exceptions import GoogleAuthError
from google.protobuf import json_format

from maskline.modules.config.cloud import CloudConfig, is_kubernetes_secret
from maskline.modules.config.passwords import SECRET_PREFIX
from maskline.modules.errors import InputError, RunError
from maskline.modules.exports.export_file import RELEASE_FILE
from maskline.modules.files import digest, file_digest
from maskline.modules.mounts import as_uri
from maskline.modules.releases.serving_folder import live_version

_TRANSIENT = (
    exceptions.ServiceUnavailable,
    exceptions.DeadlineExceeded,
    exceptions.InternalServerError,
    exceptions.TooManyRequests,
    exceptions.Aborted,
)
_PATIENCE = 20  # poll intervals, for which a transient error is retried

_STEP_LABEL = "maskline-step"
_FAILED = ("JOB_STATE_FAILED", "JOB_STATE_CANCELLED", "JOB_STATE_EXPIRED")

_TIMEOUT = 3600


def location(cloud: CloudConfig) -> str:
    return f"projects/{cloud.project}/locations/{cloud.region}"


def connect(service: str, cloud: CloudConfig) -> Any:
    """Makes a client for the service `Pipeline`, `Job`, `Schedule`, `Metadata`, `Model` or `Endpoint`."""
    from google.cloud import aiplatform_v1

    kind = getattr(aiplatform_v1, f"{service}ServiceClient")
    address = cloud.api_endpoint or f"{cloud.region}-aiplatform.googleapis.com"
    return loopback_client(kind, cloud) or kind(client_options={"api_endpoint": address})


def loopback_client(kind: Any, cloud: CloudConfig) -> Any:
    """Makes a client without credentials, if cloud.api_endpoint is a proxy or an emulator on this machine."""
    if not re.fullmatch(r"(localhost|127\.0\.0\.1):\d+", cloud.api_endpoint or ""):
        return None
    channel = grpc.insecure_channel(cloud.api_endpoint, [("grpc.enable_http_proxy", 0)])
    return kind(transport=kind.get_transport_class("grpc")(channel=channel))


def patiently(cloud: CloudConfig) -> retry.Retry:
    """Wraps a function that is safe to call again."""
    longest = cloud.poll_interval
    return retry.Retry(retry.if_exception_type(*_TRANSIENT), longest / 30, longest, timeout=_PATIENCE * longest)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except GoogleAuthError as error:
        raise InputError(
            f"Google Cloud has no credentials for you: {error}\nRun `gcloud auth application-default login`."
        ) from error
    except exceptions.ClientError as error:
        raise InputError(
            f"Vertex AI refused the request: {error.message}\nCheck the `cloud` settings, and your roles."
        ) from error
    except exceptions.GoogleAPIError as error:
        raise RunError(f"Vertex AI could not be reached, or failed: {error}") from error


def poll(longest: float) -> Iterator[None]:
    """Yields at once, and then without end."""
    pause = longest / 30
    while True:
        yield
        time.sleep(pause)
        pause = min(longest, 1.5 * pause)


def load_secrets(cloud: CloudConfig) -> None:
    for variable, secret in cloud.secrets.items():
        if not is_kubernetes_secret(secret):
            os.environ[variable] = _fetch(secret, cloud)
        elif variable not in os.environ:
            raise InputError(
                f"cloud.secrets names {secret}, but Kubeflow has not set {variable} in this pod.\n"
                "Secrets are a part of the spec, so compile it again with this setting."
            )
        os.environ[f"{SECRET_PREFIX}OF_{variable}"] = os.environ[variable]  # so that messages hide it


def _fetch(secret: str, cloud: CloudConfig) -> str:
    from google.cloud.secretmanager import SecretManagerServiceClient as Client

    name = secret if "/" in secret else f"projects/{cloud.project}/secrets/{secret}"
    name += "" if "/versions/" in name else "/versions/latest"
    with explained():
        try:
            client = loopback_client(Client, cloud) or Client()
            found = client.access_secret_version(name=name, retry=patiently(cloud))
        except (exceptions.NotFound, exceptions.PermissionDenied) as error:
            raise InputError(
                f"The secret {name} can't be read: {error.message}\n"
                "Check its name in cloud.secrets, and give the service account roles/secretmanager.secretAccessor."
            ) from error
    return found.payload.data.decode().removesuffix("\n")  # which `echo` adds


def parse_job_spec(spec: Mapping[str, Any]) -> Any:
    """Parses a job spec, in either spelling of its keys. Raises ValueError."""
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
    """Lists the container's variables, escaped: both platforms would read `$(NAME)` as another variable."""
    return [{"name": name, "value": value.replace("$(", "$$(")} for name, value in cloud.environment.items()]


def job_spec_for(cloud: CloudConfig, command: Sequence[str], arguments: Sequence[str] = ()) -> Any:
    """Builds the job's spec. Of a stated spec, it fills in only what that leaves open."""
    pools = [
        {
            "replica_count": pool.replicas,
            "machine_spec": {"machine_type": pool.machine_type}
            | (
                {"accelerator_type": pool.accelerator, "accelerator_count": pool.accelerator_count}
                if pool.accelerator
                else {}
            ),
        }
        for pool in ([] if cloud.training.job_spec else cloud.training.pools)
        if pool.replicas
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
            container.env.extend(variable for variable in container_variables(cloud) if variable["name"] not in stated)
            pool.container_spec = container
    spec.service_account = spec.service_account or cloud.service_account or ""
    spec.network = spec.network or cloud.network or ""
    return spec


def run_custom_job(
    cloud: CloudConfig, name: str, spec: Any, step: str, at_each_look: Callable[[], None] = lambda: None
) -> None:
    """Runs a job to its end. `step` is the same when a step is tried again, so that it finds its job and starts no
    other."""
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
            for _ in poll(cloud.poll_interval):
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
    """Turns SIGTERM, with which a platform cancels a step, into KeyboardInterrupt."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def deploy_live(serving: Path, cloud: CloudConfig) -> None:
    if not (cloud.serving.model and (version := live_version(serving))):
        return
    with explained():
        model = patiently(cloud)(_register)(connect("Model", cloud), serving / str(version), cloud)
        if cloud.serving.endpoint:
            patiently(cloud)(_deploy)(connect("Endpoint", cloud), model, cloud)


def _or_none(get: Any, name: str) -> Any:
    try:
        return get(name=name)
    except exceptions.NotFound:
        return None


def _container(cloud: CloudConfig) -> dict[str, Any]:
    if cloud.serving.image:
        return {"image_uri": cloud.serving.image}
    return {"image_uri": cloud.image, "command": ["maskline", "serve"]}  # it reads its port and routes from Vertex


def _register(client: Any, folder: Path, cloud: CloudConfig) -> Any:
    # Another workdir has a version of this number too, so the alias by which it is found again says whose it is.
    container, short = _container(cloud), f"maskline-{folder.name}"
    release = file_digest(folder / RELEASE_FILE) if (folder / RELEASE_FILE).exists() else None
    alias = f"{short}-{digest([as_uri(str(folder)), release, container])[:12]}"
    name = f"{location(cloud)}/models/{cloud.serving.model}"
    if not _or_none(client.get_model, f"{name}@{alias}"):
        model = {
            "display_name": cloud.serving.model,
            "artifact_uri": as_uri(str(folder)),
            "container_spec": container,
            "version_aliases": [alias, short, "default"],
            "labels": cloud.labels,
        }
        place = {"parent_model": name} if _or_none(client.get_model, name) else {"model_id": cloud.serving.model}
        client.upload_model({"parent": location(cloud), "model": model, **place}).result(_TIMEOUT)
    return client.get_model(name=f"{name}@{alias}")


def _deploy(client: Any, model: Any, cloud: CloudConfig) -> None:
    wanted, resource = cloud.serving, model.name.partition("@")[0]
    name = f"{location(cloud)}/endpoints/{wanted.endpoint}"
    if not _or_none(client.get_endpoint, name):
        endpoint = {"display_name": wanted.endpoint, "labels": cloud.labels}
        client.create_endpoint(parent=location(cloud), endpoint=endpoint, endpoint_id=wanted.endpoint).result(_TIMEOUT)

    def ours() -> list[Any]:
        deployed = client.get_endpoint(name=name).deployed_models
        return [served for served in deployed if served.model.partition("@")[0] == resource]

    if not any(served.model_version_id == model.version_id for served in ours()):
        machines = {
            "machine_spec": {"machine_type": wanted.machine_type},
            "min_replica_count": 1,
            "max_replica_count": wanted.max_replicas,
        }
        deployed = {"model": f"{resource}@{model.version_id}", "dedicated_resources": machines}
        client.deploy_model(endpoint=name, deployed_model=deployed, traffic_split={"0": 100}).result(_TIMEOUT)
    for listed_model in ours():
        if listed_model.model_version_id != model.version_id:  # it has no traffic now, and would only cost money
            client.undeploy_model(endpoint=name, deployed_model_id=listed_model.id).result(_TIMEOUT)
