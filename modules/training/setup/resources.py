"""What a plan takes from the machine and the network. It is found once for each fingerprint and then kept, so that
a resumed run, and every replica of a cluster, makes the same plan."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description, Stored
from maskline.modules.errors import RunError
from maskline.modules.events import Listener
from maskline.modules.exports.card import read_card
from maskline.modules.files import write_atomically
from maskline.modules.models.encoders import ANOMALY_ENCODER, encoder_named
from maskline.modules.models.pretrained import RANDOM, fetch_encoder, fetch_weights, require_one_of
from maskline.modules.planning.encoders import possible_weights
from maskline.modules.planning.fingerprint import fingerprint
from maskline.modules.planning.latency import with_speed
from maskline.modules.planning.plan import LiveNetwork, Machine, Situation, Speed, measure_machine
from maskline.modules.planning.planner import is_timed, make_plan
from maskline.modules.releases import upgrades
from maskline.modules.releases.serving_folder import live_version
from maskline.modules.tasks import task_of
from maskline.modules.training.job import ANOMALY_FILE, ENCODER_FILE, MEASUREMENTS_FILE, training_folder

_SECONDS_FOR_THE_CHIEF = 1800


class Measurements(Stored):
    machine: Machine | None
    live: LiveNetwork | None = None
    speed: Speed | None = None
    taught: int = 0

    def added_to(self, situation: Situation) -> Situation:
        return replace(situation, machine=self.machine, live=self.live, speed=self.speed, taught=self.taught)


def live_to_follow(serving: str | Path | None) -> Path | None:
    """Gives the live model, whose latency a plan keeps to and whose weights `train.initial_weights=live` takes."""
    if not (serving and (version := live_version(Path(serving)))):
        return None
    live = Path(serving, str(version))
    return None if upgrades.is_substitute(read_card(live)) else live  # nobody chose that network


def require_weights(
    config: Config, data: Description, serving: Path | None, training: Path, listener: Listener
) -> None:
    """Raises InputError now if the plan could get no pretrained weights, and not a minute later in the Trainer."""
    live, initial = live_to_follow(serving), config.train.initial_weights
    is_planned = (training_folder(training, fingerprint(data.digest, config)) / MEASUREMENTS_FILE).exists()
    if not is_planned and not task_of(data).is_supervised:
        _anomaly_weights(data, listener)
    elif not (is_planned or (live if initial == "live" else initial)):
        situation = Situation(data, data.splits["train"], live=_network_of(live))
        require_one_of(possible_weights(config, situation), listener)


def settle(
    config: Config, situation: Situation, live: Path | None, folder: Path, is_chief: bool, listener: Listener
) -> Situation:
    """Adds the resources to the situation. The chief finds them, and the other replicas wait for that."""
    path, deadline = folder / MEASUREMENTS_FILE, time.monotonic() + _SECONDS_FOR_THE_CHIEF
    if is_chief and not path.exists():
        _find(config, situation, live, folder, listener)
    while not path.exists():
        if time.monotonic() > deadline:
            raise RunError(
                f"This worker waited for the first worker's plan, but none appeared in {folder.parent}.\n"
                "Put that folder on storage that all workers share, and check that the first worker has started."
            )
        time.sleep(0.5)
    return Measurements.model_validate_json(path.read_bytes()).added_to(situation)


def _network_of(live: Path | None) -> LiveNetwork | None:
    card = read_card(live) if live else None
    return LiveNetwork(network=card.network, geometry=card.geometry, views=card.views) if card else None


def _anomaly_weights(data: Description, listener: Listener) -> Path:
    without = "Or do without the prototypes of good parts, which catches fewer defects: --set model.prototypes=0"
    return fetch_weights(encoder_named(ANOMALY_ENCODER).weights, listener, [without] * task_of(data).is_supervised)


def _find(config: Config, situation: Situation, live: Path | None, folder: Path, listener: Listener) -> None:
    """Stores the resources, and puts the encoder's weights where workers on other hosts can read them."""
    # Only now, since `require_weights` runs in processes that have no TensorFlow.
    from maskline.modules.inference.latency import milliseconds_of_stored
    from maskline.modules.training.setup.latency import Stopwatch

    machine = measure_machine(config.runtime, situation.workers) if is_timed(config) else None
    situation = replace(situation, machine=machine, live=_network_of(live))
    time_live = partial(milliseconds_of_stored, live, situation.data.median_size) if live else None
    situation = with_speed(config, situation, Stopwatch(situation.data), time_live)
    resources = Measurements(machine=machine, live=situation.live, speed=situation.speed, taught=situation.taught)
    plan = make_plan(config, situation).config
    source = plan.model.encoder_weights
    if source and source != RANDOM and not plan.train.initial_weights:
        write_atomically(folder / ENCODER_FILE, fetch_encoder(plan.model, listener))
    if plan.model.prototypes:
        write_atomically(folder / ANOMALY_FILE, _anomaly_weights(situation.data, listener).read_bytes())
    write_atomically(folder / MEASUREMENTS_FILE, resources.model_dump_json())
