"""What a plan takes from the machine and the network. It is found once for each fingerprint and then kept, so that
a resumed run, and every replica of a cluster, makes the same plan."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.schema import Config
from maskline.modules.data.description import Stored
from maskline.modules.errors import RunError
from maskline.modules.events import Listener
from maskline.modules.exports.card import read_card
from maskline.modules.inference.latency import milliseconds_of_stored
from maskline.modules.models.pretrained import RANDOM, UnavailableError, fetch_weights
from maskline.modules.planning.encoders import USUAL
from maskline.modules.planning.latency import choose_speed
from maskline.modules.planning.machine import Machine, measure_machine
from maskline.modules.planning.planner import is_timed, make_plan
from maskline.modules.planning.situation import LiveNetwork, Situation, Speed
from maskline.modules.training.checkpoints import write_whole
from maskline.modules.training.setup.downloads import read_downloads, retry_downloads, training_folder, write_downloads
from maskline.modules.training.setup.latency import Stopwatch

ENCODER_FILE = "encoder.safetensors"
_FILE = "circumstances.json"
_SECONDS_FOR_THE_CHIEF = 1800


class Resources(Stored):
    machine: Machine | None
    live: LiveNetwork | None = None
    speed: Speed | None = None

    def added_to(self, situation: Situation) -> Situation:
        return replace(situation, machine=self.machine, live=self.live, speed=self.speed)


def settle(
    config: Config,
    situation: Situation,
    live: Path | None,
    training: str,
    wanted: str,
    attempt: str | None,
    is_chief: bool,
    listener: Listener,
) -> tuple[Situation, str]:
    """Also gives the model's fingerprint, which is `wanted` unless a download has failed.

    `attempt` is the same for all replicas of one Trainer, and new in the next run. With one, the chief tries failed
    downloads again, and the others wait for the outcome. Without, whoever started the run has tried them.
    """
    if is_chief:
        if attempt:
            retry_downloads(training, wanted, listener, attempt)
        _find(config, situation, live, training, wanted, attempt, listener)
    deadline = time.monotonic() + _SECONDS_FOR_THE_CHIEF
    while True:
        downloads = read_downloads(training, wanted)
        path = training_folder(training, downloads.fingerprint(wanted)) / _FILE
        if path.exists() and (is_chief or not downloads.failures or downloads.attempt == attempt):
            break
        if time.monotonic() > deadline:
            raise RunError(
                f"This worker waited for the first worker's plan, but none appeared in {training}.\n"
                "Put that folder on storage that all workers share, and check that the first worker has started."
            )
        time.sleep(0.5)
    situation = Resources.model_validate_json(path.read_bytes()).added_to(situation)
    situation = replace(situation, unavailable=tuple(downloads.failures))
    if downloads.failures:
        text = _warning(downloads.failures, make_plan(config, situation).config.model)
        listener({"kind": "note", "text": text, "style": "yellow"})
    return situation, downloads.fingerprint(wanted)


def _warning(failures: dict[str, str], model: ModelConfig) -> str:
    encoder, cause = next(iter(failures.items()))
    outcome = f"uses {model.encoder} instead" if model.has_encoder else "trains from scratch and will be weaker"
    return (
        f"Warning: the pretrained weights of {encoder} could not be downloaded ({cause}). So this model {outcome}. "
        "Each later run tries the download again, and trains a new model once it works."
    )


def _measure(config: Config, situation: Situation, machine: Machine | None, live: Path | None) -> Resources:
    card = read_card(live) if live else None
    network = LiveNetwork(network=card.network, geometry=card.geometry, views=card.views) if card else None
    time_live = partial(milliseconds_of_stored, live, situation.data.median_size) if live else None
    speed = choose_speed(
        config, replace(situation, machine=machine, live=network), Stopwatch(situation.data), time_live
    )
    return Resources(machine=machine, live=network, speed=speed)


def _find(
    config: Config,
    situation: Situation,
    live: Path | None,
    training: str,
    wanted: str,
    attempt: str | None,
    listener: Listener,
) -> None:
    """Unless it is known. Also puts the encoder's weights where workers on other hosts can read them."""
    downloads, machine = read_downloads(training, wanted), None
    while not (path := training_folder(training, downloads.fingerprint(wanted)) / _FILE).exists():
        machine = machine or (measure_machine(config.runtime, situation.workers) if is_timed(config) else None)
        situation = replace(situation, unavailable=tuple(downloads.failures))
        resources = _measure(config, situation, machine, live)
        plan = make_plan(config, resources.added_to(situation)).config
        source = plan.model.encoder_weights
        try:
            if source and source != RANDOM and not plan.train.initial_weights:
                write_whole(str(path.with_name(ENCODER_FILE)), fetch_weights(source, listener).read_bytes())
            write_whole(str(path), resources.model_dump_json().encode())
        except UnavailableError as error:
            if config.model.has_encoder or config.model.encoder_weights:
                raise
            if plan.model.encoder == USUAL and config.model.asks_for_encoder:
                raise
            failures = downloads.failures | {str(plan.model.encoder): error.cause}
            downloads = downloads.model_copy(update={"failures": failures, "attempt": attempt})
            write_downloads(training, wanted, downloads)
