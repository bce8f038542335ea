"""Vertex AI's low-level clients. The high-level ones would also create buckets."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.api_core import exceptions, retry
from google.auth.exceptions import GoogleAuthError

from maskline.modules.config.cloud import CloudConfig
from maskline.modules.errors import InputError, RunError

_TRANSIENT = (
    exceptions.ServiceUnavailable,
    exceptions.DeadlineExceeded,
    exceptions.InternalServerError,
    exceptions.TooManyRequests,
    exceptions.Aborted,
)
_PATIENCE = 20  # poll intervals, for which a transient error is retried


def location(cloud: CloudConfig) -> str:
    return f"projects/{cloud.project}/locations/{cloud.region}"


def connect(service: str, cloud: CloudConfig) -> Any:
    """`service` is `Pipeline`, `Job`, `Schedule`, `Metadata`, `Model` or `Endpoint`."""
    from google.cloud import aiplatform_v1

    kind = getattr(aiplatform_v1, f"{service}ServiceClient")
    address = cloud.api_endpoint or f"{cloud.region}-aiplatform.googleapis.com"
    return loopback_client(kind, cloud) or kind(client_options={"api_endpoint": address})


def loopback_client(kind: Any, cloud: CloudConfig) -> Any:
    """None unless cloud.api_endpoint is a proxy or an emulator on this machine, which needs no credentials."""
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
