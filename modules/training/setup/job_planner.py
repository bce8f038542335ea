"""Plans a training job from the data's description and Transform's records, and finds its starting weights."""

import os
import re
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from maskline.modules import events
from maskline.modules.config.data import UNLABELLED
from maskline.modules.config.model import ModelConfig
from maskline.modules.config.schema import Config
from maskline.modules.config.user_code import import_functions
from maskline.modules.config.values import names_code
from maskline.modules.data.description import LEAST_GOOD_PARTS, Description
from maskline.modules.errors import InputError
from maskline.modules.exports.card import CARD_FILE, Card, Normalisation, read_card
from maskline.modules.exports.saved_model import stored_weights
from maskline.modules.models.encoders import PREFIX, encoder_named
from maskline.modules.models.network import Weights, named_weights, require_sound_network
from maskline.modules.models.pretrained import convert_weights
from maskline.modules.planning.anomalies import held_back_count, reserved_seconds, score_area
from maskline.modules.planning.fingerprint import fingerprint, weights_fingerprint
from maskline.modules.planning.latency import describe_speed
from maskline.modules.planning.plan import (
    PROTOTYPE_KEYS,
    SHAPE_KEYS,
    LiveNetwork,
    Situation,
    Workers,
    is_photographs,
    reasons,
)
from maskline.modules.planning.planner import epoch_size, make_plan, stored_as
from maskline.modules.planning.resolution import geometry_of
from maskline.modules.planning.teachers import LABELLING_SHARE, teacher_for
from maskline.modules.preprocessing.geometry import PADDING
from maskline.modules.releases import upgrades
from maskline.modules.releases.serving_folder import read_seen
from maskline.modules.tasks import task_of
from maskline.modules.training.checkpoints import list_checkpoints, newest_checkpoint, read_checkpoint, read_frozen
from maskline.modules.training.input import records
from maskline.modules.training.input.parts import parts_in, parts_to_hold_back
from maskline.modules.training.job import ANOMALY_FILE, ENCODER_FILE, TEACHER_LABELS_FILE, Job, Lesson, training_folder
from maskline.modules.training.setup.resources import live_to_follow, settle

_LAYER_KEYS = {"architecture", "normalisation", "upsampling", "activation"}


@dataclass(frozen=True)
class Places:
    train_files: tuple[str, ...]
    validation_files: tuple[str, ...]
    serving: str | None
    training: str
    export: str
    unlabelled_files: tuple[str, ...] = ()


def make_job(
    arguments: Any, is_chief: bool = True, listener: events.Listener = events.ignore, workers: Workers | None = None
) -> Job:
    """Plans the job for TFX's run_fn, whose `arguments` these are."""
    settings, description = arguments.custom_config, Description.model_validate(arguments.hyperparameters)
    train_files, unlabelled = training_files(arguments)
    folders = settings["serving"], settings["training"], arguments.serving_model_dir
    places = Places(train_files, records.list_files(arguments.eval_files), *folders, unlabelled)
    return plan_job(config_of(arguments), description, places, is_chief, listener, workers)


