"""What a plan takes from the machine and the network. It is found once for each fingerprint and then kept, so that
a resumed run, and every replica of a cluster, makes the same plan."""

import os
import time
from dataclasses import replace

import tensorflow as tf

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Stored
from maskline.modules.errors import RunError
from maskline.modules.events import Listener
from maskline.modules.models.pretrained import RANDOM, UnavailableError, fetch_weights
from maskline.modules.planning.machine import Machine, measure_machine
from maskline.modules.planning.planner import Situation, is_timed, make_plan
from maskline.modules.training.checkpoints import write_whole

ENCODER_FILE = "encoder.safetensors"
_FILE = "circumstances.json"
_SECONDS_FOR_THE_CHIEF = 1800


class Circumstances(Stored):
    machine: Machine | None
    unavailable: tuple[str, ...]


def settle(config: Config, situation: Situation, folder: str, is_chief: bool, listener: Listener) -> Situation:
    path = os.path.join(folder, _FILE)
    if is_chief and not tf.io.gfile.exists(path):
        write_whole(path, _find(config, situation, folder, listener).model_dump_json().encode())
    deadline = time.monotonic() + _SECONDS_FOR_THE_CHIEF
    while not tf.io.gfile.exists(path):
        if time.monotonic() > deadline:
            raise RunError(f"The chief wrote no plan to {folder}. All workers must share that folder.")
        time.sleep(0.5)
    with tf.io.gfile.GFile(path, "rb") as file:
        found = Circumstances.model_validate_json(file.read())
    situation = replace(situation, machine=found.machine, unavailable=found.unavailable)
    if "resnet18" in found.unavailable:
        text = (
            "Warning: the pretrained encoder could not be downloaded, so this model trains from scratch and will be "
            "weaker. Once online, run again with --set model.encoder=resnet18"
        )
        listener({"kind": "note", "text": text, "style": "yellow"})
    return situation


def _find(config: Config, situation: Situation, folder: str, listener: Listener) -> Circumstances:
    """Also puts the encoder's weights where workers on other hosts can read them."""
    machine = measure_machine(config.runtime) if is_timed(config) else None
    unavailable: tuple[str, ...] = ()
    while True:
        plan = make_plan(config, replace(situation, machine=machine, unavailable=unavailable)).config
        source = plan.model.encoder_weights
        try:
            if source and source != RANDOM and not plan.train.initial_weights:
                write_whole(os.path.join(folder, ENCODER_FILE), fetch_weights(source, listener).read_bytes())
            return Circumstances(machine=machine, unavailable=unavailable)
        except UnavailableError:
            if config.model.has_encoder or config.model.encoder_weights:
                raise
            if plan.model.encoder == "resnet18" and config.model.asks_for_encoder:
                raise
            unavailable = (*unavailable, str(plan.model.encoder))
