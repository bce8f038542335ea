"""Checkpoints: one zip of arrays each, renamed into place when whole, and checksummed when read."""

import io
import json
import logging
import os
import zipfile
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from maskline.modules.training.state import State

CHECKPOINT_FORMAT = 1
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    state: State
    arrays: Arrays  # weights/NAME, average/NAME, chosen/NAME, and the optimiser's slots
    class_names: list[str]
    network: dict[str, Any]  # the `model` settings that the weights fit

    def part(self, prefix: str) -> Arrays:
        return part_of(self.arrays, prefix)

    @property
    def current_weights(self) -> Arrays:
        return self.part("average") or self.part("weights")


def part_of(arrays: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}


def list_checkpoints(folder: str) -> list[str]:
    """Oldest first."""
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    return [os.path.join(folder, name) for name in sorted(names) if name.startswith("step-") and name.endswith(".npz")]


def write_checkpoint(folder: str, checkpoint: Checkpoint, kept: int) -> None:
    about = {"format_version": CHECKPOINT_FORMAT, "state": asdict(checkpoint.state), "classes": checkpoint.class_names}
    about["network"] = checkpoint.network
    content = io.BytesIO()
    np.savez(content, about=np.array(json.dumps(about)), **checkpoint.arrays)  # type: ignore[arg-type]
    path = os.path.join(folder, f"step-{checkpoint.state.step:09}.npz")
    write_whole(path, content.getvalue())
    earlier = [other for other in list_checkpoints(folder) if other <= path]
    for other in earlier[:-kept]:
        tf.io.gfile.remove(other)


def write_whole(path: str, content: bytes) -> None:
    partial = os.path.join(os.path.dirname(path), ".partial")
    tf.io.gfile.makedirs(os.path.dirname(path))
    with tf.io.gfile.GFile(partial, "wb") as file:
        file.write(content)
    tf.io.gfile.rename(partial, path, overwrite=True)


def read_checkpoint(path: str) -> Checkpoint | None:
    """None if the file is damaged or gone."""
    try:
        with tf.io.gfile.GFile(path, "rb") as file, np.load(io.BytesIO(file.read())) as archive:
            arrays = dict(archive)
        about = json.loads(str(arrays.pop("about")))
        return Checkpoint(State(**about["state"]), arrays, about["classes"], about.get("network", {}))
    except (tf.errors.NotFoundError, zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError):
        logging.warning("%s is damaged or incomplete, so this checkpoint is not used.", path)
        return None


def newest_checkpoint(folder: str) -> Checkpoint | None:
    return next(filter(None, map(read_checkpoint, reversed(list_checkpoints(folder)))), None)
