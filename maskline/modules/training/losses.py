"""Losses of the global batch. Each is a function of sums over pixels, and `total` adds those over the replicas."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from maskline.modules.config.train import TrainConfig

ADAPTIVE_SWITCH = 0.3
_PIXELS = (0, 1, 2)


def total(own: tf.Tensor) -> tf.Tensor:
    """The sum over all replicas, with the gradient of this replica's part alone; gradients are summed later."""
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return own
    return own + tf.stop_gradient(replica.all_reduce("sum", tf.stop_gradient(own)) - own)


@dataclass(frozen=True)
class Batch:
    truth: tf.Tensor  # [batch, height, width, classes] one-hot; all zeros where ignored
    log_probabilities: tf.Tensor
    probabilities: tf.Tensor  # zeros where ignored
    class_weights: tf.Tensor  # [classes]
    counted: tf.Tensor  # [classes], 1 for those that overlap losses count
    config: TrainConfig


def _weighted_mean(batch: Batch, costs: tf.Tensor) -> tf.Tensor:
    sums = tf.stack([tf.reduce_sum(batch.truth * costs, _PIXELS), tf.reduce_sum(batch.truth, _PIXELS)])
    cost, weight = tf.unstack(total(tf.reduce_sum(sums * batch.class_weights, axis=1)))
    return tf.math.divide_no_nan(cost, weight)


def _overlap_loss(batch: Batch, predicted: tf.Tensor, miss_weight: float = 0.5) -> tf.Tensor:
    """One minus Tversky's index, smoothed by one pixel. At a weight of a half it is Dice's."""
    parts = (batch.probabilities * batch.truth, predicted, batch.truth)
    overlap, found, true = tf.unstack(total(tf.stack([tf.reduce_sum(part, _PIXELS) for part in parts])))
    index = (2 * overlap + 1) / (2 * (1 - miss_weight) * found + 2 * miss_weight * true + 1)  # [classes]
    return 1 - tf.reduce_sum(index * batch.counted) / tf.reduce_sum(batch.counted)


def cross_entropy(batch: Batch) -> tf.Tensor:
    return _weighted_mean(batch, -batch.log_probabilities)


def focal(batch: Batch) -> tf.Tensor:
    doubt = tf.maximum(1 - batch.probabilities, 1e-7)  # a power below 1 has no gradient at 0
    return _weighted_mean(batch, -(doubt**batch.config.focal_gamma) * batch.log_probabilities)


def dice(batch: Batch) -> tf.Tensor:
    return _overlap_loss(batch, batch.probabilities)


def squared_dice(batch: Batch) -> tf.Tensor:
    return _overlap_loss(batch, batch.probabilities**2)


def tversky(batch: Batch) -> tf.Tensor:
    return _overlap_loss(batch, batch.probabilities, batch.config.tversky_beta)


def l2(batch: Batch) -> tf.Tensor:
    return total(tf.reduce_sum(tf.square(batch.probabilities - batch.truth) * batch.counted)) / 2


def adaptive(batch: Batch) -> tf.Tensor:
    """NVIDIA's: cross-entropy until the overlap is good, and Dice from there."""
    overlap_loss = dice(batch)
    return tf.where(overlap_loss < ADAPTIVE_SWITCH, overlap_loss, cross_entropy(batch))


LOSSES = {loss.__name__: loss for loss in (cross_entropy, dice, squared_dice, l2, adaptive, focal, tversky)}


def make_loss(
    config: TrainConfig, class_names: list[str], background: int
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    weights = [config.class_weights.get(name, 1.0) for name in class_names]
    counted = [float(config.overlap_background or index != background) for index in range(len(class_names))]

    def loss(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
        truth = tf.one_hot(masks, len(class_names))
        log_probabilities = tf.nn.log_softmax(logits)
        probabilities = tf.exp(log_probabilities) * tf.reduce_sum(truth, -1, keepdims=True)
        batch = Batch(truth, log_probabilities, probabilities, tf.constant(weights), tf.constant(counted), config)
        return tf.add_n([weight * LOSSES[name](batch) for name, weight in config.loss.items()])

    return loss
