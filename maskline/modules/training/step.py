"""The one training step, as each replica runs it."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from maskline.modules.models.folding import fold_frozen
from maskline.modules.training.job import Job
from maskline.modules.training.losses import make_loss
from maskline.modules.training.optimisers import Optimiser

# (images, masks, rate, step, loss scale) -> [loss, 1 if the weights were updated]
ReplicaStep = Callable[..., tf.Tensor]


def _all_finite(gradients: list[tf.Tensor]) -> tf.Tensor:
    return tf.math.is_finite(tf.add_n([tf.reduce_sum(gradient) for gradient in gradients]))


def make_step(network: keras.Model, optimiser: Optimiser, job: Job) -> ReplicaStep:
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
