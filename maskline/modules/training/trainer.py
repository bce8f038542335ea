"""The Trainer's run_fn. TFX reloads this module, so it holds no classes and no state."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.errors import InputError
from maskline.modules.fingerprint import fingerprint
from maskline.modules.planning import showing
from maskline.modules.planning.network import SHAPE_KEYS
from maskline.modules.planning.planner import Situation, epoch_size, make_plan, stored_as
from maskline.modules.planning.resolution import geometry_of
from maskline.modules.serving.card import Card, Normalisation
from maskline.modules.serving.probing import probed_afterwards
from maskline.modules.serving.releases import live_version
from maskline.modules.training import records
from maskline.modules.training.checkpoints import write_whole
from maskline.modules.training.circumstances import ENCODER_FILE, settle
from maskline.modules.training.distribution.cluster import detect_membership
from maskline.modules.training.distribution.launcher import launch
from maskline.modules.training.initial_weights import network_of
from maskline.modules.training.job import FINISHED_FILE, JOB_FILE, LOG_FILE, Job
from maskline.modules.training.portable import add_onnx, prepare_check

_LAYER_KEYS = {"architecture", "normalisation", "upsampling", "activation"}


def run_fn(arguments: Any) -> None:
    """Training happens in fresh processes, since Transform has initialised TensorFlow in this one."""

    def relay(event: events.Event) -> None:
        if event["kind"] != "tick":
            events.emit(**event)

    member = detect_membership({"TF_CONFIG": os.environ.get("TF_CONFIG", "")})
    is_chief = not member or member.rank == 0
    job = make_job(arguments, is_chief, relay)
    place = (member.cluster, member.rank) if member and member.cluster else None
    if not is_chief:
        launch(job, relay, place)
        return
    if tf.io.gfile.exists(job.path(FINISHED_FILE)):
        tf.io.gfile.remove(job.path(FINISHED_FILE))
    write_whole(job.path(showing.PLAN_FILE), showing.as_config(job.plan, job.reasons).encode())
    write_whole(job.path(JOB_FILE), job.model_dump_json().encode())
    events.emit("job", path=job.path(JOB_FILE), reasons=job.reasons)

    # Building a network and exporting it use one core, so the checks of the export get ready on another.
    with probed_afterwards(Path(job.export_folder)), ThreadPoolExecutor(1) as beside:
        images = beside.submit(prepare_check, job)
        launch(job, relay, place)
    add_onnx(job, images.result(), relay)
    for name in (showing.PLAN_FILE, JOB_FILE, LOG_FILE, FINISHED_FILE):
        tf.io.gfile.copy(job.path(name), os.path.join(arguments.model_run_dir, name), overwrite=True)


def make_job(arguments: Any, is_chief: bool = True, listener: events.Listener = events.ignore) -> Job:
    settings = arguments.custom_config
    config, description = (
        Config.model_validate(settings["settings"]),
        Description.model_validate(arguments.hyperparameters),
    )
    stamp = fingerprint(description.digest, config)
    folder, train_files = os.path.join(settings["training"], stamp[:16]), records.list_files(arguments.train_files)
    count = description.splits["train"]
    if config.train.input.images == "with_foreground" and not (count := records.count_with_foreground(train_files)):
        raise InputError("train.input.images is with_foreground, but no training image has any.\nLabel some that do.")
    initial = config.train.initial_weights
    if initial == "live":  # a first run has none, and starts as any other
        version = live_version(Path(settings["serving"]))
        initial = os.path.join(settings["serving"], str(version)) if version else None
    config = config.model_copy(update={"train": config.train.model_copy(update={"initial_weights": initial})})

    situation = Situation(description, count, inherited=network_of(initial) if initial else {})
    situation = settle(config, situation, folder, is_chief, listener)
    draft, statistics = make_plan(config, situation), records.read_statistics(train_files)
    plan, encoder_weights = draft.config, os.path.join(folder, ENCODER_FILE)
    card = Card.describing(
        description,
        geometry=geometry_of(plan.model),
        normalisation=_normalisation(plan.model.input_normalisation, statistics, description),
        network=plan.model.model_dump(include=SHAPE_KEYS | _LAYER_KEYS, exclude_none=True),
        fingerprint=stamp,
    )
    return Job(
        plan=plan,
        reasons=showing.reasons(draft),
        description=description,
        card=card,
        statistics=statistics,
        train_files=train_files,
        validation_files=records.list_files(arguments.eval_files),
        train_records=count,
        epoch_size=epoch_size(plan, situation),
        stored=stored_as(config, description),
        encoder_weights=encoder_weights if tf.io.gfile.exists(encoder_weights) else None,
        folder=folder,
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
