"""The one training step: what each replica computes, and how a strategy runs that."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from maskline.modules.models.folding import fold_frozen
from maskline.modules.training.distribution.team import Team
from maskline.modules.training.job import Job
from maskline.modules.training.learner import Learner
from maskline.modules.training.losses import make_loss
from maskline.modules.training.optimisers import Optimiser

# (images, masks, rate, step, loss scale) -> [loss, 1 if the weights were updated]
ReplicaStep = Callable[..., tf.Tensor]
# (batches, a rate for each step, steps so far, loss scale) -> the mean loss, whether float16 overflowed,
# and the seconds spent waiting for input
StepRunner = Callable[[Any, list[float], int, float], tuple[float, bool, float]]


def _all_finite(gradients: list[tf.Tensor]) -> tf.Tensor:
    return tf.math.is_finite(tf.add_n([tf.reduce_sum(gradient) for gradient in gradients]))


def _replica_step(network: keras.Model, optimiser: Optimiser, job: Job) -> ReplicaStep:
    loss_of = make_loss(job.plan.train, job.description, job.plan.model.output_stride or 1)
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


def step_runner(job: Job, team: Team, learner: Learner) -> StepRunner:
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
                team.coordinator.schedule(one_step, (batches, own))
                for own in scalars
                for _ in range(team.share.workers)
            ]
            team.coordinator.join()
            results = team.coordinator.fetch(pending)
        else:
            results = [one_step(batches, own) for own in scalars]
        loss, updated, waited = np.mean(results, axis=0)
        return float(loss), bool(updated < 1), float(waited) * len(rates)

    return run
