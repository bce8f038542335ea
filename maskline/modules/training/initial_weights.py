"""Starts a network from a served model or a checkpoint."""

import os
from pathlib import Path

import keras
import tensorflow as tf

from maskline.modules.cache import plain_path
from maskline.modules.errors import InputError
from maskline.modules.models.network import Weights, named_weights
from maskline.modules.serving.card import read_card
from maskline.modules.training.checkpoints import newest_checkpoint, read_checkpoint


def _read(path: str) -> tuple[Weights, list[str]]:
    """The weights, and the classes that their head predicts."""
    if os.path.exists(os.path.join(path, "saved_model.pb")):
        names = [item.name for item in read_card(Path(path)).classes]
        reader = tf.train.load_checkpoint(str(plain_path(Path(path)) / "variables" / "variables"))
        keys = [key for key in reader.get_variable_to_shape_map() if key.startswith("weights/")]
        return {key.split("/")[1]: reader.get_tensor(key) for key in keys}, names
    if os.path.isdir(path):
        checkpoint = newest_checkpoint(path) or newest_checkpoint(os.path.join(path, "checkpoints"))
    else:
        checkpoint = read_checkpoint(path)
    if checkpoint is None:
        raise InputError(f"train.initial_weights, {path}, holds no whole checkpoint or model.\nName one that does.")
    return checkpoint.current_weights, checkpoint.class_names


def load_initial_weights(network: keras.Model, path: str, class_names: list[str]) -> str:
    """The head is taken only if it predicts the same classes. Returns a line for the user."""
    weights, their_classes = _read(path)
    same_classes = their_classes == class_names
    for name, variable in named_weights(network).items():
        if name.startswith("head-") and not same_classes:
            continue
        if name not in weights or weights[name].squeeze().shape != variable.numpy().squeeze().shape:
            found = f"the shape {weights[name].shape}, not {tuple(variable.shape)}," if name in weights else "nothing"
            raise InputError(
                f"train.initial_weights, {path}, has {found} for {name}.\n"
                "Use the `model` settings and the channel count that it was trained with, or start from scratch."
            )
        variable.value.assign(weights[name].reshape(variable.shape))
    return f"Starting from {path}" + ("" if same_classes else ", with a new head, as its classes differ")
