"""Makes Vertex's model registry, and an endpoint, follow the serving folder. Doing it twice changes nothing."""

from pathlib import Path
from typing import Any

from google.api_core import exceptions

from maskline.modules.cloud.vertex import connect, explained, location, patiently
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.digests import digest, file_digest
from maskline.modules.mounts import as_uri
from maskline.modules.releases.serving_folder import RELEASE_FILE, live_version

_TIMEOUT = 3600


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
        return [own for own in deployed if own.model.partition("@")[0] == resource]

    if not any(own.model_version_id == model.version_id for own in ours()):
        machines = {
            "machine_spec": {"machine_type": wanted.machine_type},
            "min_replica_count": 1,
            "max_replica_count": wanted.max_replicas,
        }
        deployed = {"model": f"{resource}@{model.version_id}", "dedicated_resources": machines}
        client.deploy_model(endpoint=name, deployed_model=deployed, traffic_split={"0": 100}).result(_TIMEOUT)
    for own in ours():
        if own.model_version_id != model.version_id:  # it has no traffic now, and would only cost money
            client.undeploy_model(endpoint=name, deployed_model_id=own.id).result(_TIMEOUT)
