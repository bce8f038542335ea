"""Refuses what could not work on the cluster, before anything is sent."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.passwords import SECRET_PREFIX
from maskline.modules.config.reference import describe_settings
from maskline.modules.config.schema import Config
from maskline.modules.data.sources.fetching import CATALOG, TFDS_PREFIX
from maskline.modules.errors import InputError, suggestion
from maskline.modules.models.pretrained import RANDOM, is_hub_model
from maskline.pipeline.steps import STEPS

_ONLY_FOR = {
    "vertex": ("network", "continue_on_failure", "training", "serving"),
    "kfp": ("volumes", "namespace"),
}


def require_compilable(cloud: CloudConfig, target: str) -> None:
    for name in ("image", "pipeline_root"):
        if not getattr(cloud, name):
            raise InputError(
                f"No {name.replace('_', ' ')} is named.\nGive --{name.replace('_', '-')}, or cloud.{name}."
            )
    for step in cloud.resources:
        if step not in STEPS:
            raise InputError(f"cloud.resources names {step}, which is not a step. {suggestion(step, STEPS)}")
    if cloud.training.is_wanted:
        from maskline.modules.cloud.custom_jobs import job_spec_for

        try:
            job_spec_for(cloud, ())
        except ValueError as error:
            raise InputError(f"{error}\nCorrect cloud.training.") from error
    for other, names in _ONLY_FOR.items():
        for name in names if other != target else ():
            if cloud.model_dump()[name] != CloudConfig().model_dump()[name]:
                raise InputError(f"cloud.{name} is only for --target {other}.\nLeave it out.")


def _missing_address(cloud: CloudConfig, target: str) -> list[str]:
    needed = ("project", "region") if target == "vertex" else ("host",)
    return [f"No {name} is named. Give --{name}, or cloud.{name}." for name in needed if not getattr(cloud, name)]


def require_address(cloud: CloudConfig, target: str) -> None:
    if faults := _missing_address(cloud, target):
        raise InputError("\n".join(faults))


def require_runnable(config: Config, target: str) -> None:
    cloud = config.cloud
    faults = _missing_address(cloud, target)
    if not config.data.sources:
        faults.append("No data is named. Give --data.")
    if not re.match(r"gs://" if target == "vertex" else r"(gs|s3|minio)://", str(cloud.pipeline_root)):
        faults.append(f"The pipeline root, {cloud.pipeline_root}, is a local path. Give a folder in a bucket.")
    faults += unreachable(config, target)
    faults += withheld(config)
    if faults:
        raise InputError("\n".join(["Nothing was sent.", *faults]))


def withheld(config: Config) -> Iterator[str]:
    """The settings that the steps need, and of which the spec lacks a part."""
    for name, setting in describe_settings(config).items():
        if name not in ("cloud.host", "runtime.metadata_store") and f"${{{SECRET_PREFIX}" in setting["shown"]:
            yield (
                f"{name} may hold a password or token, which is never sent to the cluster. In its place, write "
                "${NAME} for a variable that is set there. If it is no secret, add its name to runtime.not_secret."
            )


def unreachable(config: Config, target: str) -> Iterator[str]:
    cloud, weights, start = config.cloud, config.model.encoder_weights, config.train.initial_weights
    paths = [("The workdir", cloud.workdir or str(cloud.pipeline_root))]
    paths += [
        ("The data", source.path)
        for source in config.data.sources
        if not (re.match(rf"https?://|{TFDS_PREFIX}", source.path) or source.path in CATALOG)
    ]
    paths += [("model.encoder_weights", weights)] if weights and weights != RANDOM and not is_hub_model(weights) else []
    paths += [("train.initial_weights", start)] if start and start != "live" else []
    for what, path in paths:
        if target == "vertex" and not path.startswith(("gs://", "/gcs/")):
            yield f"{what}, {path}, is a path that Vertex can't reach. Copy it to a bucket, and give its gs:// address."
        if target == "kfp" and not any(PurePosixPath(path).is_relative_to(mount) for mount in cloud.volumes.values()):
            yield f"{what}, {path}, is on no volume that the steps mount. Name its volume in cloud.volumes."
