"""A network in training, with its optimiser, and how the two are saved and restored."""

import math
import time

import keras
import numpy as np
import tensorflow as tf

from maskline.modules.config.schema import Config
from maskline.modules.errors import RunError
from maskline.modules.models.network import Weights, build_encoder, build_network, named_weights, set_weights
from maskline.modules.training.checkpoints import (
    Checkpoint,
    State,
    list_checkpoints,
    newest_checkpoint,
    part_of,
    read_frozen,
    write_checkpoint,
    write_frozen,
)
from maskline.modules.training.distribution.team import Team
from maskline.modules.training.job import Job
from maskline.modules.training.optimisers import Optimiser
from maskline.modules.training.setup.initial_weights import load_encoder, load_initial_weights


def seconds_between_saves(plan: Config, saving_takes: list[float]) -> float:
    """A short run saves more often than the interval, as far as that is cheap."""
    cheap = 50 * min(saving_takes, default=0)  # the quickest, since one save in a busy moment says nothing
    return min(plan.runtime.checkpoint_interval, max((plan.train.time_budget or math.inf) / 30, cheap))


class Learner:
    def __init__(self, job: Job, team: Team) -> None:
        self._job, self._team = job, team
        plan, data = job.plan, job.description
        keras.utils.set_random_seed(plan.seed)
        model = plan.model
        if not (team.accelerated or plan.runtime.xla):  # CPU kernels take only channels last; the result is the same
            model = model.model_copy(update={"compute_layout": "nhwc"})
        # An encoder that runs only once is no part of the network that is trained.
        self.encoder = build_encoder(model, data.channels, plan.runtime.precision) if plan.train.views else None
        with team.strategy.scope():
            shape = (model, data.channels, len(data.classes), plan.runtime.precision)
            self.network = build_network(*shape, coarse=True, encoded=bool(self.encoder))
            self.optimiser = Optimiser(self.network, plan.train)
        scale = (plan.runtime.loss_scale or 2.0**15) if plan.runtime.precision == "float16" else 1.0
        self.state = State(loss_scale=scale)
        self.chosen: Weights = {}  # what would be exported now
        self._saved_at, self._saving_takes = time.monotonic(), list[float]()

    def load_starting_weights(self) -> str | None:
        """For a run with no checkpoint. Returns a line for the user, if they chose the weights."""
        job = self._job
        self._load_encoder()
        if initial := job.plan.train.initial_weights:
            return load_initial_weights(self.network, initial, job.description.class_names)
        return None

    def _load_encoder(self) -> None:
        job = self._job
        if job.encoder_weights:
            load_encoder(self.encoder or self.network, job.encoder_weights, job.plan.model)
        elif self.encoder and job.plan.train.initial_weights:
            load_initial_weights(self.encoder, job.plan.train.initial_weights, job.description.class_names)
        if self.encoder and self._team.is_chief:
            write_frozen(job.path("checkpoints"), self.frozen)

    @property
    def frozen(self) -> Weights:
        """Those of `encoder`."""
        return {name: own.numpy() for name, own in named_weights(self.encoder).items()} if self.encoder else {}

    def weights(self) -> Weights:
        """Those that count: the moving average, if there is one."""
        prefix = "average" if self._job.plan.train.average_decay and self.state.step else "weights"
        return {name: variable.numpy() for name, variable in part_of(self.optimiser.variables, prefix).items()}

    def save(self) -> None:
        started = time.monotonic()
        if self._team.is_chief:
            arrays = {name: variable.numpy() for name, variable in self.optimiser.variables.items()}
            arrays |= {f"chosen/{name}": array for name, array in self.chosen.items()}
            # The next step's loss will show the damage, and the last sound checkpoint must still be there then.
            if all(np.isfinite(array).all() for array in arrays.values()):
                checkpoint = Checkpoint(self.state, arrays, self._job.description.class_names, self._job.card.network)
                write_checkpoint(self._job.path("checkpoints"), checkpoint, self._job.plan.runtime.checkpoints_kept)
        self._saved_at = time.monotonic()
        self._saving_takes.append(self._saved_at - started)

    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= seconds_between_saves(self._job.plan, self._saving_takes)

    def discard_newest_checkpoint(self) -> None:
        """Unless it is the only one."""
        if self._team.is_chief:
            for path in list_checkpoints(self._job.path("checkpoints"))[1:][-1:]:
                tf.io.gfile.remove(path)

    def restore(self) -> bool:
        """Every worker reads the newest checkpoint, if there is one."""
        self._team.meet()
        checkpoint = newest_checkpoint(self._job.path("checkpoints"))
        if checkpoint and self.encoder:
            if frozen := read_frozen(self._job.path("checkpoints")):
                set_weights(self.encoder, frozen)
            else:
                self._load_encoder()
        step = checkpoint.state.step if checkpoint else -1
        if self._team.add_up(np.array([step]))[0] != step * self._team.members:
            raise RunError(
                f"The workers see different checkpoints in {self._job.folder}.\n"
                "Put the workdir on storage that every worker can read, under the same path."
            )
        if checkpoint:
            for name, variable in self.optimiser.variables.items():
                variable.assign(checkpoint.arrays[name])
            self.state, self.chosen = checkpoint.state, checkpoint.part("chosen")
        return checkpoint is not None
