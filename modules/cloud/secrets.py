"""Gives a container its secrets as variables. Kubeflow does that itself; on Vertex AI they come from Secret Manager."""

import os

from google.api_core import exceptions

from maskline.modules.cloud.vertex import explained, loopback_client, patiently
from maskline.modules.config.cloud import CloudConfig, is_kubernetes_secret
from maskline.modules.config.passwords import SECRET_PREFIX
from maskline.modules.errors import InputError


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
