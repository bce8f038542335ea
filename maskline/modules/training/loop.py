"""The training loop."""

import math
import time

import keras
import numpy as np
import tensorflow as tf

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.data.labels import IGNORE
from maskline.modules.evaluation.confusion import count_confusion, score

VALIDATIONS = 5


def _loss(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """Cross-entropy plus Dice. An ignored pixel's one-hot row is all zeros."""
    truth = tf.one_hot(masks, logits.shape[-1])  # [batch, height, width, classes]
    kept = tf.cast(masks != IGNORE, tf.float32)[..., None]
    log_probabilities = tf.nn.log_softmax(logits)
    cross_entropy = -tf.reduce_sum(truth * log_probabilities) / tf.maximum(tf.reduce_sum(kept), 1)
    probabilities = tf.exp(log_probabilities) * kept
    overlap, total = (tf.reduce_sum(x, [0, 1, 2]) for x in (probabilities * truth, probabilities + truth))
    return cross_entropy + 1 - tf.reduce_mean((2 * overlap + 1) / (total + 1))


def train(
    strategy: tf.distribute.Strategy,
    network: keras.Model,
    batches: tf.data.Dataset,
    validation: tf.data.Dataset,
    plan: Config,
    class_names: list[str],
) -> list[np.ndarray]:
    """Returns the weights that scored best on `validation`."""
    with strategy.scope():
        optimizer = keras.optimizers.AdamW(weight_decay=1e-2)
        optimizer.build(network.trainable_variables)

    def replica_step(images: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = _loss(network(images, training=True), masks)
        optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)
        return loss

    @tf.function(autograph=False)
    def train_step(iterator: tf.distribute.DistributedIterator) -> tf.Tensor:
        return strategy.reduce("mean", strategy.run(replica_step, next(iterator)), axis=None)

    predict = tf.function(lambda images: tf.argmax(network(images), -1), autograph=False, reduce_retracing=True)
    iterator = iter(strategy.experimental_distribute_dataset(batches))
    steps, budget = plan.train.steps or math.inf, plan.train.time_budget or math.inf
    step, done, checks, started, best, weights = 0, 0.0, 0, None, -1.0, network.get_weights()
    while done < 1:
        factor = min(1, 0.02 + 20 * done) * (1 + math.cos(math.pi * done)) / 2
        optimizer.learning_rate.assign((plan.train.learning_rate or 0) * factor)
        loss = float(train_step(iterator))
        started, step = started or time.monotonic(), step + 1
        seconds = time.monotonic() - started
        done = min(1, max(step / steps, seconds / budget))
        if done >= (checks + 1) / VALIDATIONS:
            checks = int(done * VALIDATIONS)
            counts = (count_confusion(m.numpy(), predict(i).numpy(), len(class_names)) for i, m in validation)
            miou = score(np.sum(list(counts), axis=0), class_names)["miou"] or 0
            if miou >= best:
                best, weights = miou, network.get_weights()
        note = f"step {step}, loss {loss:.3f}" + (f", validation mIoU {best:.3f}" if checks else "")
        events.emit("training", done=done, left=seconds * (1 - done) / done if done else None, note=note)
    return weights
