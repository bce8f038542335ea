"""A network in training: its optimiser, its one training step, and how it is saved and restored."""

import math
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from maskline.modules.config.schema import Config
from maskline.modules.errors import RunError
from maskline.modules.models.folding import fold_frozen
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
from maskline.modules.training.distribution.strategies import Team
from maskline.modules.training.job import Job
from maskline.modules.training.optimisers import Optimiser
from maskline.modules.training.setup.job_planner import load_encoder, load_initial_weights

# (images, masks, rate, step, loss scale) -> [loss, 1 if the weights were updated]
ReplicaStep = Callable[..., tf.Tensor]
# (batches, a rate for each step, steps so far, loss scale) -> the mean loss, whether float16 overflowed,
# and the seconds spent waiting for input
StepRunner = Callable[[Any, list[float], int, float], tuple[float, bool, float]]


def seconds_between_saves(plan: Config, saving_takes: list[float]) -> float:
    """Says how often to save. A short run saves more often than the interval, as far as that is cheap."""
    cheap = 50 * min(saving_takes, default=0)  # the quickest, since one save in a busy moment says nothing
    return min(plan.runtime.checkpoint_interval, max((plan.train.time_budget or math.inf) / 30, cheap))


class Learner:
    def __init__(self, job: Job, team: Team, with_checkpoints: bool = True) -> None:
        self.job, self.team, self._writes_checkpoints = job, team, with_checkpoints and team.is_chief
        plan, data = job.plan, job.description
        keras.utils.set_random_seed(plan.seed)
        model = plan.model
        if not (team.accelerated or plan.runtime.xla):  # CPU kernels take only channels last; the result is the same
            model = model.model_copy(update={"compute_layout": "nhwc"})
        # An encoder that runs only once is no part of the network that is trained.
        self.encoder = build_encoder(model, data.channels, plan.runtime.precision) if plan.train.views else None
        with team.strategy.scope():
            shape = (model, data.channels, len(job.task.outputs(data)), plan.runtime.precision)
            self.network = build_network(*shape, coarse=True, encoded=bool(self.encoder))
            self.optimiser = Optimiser(self.network, plan.train)
        scale = (plan.runtime.loss_scale or 2.0**15) if plan.runtime.precision == "float16" else 1.0
        self.state = State(loss_scale=scale)
        self.chosen: Weights = {}  # what would be exported now
        self._saved_at, self._saving_takes = time.monotonic(), list[float]()

    def load_starting_weights(self) -> str | None:
        """Loads the weights for a run with no checkpoint. Returns a line for the user, if they chose the weights."""
        job = self.job
        self._load_encoder()
        if initial := job.plan.train.initial_weights:
            return load_initial_weights(self.network, initial, list(job.card.outputs))
        return None

    def _load_encoder(self) -> None:
        job = self.job
        if job.encoder_weights:
            load_encoder(self.encoder or self.network, Path(job.encoder_weights).read_bytes(), job.plan.model)
        elif self.encoder and job.plan.train.initial_weights:
            load_initial_weights(self.encoder, job.plan.train.initial_weights, list(job.card.outputs))
        if self.encoder and self.team.is_chief:
            write_frozen(job.path("checkpoints"), self.frozen)

    @property
    def frozen(self) -> Weights:
        """Those of `encoder`."""
        return {name: weight.numpy() for name, weight in named_weights(self.encoder).items()} if self.encoder else {}

    @cached_property
    def run_steps(self) -> "StepRunner":
        """Traced once, however often the learner starts again."""
        return _step_runner(self.job, self.team, self)

    def weights(self) -> Weights:
        """Gives the weights that count: the moving average, if there is one."""
        prefix = "average" if self.job.plan.train.average_decay and self.state.step else "weights"
        return {name: variable.numpy() for name, variable in part_of(self.optimiser.variables, prefix).items()}

    def save(self) -> None:
        started = time.monotonic()
        if self._writes_checkpoints:
            arrays = {name: variable.numpy() for name, variable in self.optimiser.variables.items()}
            arrays |= {f"chosen/{name}": array for name, array in self.chosen.items()}
            # The next step's loss will show the damage, and the last sound checkpoint must still be there then.
            if all(np.isfinite(array).all() for array in arrays.values()):
                checkpoint = Checkpoint(self.state, arrays, list(self.job.card.outputs), self.job.card.network)
                write_checkpoint(self.job.path("checkpoints"), checkpoint, self.job.plan.runtime.checkpoints_kept)
        self._saved_at = time.monotonic()
        self._saving_takes.append(self._saved_at - started)

    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= seconds_between_saves(self.job.plan, self._saving_takes)

    def discard_newest_checkpoint(self) -> None:
        """Deletes the newest checkpoint, unless it is the only one."""
        if self.team.is_chief:
            for path in list_checkpoints(self.job.path("checkpoints"))[1:][-1:]:
                Path(path).unlink()

    def restore(self) -> bool:
        """Reads the newest checkpoint on every worker, and says whether there was one."""
        self.team.barrier()
        checkpoint = newest_checkpoint(self.job.path("checkpoints"))
        if checkpoint and self.encoder:
            if frozen := read_frozen(self.job.path("checkpoints")):
                set_weights(self.encoder, frozen)
            else:
                self._load_encoder()
        step = checkpoint.state.step if checkpoint else -1
        if self.team.add_up(np.array([step]))[0] != step * self.team.members:
            raise RunError(
                f"The workers see different checkpoints in {self.job.folder}.\n"
                "Put the workdir on storage that every worker can read, under the same path."
            )
        if checkpoint:
            for name, variable in self.optimiser.variables.items():
                variable.assign(checkpoint.arrays[name])
            self.state, self.chosen = checkpoint.state, checkpoint.part("chosen")
        return checkpoint is not None


