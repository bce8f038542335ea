"""Losses of the global batch. Each is a function of sums over pixels, and `total` adds those over the replicas."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tensorflow as tf

from maskline.modules.config.train import PlannedTrain
from maskline.modules.config.user_code import failure_of, users_function
from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.labels.objects import DEEPEST
from maskline.modules.errors import InputError
from maskline.modules.models.layers import margin_of
from maskline.modules.preprocessing.pixels import class_indices

ADAPTIVE_SWITCH = 0.3
_MOST_WEIGHT = 10
_PIXELS = (0, 1, 2)
_OUTLINE_DOUBT = 4  # pixels of the output; a mark this near to a labelled region is no false alarm
_NEVER = -1e4  # a logit that is no maximum
_DEPTH_WEIGHT, _FLOW_WEIGHT = 1.0, 1.0
_SMALL_AREA = 50.0  # at the working size; smaller objects, and slivers at a patch's edge, weigh no more


def total(values: tf.Tensor) -> tf.Tensor:
    """Gives the sum over all replicas, with the gradient of this replica's part alone; gradients are summed later."""
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return values
    return values + tf.stop_gradient(replica.all_reduce("sum", tf.stop_gradient(values)) - values)


@dataclass(frozen=True)
class Batch:
    truth: tf.Tensor  # [batch, height, width, classes] one-hot; all zeros where ignored
    logits: tf.Tensor
    log_probabilities: tf.Tensor
    probabilities: tf.Tensor  # zeros where ignored
    class_weights: tf.Tensor  # [classes]
    counted: tf.Tensor  # [classes], 1 for those that overlap losses count
    config: PlannedTrain
    background: int


def _weighted_mean(batch: Batch, costs: tf.Tensor) -> tf.Tensor:
    sums = tf.stack([tf.reduce_sum(batch.truth * costs, _PIXELS), tf.reduce_sum(batch.truth, _PIXELS)])
    cost, weight = tf.unstack(total(tf.reduce_sum(sums * batch.class_weights, axis=1)))
    return tf.math.divide_no_nan(cost, weight)


def _overlap_loss(batch: Batch, predicted: tf.Tensor, miss_weight: float = 0.5) -> tf.Tensor:
    """Gives one minus Tversky's index, smoothed by one pixel. At a weight of a half it is Dice's."""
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
    """Uses cross-entropy until the overlap is good, and Dice from there, as NVIDIA's recipe does."""
    overlap_loss = dice(batch)
    return tf.where(overlap_loss < ADAPTIVE_SWITCH, overlap_loss, cross_entropy(batch))


def peaks(batch: Batch) -> tf.Tensor:
    """Gives the cross-entropy of each sample's peak margin in its labelled regions, and of that away from them.

    One peak flags a part. Among all pixels, a small defect or a false speck weighs almost nothing.
    """
    is_background = tf.one_hot(batch.background, batch.truth.shape[-1])
    margins = margin_of(batch.logits, batch.background)
    foreground = tf.reduce_sum(batch.truth * (1 - is_background), -1)  # [batch, height, width]
    side = 2 * _OUTLINE_DOUBT + 1
    in_columns = tf.nn.max_pool2d(foreground[..., None], (side, 1), 1, "SAME")  # one axis at a time is quicker
    nearby = tf.nn.max_pool2d(in_columns, (1, side), 1, "SAME")[..., 0]

    def cost(pixels: tf.Tensor, sign: float) -> tf.Tensor:
        values = tf.reshape(tf.where(pixels, margins, _NEVER), [tf.shape(margins)[0], -1])
        peak = tf.reduce_sum(tf.stop_gradient(tf.nn.softmax(values)) * values, 1)  # soft, so that many pixels learn
        has_any = tf.cast(tf.reduce_any(pixels, (1, 2)), tf.float32)
        sums = total(tf.stack([tf.reduce_sum(has_any * tf.nn.softplus(sign * peak)), tf.reduce_sum(has_any)]))
        return tf.math.divide_no_nan(sums[0], sums[1])

    return (cost(foreground > 0, -1) + cost((nearby == 0) & (batch.truth[..., batch.background] > 0), 1)) / 2


