"""What a cluster needs of a config: that it can work there, and a form in which a compiled spec carries it."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.loading import load_config
from maskline.modules.config.passwords import REFERENCE, SECRET_PREFIX, Public
from maskline.modules.config.schema import Config, describe_settings
from maskline.modules.data.sources.fetching import CATALOG, TFDS_PREFIX
from maskline.modules.errors import InputError, suggestion
from maskline.modules.models.pretrained import RANDOM, is_hub_model
from maskline.modules.mounts import is_address
from maskline.modules.text_files import parse_yaml
from maskline.pipeline.steps import STEPS

_AT_RUN_TIME = ("model", "train", "seed")

_ONLY_FOR = {
    "vertex": ("network", "continue_on_failure", "training", "serving"),
    "kfp": ("volumes", "namespace", "node_selector", "tolerations", "pull_secrets"),
}
_SECRET_FORMS = {
    "vertex": (
        r"[\w-]+|projects/[\w.:-]+/secrets/[\w-]+(/versions/[\w-]+)?",
        "projects/PROJECT/secrets/NAME, or only its name if cloud.project is set",
    ),
    "kfp": (r"[a-z0-9.-]+/[\w.-]+", "SECRET/KEY: a Kubernetes secret in your namespace, and one of its keys"),
}


def as_parameters(config: Config) -> tuple[str, dict[str, str]]:
    """Splits a config into its fixed part, and the defaults of the parameters `data` and `settings`."""
    fixed = _pruned(config.model_dump(mode="json", exclude_defaults=True))
    settings = {name: fixed.pop(name) for name in _AT_RUN_TIME if name in fixed}
    paths = [source.path for source in config.data.sources]
    return json.dumps(fixed), {
        "data": json.dumps(paths) if paths[1:] else "".join(paths),
        "settings": json.dumps(settings),
    }


def _pruned(settings: dict[str, Any]) -> dict[str, Any]:
    inner = {
        key: _pruned(section) if key in Config.model_fields and isinstance(section, dict) else section
        for key, section in settings.items()
    }
    return {key: item for key, item in inner.items() if item != {}}


def _as_public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_public(item) for item in value]
    return Public(value) if isinstance(value, str) else value


def from_parameters(fixed: str, data: str, settings: str) -> Config:
    """Rebuilds the config from a run's parameters. A new path keeps the settings of the source that it replaces."""
    base = _as_public(json.loads(fixed))
    try:
        stated, paths = parse_yaml(settings) or {}, json.loads(data) if data.startswith("[") else [data]
        paths = [] if not data and base.get("data", {}).get("good") else paths  # good parts are enough
    except Exception as error:
        finding = getattr(error, "problem", error)  # without YAML's quote of the text, which may hold a secret
        raise InputError(f"The run's parameters can't be read: {finding}\nWrite `settings` as JSON or YAML.") from None
    if not isinstance(stated, dict) or not all(paths):
        raise InputError(
            "The run needs a path as its `data`, and sections as its `settings`.\n"
            'Give, for example, gs://bucket/parts and {"train": {"time_budget": "30m"}}'
        )
    sources: list[dict[str, Any]] = [*base.get("data", {}).get("sources", []), *[{}] * len(paths)]
    placed = [source | {"path": path} for source, path in zip(sources, paths, strict=False)]
    return load_config(overrides=[base, stated, {"data.sources": placed}])


