"""Scores weights on the validation split, in a plain float32 copy of the network: the one that is exported."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from maskline.modules.environment import lone_images_are_slow
from maskline.modules.evaluation.confusion import count_confusion, score
from maskline.modules.models.layers import BatchNorm
from maskline.modules.models.network import Weights, build_network, named_weights, set_weights
from maskline.modules.models.parts import NORM_MOMENTUM
from maskline.modules.preprocessing.pixels import as_written, normalise
from maskline.modules.training.input.batches import Share, training_batches
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import Job
from maskline.modules.training.losses import make_loss
from maskline.modules.training.validation.logits import Seen, ValidationLogits

Sample = tuple[np.ndarray, np.ndarray, np.ndarray]  # images, true masks, predicted masks
_BATCH_SIZE = 8  # at most; fixed, so that the number of workers changes no batch


def _calibration_images(job: Job, training: Records) -> list[tf.Tensor]:
    """The first training batches, the same for every worker and every validation."""
    train = job.plan.train
    own_input = train.input.model_copy(update={"service": None, "deterministic": True})
    train = train.model_copy(update={"batch_size": min(_BATCH_SIZE, job.batch_size), "input": own_input})
    job = job.model_copy(update={"plan": job.plan.model_copy(update={"train": train})})
    batches = training_batches(job, training, Share(), step=0, attempt=0)
    return [images for images, _ in batches.take(train.calibration_batches)]


class Validator:
    def __init__(self, job: Job, training: Records, worker: int = 0, workers: int = 1) -> None:
        data, train, self._names = job.description, job.plan.train, job.description.class_names
        model = job.plan.model.model_copy(update={"compute_layout": "nhwc", "dropout": 0.0})
        self.network = build_network(model, data.channels, len(data.classes), padding=job.card.padding)
        self.sample: Sample | None = None
        loss_of, normalisation = make_loss(train, data), job.card.normalisation

        records = Records(job, job.validation_files, training=False)
        pieces = records.dataset().take(train.validation_steps * job.batch_size if train.validation_steps > 0 else -1)
        batch_size = min(_BATCH_SIZE, job.batch_size) if job.card.geometry.mode == "resize" else 1  # sizes differ
        self._batches = pieces.map(as_written(lambda piece: (*records.load(piece), piece["place"]))).batch(batch_size)
        self._share, self._seen, self._scored = (workers, worker), Seen(), Weights()
        self._image_count = data.splits["validation"]

        @tf.function(input_signature=self._batches.element_spec[:2], autograph=False)
        def predict(images: tf.Tensor, masks: tf.Tensor) -> tuple[tf.Tensor, ...]:
            count = tf.shape(images)[0]
            if lone_images_are_slow():
                images = tf.gather(images, tf.range(tf.maximum(count, 2)) % count)
            images = normalise(images, normalisation.mean, normalisation.deviation)
            logits = self.network(images, training=False)[:count]
            return tf.cast(logits, tf.float16), tf.argmax(logits, -1, tf.int32), loss_of(logits, masks)

        self._predict = predict
        norms = [layer for layer in self.network.layers if isinstance(layer, BatchNorm) and layer.trainable]
        self._moving = [weight for layer in norms for weight in (layer.moving_mean, layer.moving_variance)]
        self._calibration = _calibration_images(job, training) if self._moving else []
        self._observe = tf.function(lambda images: self.network(images, training=True), autograph=False)

    def _calibrate(self) -> None:
        """Batch normalisation's moving statistics trail the weights, so they are measured again for these."""
        for weight in self._moving:
            weight.assign(tf.zeros(weight.shape))
        for images in self._calibration:
            self._observe(images)
        for weight in self._moving:
            weight.assign(weight / (1 - NORM_MOMENTUM ** len(self._calibration)))  # undoes the start from 0

    def weights(self) -> Weights:
        """Those that were scored last."""
        self._scored = {name: weight.numpy() for name, weight in named_weights(self.network).items()}
        return self._scored

    def seen_with(self, weights: Weights) -> Seen:
        """Leaves these weights in the network, and gives each image's logits. Often the last validation has them."""
        if weights is not self._scored or self._share[0] > 1:
            set_weights(self.network, weights)
            self._run(self._batches)
        return self._seen

    def __call__(self, weights: Weights, add_up: Callable[[np.ndarray], np.ndarray] = np.asarray) -> dict[str, Any]:
        """`add_up` sums an array over the workers, each of which scores its own batches."""
        set_weights(self.network, weights)
        if self._calibration:
            self._calibrate()
        self._scored = {}
        sums = add_up(self._run(self._batches.shard(*self._share)))
        confusion = sums[2:].astype(np.int64).reshape(len(self._names), -1)
        return score(confusion, self._names) | {"loss": float(sums[0] / sums[1])}

    def _run(self, batches: tf.data.Dataset) -> np.ndarray:
        classes, kept = len(self._names), ValidationLogits(self._image_count)
        sums = np.zeros(2 + classes * (classes + 1))  # loss, images, and the confusion matrix
        self._seen = []
        for number, (images, masks, places) in enumerate(batches.as_numpy_iterator()):
            logits, predicted, loss = (value.numpy() for value in self._predict(images, masks))
            sums += [loss * len(images), len(images), *count_confusion(masks, predicted, classes).ravel()]
            if not number:
                self.sample = (images[:4], masks[:4], predicted[:4])
            for piece in zip(logits, masks, places, strict=True):
                kept.add(*piece)
        self._seen = kept.take()
        return sums
