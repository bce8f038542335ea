"""Starts a network from pretrained weights, a served model or a checkpoint."""

import os
import re
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from maskline.modules.config.model import ModelConfig
from maskline.modules.errors import InputError
from maskline.modules.exports.card import read_card
from maskline.modules.exports.saved_model import stored_weights
from maskline.modules.models.encoders import PREFIX, encoder_named
from maskline.modules.models.network import Weights, named_weights
from maskline.modules.models.pretrained import convert_weights
from maskline.modules.training.checkpoints import list_checkpoints, newest_checkpoint, read_checkpoint, read_frozen


def _read(path: str) -> tuple[Weights, list[str], dict[str, Any]]:
    """The weights, the classes that their head predicts, and the `model` settings that they fit."""
    if os.path.exists(os.path.join(path, "saved_model.pb")):
        card = read_card(Path(path))
        return stored_weights(Path(path)), [item.name for item in card.classes], card.network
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
    return _read(path)[2]


def load_encoder(network: keras.Model, path: str, config: ModelConfig) -> None:
    origin = str(config.encoder_weights)
    with tf.io.gfile.GFile(path, "rb") as file:
        weights = convert_weights(file.read(), encoder_named(config.encoder), network.input.shape[-1], origin)
    own = {name: variable for name, variable in named_weights(network).items() if name.startswith(PREFIX)}
    used = set(map(_part_of, own))
    # A deeper network has every weight of a shallower one, so those left over count too.
    for name in [*own, *sorted(name for name in weights if _part_of(name) in used)]:
        if name not in own or name not in weights or weights[name].shape != tuple(own[name].shape):
            raise InputError(
                f"{origin} doesn't hold the weights of {config.encoder}: they differ at {name.removeprefix(PREFIX)}.\n"
                "Set model.encoder to the network that they are for, or give model.encoder_weights another file."
            )
    for name, variable in own.items():
        variable.value.assign(weights[name])


def _part_of(name: str) -> str:
    """Up to its first number, such as encoder_layer2."""
    return re.sub(r"(?<=\d)\D.*", "", name)


def load_initial_weights(network: keras.Model, path: str, class_names: list[str]) -> str:
    """The head is taken only if it predicts the same classes. Returns a line for the user."""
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