def _users_loss(name: str, batch: Batch) -> tf.Tensor:
    """Gives the mean over the labelled pixels. Their function sees only one-hot truth, so where a logit stands for
    several pixels, it gets their commonest class."""
    function, classes = users_function(name), batch.truth.shape[-1]
    labelled = tf.reduce_sum(batch.truth, -1, keepdims=True)
    truth = tf.one_hot(tf.argmax(batch.truth, -1), classes)
    try:
        costs = tf.cast(function(truth, batch.logits), tf.float32)
    except Exception as error:  # whatever their function raises
        raise failure_of(name, "fails as a loss", error) from error
    if not costs.shape.is_compatible_with(truth.shape[:3]):
        raise InputError(
            f"{name} gives the shape {costs.shape}, where a cost for each pixel is needed: {truth.shape[:3]}.\n"
            "Sum over the classes, which are the last axis, and over nothing else."
        )
    return _weighted_mean(replace(batch, truth=truth * labelled), tf.where(labelled > 0, costs[..., None], 0))


LOSSES = {loss.__name__: loss for loss in (cross_entropy, dice, squared_dice, l2, adaptive, focal, tversky, peaks)}


def class_weights(config: PlannedTrain, data: Description) -> list[float]:
    """Gives the stated weights; for other classes, the median class's pixels over theirs, to the power
    `class_balance`."""
    pixels = np.array(data.class_pixels["train"], np.float64)
    rarity = np.median(pixels[pixels > 0]) / np.maximum(pixels, 1)
    balanced = np.clip(rarity**config.class_balance, 1 / _MOST_WEIGHT, _MOST_WEIGHT)
    return [
        config.class_weights.get(name, float(weight)) for name, weight in zip(data.class_names, balanced, strict=True)
    ]


def _padded_to(logits: tf.Tensor, labels: tf.Tensor, stride: int) -> tf.Tensor:
    if stride == 1:
        return labels
    rows, columns = tf.unstack(tf.shape(logits)[1:3] * stride - tf.shape(labels)[1:])
    return tf.pad(labels, [[0, 0], [0, rows], [0, columns]], constant_values=IGNORE)