def _all_finite(gradients: list[tf.Tensor]) -> tf.Tensor:
    return tf.math.is_finite(tf.add_n([tf.reduce_sum(gradient) for gradient in gradients]))


def _replica_step(network: keras.Model, optimiser: Optimiser, job: Job) -> ReplicaStep:
    loss_of = job.task.loss(job.plan.train, job.description, job.plan.model.stride)
    runtime, network = job.plan.runtime, fold_frozen(network)

    def step(images: tf.Tensor, masks: tf.Tensor, rate: tf.Tensor, number: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(network(images, training=True), masks)
            scaled_loss = loss * scale
        gradients = tape.gradient(scaled_loss, list(optimiser.trainable.values()))
        replica = tf.distribute.get_replica_context()
        if replica.num_replicas_in_sync > 1:
            packing = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=runtime.pack_bytes)
            gradients = replica.all_reduce("sum", gradients, packing)

        if runtime.precision != "float16":
            optimiser.apply(gradients, rate, number)
            # ReLU turns NaN into 0, so a sound loss can hide gradients that have ruined the weights.
            return tf.stack([tf.where(_all_finite(gradients), loss, math.nan), 1.0])
        # The scale keeps small gradients from vanishing in float16. Where it overflows, the step is skipped.
        gradients = [gradient / scale for gradient in gradients]
        finite = _all_finite(gradients)
        tf.cond(finite, lambda: optimiser.apply(gradients, rate, number), lambda: None)
        return tf.stack([loss, tf.cast(finite, tf.float32)])

    return step


def _step_runner(job: Job, team: Team, learner: Learner) -> StepRunner:
    """Runs the step on all of the team's devices."""
    replica_step = _replica_step(learner.network, learner.optimiser, job)
    if job.plan.runtime.xla and team.replicas == 1:
        replica_step = tf.function(replica_step, jit_compile=True, autograph=False)
    elif job.plan.runtime.xla:  # exchanges between replicas can't be compiled, so XLA takes what lies between
        tf.config.optimizer.set_jit("autoclustering")

    def after(waited: tf.Tensor, images: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([waited]):  # or the clock may be read only once the step is over
            images = tf.nest.map_structure(tf.identity, images)
        return replica_step(images, *others)

    @tf.function(autograph=False)
    def one_step(batches: Any, scalars: tf.Tensor) -> tf.Tensor:
        asked = team.clock()
        with tf.control_dependencies([asked]):
            batch = next(batches)
        with tf.control_dependencies(tf.nest.flatten(team.strategy.experimental_local_results(batch))):
            waited = tf.cast(team.clock() - asked, tf.float32)
        results = team.strategy.run(after, (waited, *batch, *tf.unstack(scalars)))
        # The results are the same on every replica.
        return tf.concat([team.strategy.experimental_local_results(results)[0], [waited]], 0)

    def run(batches: Any, rates: list[float], step: int, scale: float) -> tuple[float, bool, float]:
        scalars = [tf.constant([rate, step + ahead + 1, scale], tf.float32) for ahead, rate in enumerate(rates)]
        if team.coordinator:  # a step is then one update for each worker, from its share of the batch
            pending = [
                team.coordinator.schedule(one_step, (batches, scalar))
                for scalar in scalars
                for _ in range(team.share.workers)
            ]
            team.coordinator.join()
            results = team.coordinator.fetch(pending)
        else:
            results = [one_step(batches, scalar) for scalar in scalars]
        loss, updated, waited = np.mean(results, axis=0)
        return float(loss), bool(updated < 1), float(waited) * len(rates)

    return run