def require_compilable(cloud: CloudConfig, target: str) -> None:
    if not cloud.image:
        raise InputError("No image is named.\nGive --image, or cloud.image.")
    if not cloud.shared_workdir:
        raise InputError("No workdir is named.\nGive --workdir a folder that every step can reach, or --pipeline-root.")
    for step, asked in cloud.resources.items():
        if step not in STEPS:
            raise InputError(f"cloud.resources names {step}, which is not a step. {suggestion(step, STEPS)}")
        if target == "vertex" and (asked.node_selector or asked.tolerations):
            raise InputError(
                f"cloud.resources.{step} has a node_selector or tolerations, which are only for --target kfp.\n"
                "Leave them out."
            )
    for text in (*cloud.labels, *cloud.labels.values()) if target == "vertex" else ():
        if not re.fullmatch(r"[a-z0-9_-]+", text):
            raise InputError(f"cloud.labels has {text}, which Google refuses.\nUse only a to z, digits, `-` and `_`.")
    for name, value in cloud.environment.items():
        if REFERENCE.search(value):
            raise InputError(
                f"cloud.environment gives {name} a value that may be a secret, and the spec would show it to all.\n"
                f"Name its secret in cloud.secrets instead. If it is none, add {name} to runtime.not_secret."
            )
    for name, secret in cloud.secrets.items():
        if not re.fullmatch(_SECRET_FORMS[target][0], secret) or (
            target == "vertex" and "/" not in secret and not cloud.project
        ):
            raise InputError(f"cloud.secrets does not name a secret for {name}.\nWrite {_SECRET_FORMS[target][1]}.")
    if cloud.training.is_wanted:
        from maskline.modules.cloud.vertex import job_spec_for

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
    if not config.data.all_sources:
        faults.append("No data is named. Give --data.")
    if cloud.pipeline_root and not re.match(
        r"gs://" if target == "vertex" else r"(gs|s3|minio)://", cloud.pipeline_root
    ):
        faults.append(f"The pipeline root, {cloud.pipeline_root}, is a local path. Give a folder in a bucket.")
    faults += obstacles(config, target)
    if faults:
        raise InputError("\n".join(["Nothing was sent.", *faults]))


def obstacles(config: Config, target: str) -> Iterator[str]:
    """Lists what a spec may be compiled with, but can't run with."""
    yield from _unreachable(config, target)
    yield from withheld(config)
    for step, asked in config.cloud.resources.items():
        if target == "vertex" and "/" in (asked.accelerator or ""):
            yield f"{step} asks for {asked.accelerator}, which is Kubernetes' name. Name the model, such as NVIDIA_L4."


def unset_variables(config: Config) -> Iterator[str]:
    """Warns of variables that the config uses and doesn't set. The image or the cluster may still set them."""
    cloud, used = config.cloud, (name for _, shown in _for_steps(config) for name in REFERENCE.findall(shown))
    for name in dict.fromkeys(used):
        if not (name.startswith(SECRET_PREFIX) or name in cloud.environment or name in cloud.secrets):
            yield f"The config uses ${{{name}}}. Unless the image sets it, add it to cloud.secrets."


def _for_steps(config: Config) -> list[tuple[str, str]]:
    """Lists each setting that the steps need, as text."""
    settings = describe_settings(config).items()
    return [
        (name, secret["shown"]) for name, secret in settings if name not in ("cloud.host", "runtime.metadata_store")
    ]


def withheld(config: Config) -> Iterator[str]:
    """Gives the settings that the steps need, and of which the spec lacks a part."""
    for name, shown in _for_steps(config):
        if f"${{{SECRET_PREFIX}" in shown:
            yield (
                f"{name} may hold a password or token, which is never sent to the cluster. In its place, write "
                "${NAME}, and name its secret in cloud.secrets. If it is no secret, add its name to runtime.not_secret."
            )


def _unreachable(config: Config, target: str) -> Iterator[str]:
    cloud, weights, start = config.cloud, config.model.encoder_weights, config.train.initial_weights
    paths = [("The workdir", cloud.shared_workdir)]
    paths += [
        ("The data", source.path)
        for source in config.data.sources_to_read
        if not (re.match(rf"https?://|{TFDS_PREFIX}", source.path) or source.path in CATALOG or is_address(source.path))
    ]
    paths += [("model.encoder_weights", weights)] if weights and weights != RANDOM and not is_hub_model(weights) else []
    paths += [("train.initial_weights", start)] if start and start != "live" else []
    for what, path in paths:
        if target == "vertex" and not path.startswith(("gs://", "/gcs/")):
            yield f"{what}, {path}, is a path that Vertex can't reach. Copy it to a bucket, and give its gs:// address."
        if target == "kfp" and not any(PurePosixPath(path).is_relative_to(mount) for mount in cloud.volumes.values()):
            yield f"{what}, {path}, is on no volume that the steps mount. Name its volume in cloud.volumes."
