"""Dataflow's workers can mount buckets, but only in one place. A step that sends them paths must use that place too."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from maskline.modules.config.cloud import CloudConfig
from maskline.modules.errors import InputError
from maskline.modules.mounts import MOUNTS_VARIABLE, as_uri, is_remote, mounted

WORKER_MOUNTS = "/var/opt/google"
BRING_CODE = {"--sdk_container_image", "--extra_package", "--setup_file", "--requirements_file"}


def uses_dataflow(options: Sequence[str]) -> bool:
    return any(option.lower() in ("--runner=dataflow", "--runner=dataflowrunner") for option in options)


def dataflow_options(stated: Sequence[str], cloud: CloudConfig, paths: Iterable[str]) -> list[str]:
    """What the user left out. `paths` are all that the workers read or write, the pipeline's root first."""
    uris = [uri for path in paths if (uri := as_uri(mounted(path))).startswith("gs://")]
    buckets = ";".join(dict.fromkeys(f"{uri.split('/')[2]}:rw" for uri in uris))
    # Beam's own image is too old for TFX. But whoever brings code in another way has chosen their own.
    image = None if any(own.partition("=")[0] in BRING_CODE for own in stated) else cloud.image
    usual = {
        "--project": cloud.project,
        "--region": cloud.region,
        "--service_account_email": cloud.service_account,
        "--sdk_container_image": image,
        "--sdk_location": image and "container",
        "--temp_location": uris and f"{uris[0].rstrip('/')}/dataflow",
        "--experiments=gcsfuse_buckets": buckets,
    }
    missing = {name: value for name, value in usual.items() if not any(own.startswith(f"{name}=") for own in stated)}
    return [f"{name}={value}" for name, value in missing.items() if value]


def see_buckets_as_workers_do() -> None:
    """In a task's container, where Vertex has mounted them elsewhere."""
    link = Path(WORKER_MOUNTS, "gcs")
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(mounted("gs://"))
    os.environ[MOUNTS_VARIABLE] = WORKER_MOUNTS


def require_reachable(paths: Iterable[str]) -> None:
    for path in (own for own in paths if not is_remote(own)):  # those are copied to the workdir
        if not Path(os.path.abspath(mounted(path))).is_relative_to(f"{WORKER_MOUNTS}/gcs"):
            raise InputError(
                f"Dataflow's workers can't reach {path}: they see only buckets.\n"
                f"Use `maskline kubeflow --target vertex`. Or mount your "
                f"buckets under {WORKER_MOUNTS}/gcs, set {MOUNTS_VARIABLE}={WORKER_MOUNTS}, and give gs:// paths."
            )
