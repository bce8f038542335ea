"""Digests of content, settings and methods: what caches, and the test for an unchanged run, rest on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskline.modules import methods
from maskline.modules.config.cloud import VertexTraining
from maskline.modules.config.gate import GateConfig
from maskline.modules.config.runtime import AFFECT_THE_MODEL, RuntimeConfig
from maskline.modules.config.schema import Config
from maskline.modules.config.user_code import code_digests
from maskline.modules.config.values import Section
from maskline.modules.errors import InputError
from maskline.modules.files import digest, file_digest
from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.pretrained import weights_digest
from maskline.modules.planning.encoders import possible_weights


def training_settings(config: Config) -> dict[str, Any]:
    """Gives the part of the config that the Trainer is sent: what differs from the defaults."""

    def pruned(settings: dict[str, Any]) -> dict[str, Any]:
        inner = {key: pruned(value) if isinstance(value, dict) else value for key, value in settings.items()}
        return {key: value for key, value in inner.items() if value != {}}

    runtime = set(RuntimeConfig.model_fields) - {"metadata_store", "beam_options"}
    parts: dict[str, Any] = {"model": True, "train": True, "runtime": runtime, "seed": True}
    parts |= {"gate": set(_floors_tuned_for(config)), "data": {"pixel_size"}}
    return pruned(config.model_dump(mode="json", include=parts, exclude_defaults=True))


def resolved_settings(config: Config) -> dict[str, Any]:
    """Lists each setting that affects the model, stated or default, by its dotted name. Those left open are absent."""

    def values_in(section: Section, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.model_dump(mode="json", exclude_none=True).items():
            if isinstance(inner := getattr(section, name), Section):
                yield from values_in(inner, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", value

    runtime = {name: getattr(config.runtime, name) for name in sorted(AFFECT_THE_MODEL)}
    return {
        **dict(values_in(config.model, "model.")),
        **dict(values_in(config.train, "train.")),
        **{f"runtime.{name}": value for name, value in runtime.items() if value is not None},
        **{f"gate.{name}": value for name, value in _floors_tuned_for(config).items()},
        **({"data.pixel_size": config.data.pixel_size} if config.data.pixel_size else {}),
        "seed": config.seed,
    }


def _floors_tuned_for(config: Config) -> dict[str, float]:
    """Gives the gate's rules that tuning aims at, unless the settings leave it nothing to tune."""
    if all(isinstance(value, float | int) for value in (config.model.thresholds, config.model.min_region)):
        return {}
    return config.gate.model_dump(include={"min_region_recall", "max_false_alarm_rate"}, exclude_defaults=True)


def initial_weights_digest(config: Config) -> str | None:
    """Digests the content of the weights that training may start from.

    The live model's are left out, or each push would make the next run train again.
    """
    if config.train.initial_weights in (None, "live"):
        digests = [weights_digest(source) for source in possible_weights(config)]
        return digest(digests) if digests else None
    path = Path(config.train.initial_weights or "")
    files = [path] if path.is_file() else sorted([*path.glob("variables/*"), *path.glob("**/step-*.npz")])
    if not files:
        raise InputError(
            f"train.initial_weights is {path}, where there is no model or checkpoint.\n"
            "Give `live`, a folder such as maskline-work/serving/1, a checkpoint, or a folder of checkpoints."
        )
    return digest([file_digest(file) for file in files])


def recipe_digest(config: Config) -> str:
    """Digests all that decides a model, apart from its data. Raises InputError if something that it names is not
    there."""
    if config.model.has_encoder:
        encoder_named(config.model.encoder)
    versions = [methods.READING, methods.TRAINING, methods.SCORING]
    parts = [resolved_settings(config), initial_weights_digest(config), code_digests(config), versions]
    return digest([*parts, *config.cloud.trainer_machines()])


def without_cloud_machines(config: Config) -> Config:
    """Drops the machines that the config names for a cluster, since a local run's model owes them nothing."""
    return config.with_settings({"cloud.resources": {}, "cloud.training": VertexTraining()})


def fingerprint(data_digest: str, config: Config) -> str:
    return digest([data_digest, recipe_digest(config)])


def weights_fingerprint(data_digest: str, config: Config) -> str:
    """Gives the fingerprint without the settings that only turn the network's answers into masks."""
    decisions = {"model.thresholds": None, "model.min_region": None, "model.min_score": None, "gate": GateConfig()}
    return fingerprint(data_digest, config.with_settings(decisions | {"data.pixel_size": None}))
