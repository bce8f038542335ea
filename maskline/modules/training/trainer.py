"""The Trainer's run_fn. TFX reloads this module, so it holds no classes and no state."""

import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import yaml

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.errors import InputError
from maskline.modules.fingerprint import fingerprint
from maskline.modules.preprocessing.geometry import working_size
from maskline.modules.serving.card import Card, Geometry, Normalisation
from maskline.modules.serving.releases import live_version
from maskline.modules.training import records
from maskline.modules.training.checkpoints import write_whole
from maskline.modules.training.distribution.cluster import detect_membership
from maskline.modules.training.distribution.launcher import launch
from maskline.modules.training.job import FINISHED_FILE, JOB_FILE, Job
from maskline.modules.training.plan import make_plan
from maskline.modules.training.watchers import LOG_FILE

PLAN_FILE = "plan.yaml"


def run_fn(arguments: Any) -> None:
    """Training happens in fresh processes, since Transform has initialised TensorFlow in this one."""
    job = make_job(arguments)
    member = detect_membership({"TF_CONFIG": os.environ.get("TF_CONFIG", "")})
    if not member or member.rank == 0:
        if tf.io.gfile.exists(job.path(FINISHED_FILE)):
            tf.io.gfile.remove(job.path(FINISHED_FILE))
        plan = job.plan.model_dump(mode="json", include={"model", "train", "seed"}, exclude_none=True)
        write_whole(job.path(PLAN_FILE), yaml.safe_dump(plan, sort_keys=False, allow_unicode=True).encode())
        write_whole(job.path(JOB_FILE), job.model_dump_json().encode())
        events.emit("job", path=job.path(JOB_FILE))

    def relay(event: events.Event) -> None:
        if event["kind"] != "tick":
            events.emit(**event)

    launch(job, relay, (member.cluster, member.rank) if member and member.cluster else None)
    for name in (PLAN_FILE, LOG_FILE, FINISHED_FILE):
        tf.io.gfile.copy(job.path(name), os.path.join(arguments.model_run_dir, name), overwrite=True)


def make_job(arguments: Any) -> Job:
    settings = arguments.custom_config
    config, description = (
        Config.model_validate(settings["settings"]),
        Description.model_validate(arguments.hyperparameters),
    )
    train_files = records.list_files(arguments.train_files)
    count = description.splits["train"]
    if config.train.input.images == "with_foreground" and not (count := records.count_with_foreground(train_files)):
        raise InputError("train.input.images is with_foreground, but no training image has any.\nLabel some that do.")
    plan, statistics = make_plan(config, description, count), records.read_statistics(train_files)
    height, width = working_size(description, plan.model.input_size)
    card = Card.describing(
        description,
        geometry=Geometry(height=height, width=width),
        normalisation=_normalisation(plan.model.input_normalisation, statistics, description),
        fingerprint=fingerprint(description.digest, config),
    )
    initial = plan.train.initial_weights
    if initial == "live":  # a first run has none, and starts from scratch
        version = live_version(Path(settings["serving"]))
        initial = os.path.join(settings["serving"], str(version)) if version else None
    return Job(
        plan=plan,
        description=description,
        card=card,
        statistics=statistics,
        train_files=train_files,
        validation_files=records.list_files(arguments.eval_files),
        train_records=count,
        initial_weights=initial,
        folder=os.path.join(settings["training"], card.fingerprint[:16]),
        export_folder=arguments.serving_model_dir,
        token=secrets.token_hex(4),
    )


def _normalisation(kind: str, statistics: Normalisation, description: Description) -> Normalisation:
    if kind == "z_score":
        return statistics
    mean, deviation = 0.0, 1.0
    if kind != "none":
        low, high = np.iinfo(description.dtype).min, np.iinfo(description.dtype).max
        mean, deviation = (low, high - low) if kind == "zero_one" else ((low + high) / 2, (high - low) / 2)
    return Normalisation(mean=(mean,) * description.channels, deviation=(deviation,) * description.channels)