def make_loss(config: PlannedTrain, data: Description, stride: int = 1) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Makes the loss. With a `stride`, each logit is held against the shares of the classes among its pixels."""
    return _loss_of_classes(config, class_weights(config, data), data.background, stride)


def _loss_of_classes(
    config: PlannedTrain, weights: list[float], background: int, stride: int
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    classes = len(weights)
    counted = [float(config.overlap_background or index != background) for index in range(classes)]
    terms = [(LOSSES.get(name) or partial(_users_loss, name), weight) for name, weight in config.loss.items()]

    def loss(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
        truth = tf.one_hot(_padded_to(logits, masks, stride), classes)
        truth = tf.nn.avg_pool2d(truth, stride, stride, "VALID") if stride > 1 else truth
        log_probabilities = tf.nn.log_softmax(logits)
        probabilities = tf.exp(log_probabilities) * tf.reduce_sum(truth, -1, keepdims=True)
        batch = Batch(
            truth,
            logits,
            log_probabilities,
            probabilities,
            tf.constant(weights),
            tf.constant(counted),
            config,
            background,
        )
        return tf.add_n([weight * function(batch) for function, weight in terms])

    return loss


def make_flaw_loss(
    config: PlannedTrain, data: Description, stride: int = 1
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Makes the sum of the losses for each kind of drawn flaw. The labels' second byte numbers the kinds from 1."""
    classes, of_kind = len(data.classes), _loss_of_classes(config, [1.0, 1.0], 0, stride)
    of_classes = make_loss(config.model_copy(update={"loss": {"cross_entropy": 1.0}}), data, stride)

    def loss(outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        masks, kinds = class_indices(labels), tf.bitwise.right_shift(labels, 8)
        costs = [of_classes(outputs[..., :classes], masks)]  # only validation reads these logits
        for kind, logit in enumerate(tf.unstack(outputs[..., classes:], axis=-1), start=1):
            truth = tf.where((masks == IGNORE) & (kinds == 0), IGNORE, tf.cast(kinds == kind, tf.int32))
            costs.append(of_kind(tf.stack([tf.zeros_like(logit), logit], -1), truth))
        return tf.add_n(costs)

    return loss


def make_object_loss(
    config: PlannedTrain, data: Description, stride: int = 1
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Makes the loss of the classes, plus that of the depth and of the flow."""
    of_classes, classes = make_loss(config, data, stride), len(data.classes)

    def loss(outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        labels = _padded_to(outputs, labels, stride)
        known = tf.cast(class_indices(labels) != IGNORE, tf.float32)[..., None]
        depth = tf.cast(class_indices(tf.bitwise.right_shift(labels, 8)), tf.float32)[..., None] / DEEPEST
        inside = tf.cast(depth > 0, tf.float32)
        targets = tf.concat([depth, _flow(depth) * inside, known, inside * _weights_by_size(labels)], -1)
        targets = tf.nn.avg_pool2d(targets, stride, stride, "VALID") if stride > 1 else targets
        depth, flow, known, weights = tf.split(tf.stop_gradient(targets), [1, 2, 1, 1], -1)

        def mean(costs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
            sums = total(tf.stack([tf.reduce_sum(costs * weights), tf.reduce_sum(weights)]))
            return tf.math.divide_no_nan(sums[0], sums[1])

        of_depth = tf.nn.sigmoid_cross_entropy_with_logits(depth, outputs[..., classes : classes + 1])
        of_flow = tf.reduce_sum(tf.square(outputs[..., classes + 1 :] - flow), -1, keepdims=True)
        of_maps = mean(_DEPTH_WEIGHT * of_depth + _FLOW_WEIGHT * of_flow, weights) + mean(of_depth, known)
        return of_classes(outputs[..., :classes], class_indices(labels)) + of_maps

    return loss


def _flow(depth: tf.Tensor) -> tf.Tensor:  # [batch, height, width, 1] -> [..., 2]
    """Gives the depth's gradient at a length of 1, as (down, right). Taken here, it turns with the image."""
    smooth, slope = np.array([1, 4, 6, 4, 1]) / 16, np.array([-1, -2, 0, 2, 1]) / 8
    kernels = np.stack([np.outer(slope, smooth), np.outer(smooth, slope)], -1)[:, :, None].astype(np.float32)
    gradient = tf.nn.conv2d(tf.pad(depth, [[0, 0], [2, 2], [2, 2], [0, 0]], "SYMMETRIC"), kernels, 1, "VALID")
    return gradient * tf.math.rsqrt(tf.reduce_sum(tf.square(gradient), -1, keepdims=True) + 1e-6)


def _weights_by_size(labels: tf.Tensor) -> tf.Tensor:  # [batch, height, width] -> [..., 1]
    """Weighs a pixel more in a small object. All count alike in the scores, but large ones have the pixels."""
    numbers = tf.bitwise.bitwise_and(tf.bitwise.right_shift(labels, 16), 0xFFFF)
    numbers += (tf.reduce_max(numbers) + 1) * tf.range(tf.shape(labels)[0])[:, None, None]
    areas = tf.math.unsorted_segment_sum(tf.ones_like(numbers, tf.float32), numbers, tf.reduce_max(numbers) + 1)
    return tf.math.rsqrt(tf.gather(areas, numbers) + _SMALL_AREA)[..., None]