def training_files(arguments: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Gives the files of labelled records, and those of unlabelled ones."""
    files = records.list_files(arguments.train_files)
    unlabelled = tuple(file for file in files if Path(file).parent.name == f"Split-{UNLABELLED}")
    return tuple(file for file in files if file not in unlabelled), unlabelled


def config_of(arguments: Any) -> Config:
    """Gives the settings that the Trainer was sent. It has the `cloud` section only on a cluster."""
    sent = arguments.custom_config
    return Config.model_validate(sent["settings"] | {"cloud": sent.get("cloud", {})})


def plan_job(
    config: Config,
    description: Description,
    places: Places,
    is_chief: bool,
    listener: events.Listener,
    workers: Workers | None = None,
) -> Job:
    train_files = places.train_files
    stamp, count = fingerprint(description.digest, config), description.splits["train"]
    wants_foreground = config.train.input.images == "with_foreground" and task_of(description).is_supervised
    if wants_foreground and not (count := records.count_with_foreground(train_files)):
        raise InputError(
            "train.input.images is with_foreground, but every training mask holds only background.\n"
            "Add images with something marked in their masks, or use --set train.input.images=all."
        )
    of_weights = weights_fingerprint(description.digest, config)
    import_functions(config)
    if names_code(config.model.architecture):
        require_sound_network(
            config.model.architecture, description.channels, len(task_of(description).outputs(description))
        )
    live, initial = live_to_follow(places.serving), config.train.initial_weights
    if initial == "live":  # a first run has none, and starts as any other
        initial = str(live) if live and task_of(read_card(live)).is_supervised else None
    initial = initial if task_of(description).is_supervised else None
    config = config.with_settings({"train.initial_weights": initial})
    parts = [*parts_in(places.validation_files), *parts_in(train_files)] if description.is_inspection else []
    if not task_of(description).is_supervised:  # or the U-Net might be left with no image
        parts = [part for part in parts if part.group != parts[-1].group]
    learned = _pictures_learned_by(initial)
    if learned and len(parts_to_hold_back(parts, LEAST_GOOD_PARTS, learned)) < LEAST_GOOD_PARTS:
        parts, config = [], config.with_settings({"model.prototypes": 0})  # nothing is left to set a least score on

    unlabelled = description.unlabelled if places.unlabelled_files else 0
    inherited = network_of(initial) if initial else {}
    situation = Situation(description, count, workers=workers, inherited=inherited, taught=0 if workers else unlabelled)
    folder = str(training_folder(places.training, stamp))
    situation = settle(config, situation, live, Path(folder), is_chief, listener)
    draft = make_plan(config, situation)
    teacher = None
    if situation.taught:
        labels = os.path.join(folder, TEACHER_LABELS_FILE)
        teacher = _plan_teacher(config, draft.config, description, places, labels, listener)
    elif unlabelled:
        reason = "another program has started the workers" if workers else "no teacher would be much stronger"
        listener(events.warning(f"The unlabelled images are not used, since {reason}."))
    statistics = records.read_statistics(train_files)
    plan = draft.plan
    encoder_weights, anomaly_weights = (os.path.join(folder, name) for name in (ENCODER_FILE, ANOMALY_FILE))
    held_back = parts_to_hold_back(parts, held_back_count(plan, description), learned)
    card = Card.describing(
        description,
        geometry=geometry_of(plan.model),
        normalisation=_normalisation(plan, statistics, description),
        views=plan.train.views,
        network=plan.model.model_dump(include=SHAPE_KEYS | PROTOTYPE_KEYS | _LAYER_KEYS, exclude_none=True),
        padding=PADDING,
        held_back=tuple(part.picture for part in held_back),
        score_area=score_area(plan, description),
        fingerprint=stamp,
        weights_fingerprint=of_weights,
        # A model that starts from another knows all that the other has learned.
        trained_on_validation=plan.train.trains_on_validation
        or bool(plan.model.prototypes or (initial and _has_learned_validation(initial))),
    )
    if situation.live and (changes := _changes_since(situation.live, card)):
        listener(events.note(f"  The plan differs from the live model's in: {', '.join(changes)}."))
    return Job(
        plan=plan,
        reasons=reasons(draft),
        remarks=describe_speed(situation.speed, config, description.median_size) if situation.speed else (),
        description=description,
        card=card,
        statistics=statistics,
        train_files=train_files,
        validation_files=places.validation_files,
        train_records=count,
        epoch_size=epoch_size(plan, situation),
        stored=stored_as(config, description),
        encoder_weights=encoder_weights if os.path.exists(encoder_weights) else None,
        anomaly_weights=anomaly_weights if os.path.exists(anomaly_weights) else None,
        held_back=frozenset(part.key for part in held_back),
        reserved_seconds=reserved_seconds(plan, situation),
        teacher=teacher,
        folder=folder,
        export_folder=places.export,
        token=secrets.token_hex(4),
    )


def _plan_teacher(
    config: Config, student: Config, data: Description, places: Places, labels: str, listener: events.Listener
) -> Job:
    settings = teacher_for(config, student, data)
    teacher = plan_job(settings, data, replace(places, serving=None, unlabelled_files=()), True, listener)
    budget = student.train.time_budget
    lesson = Lesson(images=places.unlabelled_files, labels=labels, seconds=budget and LABELLING_SHARE * budget)
    text = f"  First a teacher, {teacher.plan.model.encoder}, learns from the labels, and labels the unlabelled images."
    listener(events.note(text))
    return teacher.model_copy(update={"lesson": lesson})


def _changes_since(live: LiveNetwork, card: Card) -> list[str]:
    ours, theirs = (model.network | {"resolution": model.geometry} for model in (card, live))
    keys = ("architecture", "encoder", "prototypes", "resolution")
    return [key for key in keys if (ours.get(key) or None) != (theirs.get(key) or None)]


def _pictures_learned_by(model: str | None) -> frozenset[str]:
    """Gives the pictures that a released model's U-Net may have learned from."""
    seen = read_seen(Path(model)) if model else frozenset()
    return seen.difference(read_card(Path(model)).held_back) if model and seen else seen


def _has_learned_validation(model: str) -> bool:
    return (Path(model) / CARD_FILE).exists() and read_card(Path(model)).trained_on_validation


def _normalisation(plan: Config, statistics: Normalisation, description: Description) -> Normalisation:
    if (kind := plan.model.input_normalisation) == "z_score":
        return _lasting(statistics, plan, description) if plan.train.views else statistics
    mean, deviation = 0.0, 1.0
    if kind != "none":
        low, high = np.iinfo(description.dtype).min, np.iinfo(description.dtype).max
        mean, deviation = (low, high - low) if kind == "zero_one" else ((low + high) / 2, (high - low) / 2)
    return Normalisation(mean=(mean,) * description.channels, deviation=(deviation,) * description.channels)


def _lasting(statistics: Normalisation, plan: Config, description: Description) -> Normalisation:
    """Picks a normalisation that won't move with each week's new images, since stored features hold only for one."""
    if is_photographs(description):
        encoder = encoder_named(plan.model.encoder)
        return Normalisation(mean=encoder.mean, deviation=encoder.deviation)
    deviation = 2 ** np.round(np.log2(statistics.deviation))
    return Normalisation(mean=tuple(np.round(statistics.mean / deviation) * deviation), deviation=tuple(deviation))


def _read(path: str) -> tuple[Weights, list[str], dict[str, Any]]:
    """Gives the weights, the classes that their head predicts, and the `model` settings that they fit."""
    if os.path.exists(os.path.join(path, "saved_model.pb")):
        card = read_card(Path(path))
        return stored_weights(Path(path)), list(card.outputs), card.network
    if os.path.isdir(path):
        folder = path if list_checkpoints(path) else os.path.join(path, "checkpoints")
        checkpoint = newest_checkpoint(folder)
    else:
        folder, checkpoint = os.path.dirname(path), read_checkpoint(path)
    if checkpoint is None:
        raise InputError(
            f"train.initial_weights is {path}, which holds no model and no undamaged checkpoint.\n"
            "Give `live`, a model's folder such as maskline-work/serving/1, or a checkpoint (step-NUMBER.npz)."
        )
    return read_frozen(folder) | checkpoint.current_weights, checkpoint.class_names, checkpoint.network


def network_of(path: str) -> dict[str, Any]:
    return upgrades.completed_network(_read(path)[2])


def load_encoder(network: keras.Model, content: bytes, config: ModelConfig) -> None:
    origin = str(config.encoder_weights)
    weights = convert_weights(content, encoder_named(config.encoder), network.input.shape[-1], origin)
    of_encoder = {name: variable for name, variable in named_weights(network).items() if name.startswith(PREFIX)}
    used = set(map(_part_of, of_encoder))
    # A deeper network has every weight of a shallower one, so those left over count too.
    for name in [*of_encoder, *sorted(name for name in weights if _part_of(name) in used)]:
        if name not in of_encoder or name not in weights or weights[name].shape != tuple(of_encoder[name].shape):
            raise InputError(
                f"{origin} doesn't hold the weights of {config.encoder}: they differ at {name.removeprefix(PREFIX)}.\n"
                "Set model.encoder to the network that they are for, or give model.encoder_weights another file."
            )
    for name, variable in of_encoder.items():
        variable.value.assign(weights[name])


def _part_of(name: str) -> str:
    """Cuts a weight's name after its first number, as in encoder_layer2."""
    return re.sub(r"(?<=\d)\D.*", "", name)


def load_initial_weights(network: keras.Model, path: str, class_names: list[str]) -> str:
    """Loads another model's weights; its head only if it predicts the same classes. Returns a line for the user."""
    weights, their_classes, _ = _read(path)
    same_classes = their_classes == class_names
    for name, variable in named_weights(network).items():
        if name.startswith("head-") and not same_classes:
            continue
        if name not in weights or weights[name].squeeze().shape != variable.numpy().squeeze().shape:
            found = f"the shape {weights[name].shape}" if name in weights else "no weights"
            raise InputError(
                f"train.initial_weights is {path}, which is another kind of network than this run's: "
                f"it has {found} for {name}, where this run needs the shape {tuple(variable.shape)}.\n"
                "Use the `model` settings and the number of image channels that it was trained with, "
                "or leave train.initial_weights out."
            )
        variable.value.assign(weights[name].reshape(variable.shape))
    note = f"Starting from {path}"
    return note if same_classes else f"{note}. It was trained on other classes, so its last layer is learned anew"
