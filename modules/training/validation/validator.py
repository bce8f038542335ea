"""Scores weights on the validation split in a plain float32 copy of the network, also from a second process."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.layers import BatchNormalization

from maskline.modules.config.user_code import import_functions
from maskline.modules.environment import lone_images_are_slow
from maskline.modules.errors import InputError
from maskline.modules.evaluation.counts import count_confusion, score
from maskline.modules.models.network import Weights, all_layers, build_network, named_weights, set_weights
from maskline.modules.preprocessing.pixels import as_written, normalise
from maskline.modules.training.checkpoints import list_checkpoints, read_checkpoint, read_frozen
from maskline.modules.training.features import Planes, Views
from maskline.modules.training.input.batches import Samples, Share, training_batches, training_records
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import FINISHED_FILE, JOB_FILE, Job
from maskline.modules.training.losses import make_loss
from maskline.modules.training.tracking import Sample, Trackers
from maskline.modules.training.validation.thresholds import Seen, ValidationLogits, joined

Inputs: TypeAlias = tf.Tensor | Planes
_BATCH_SIZE = 8  # at most; fixed, so that the number of workers changes no batch

_POLL = 0.5


def plain_network(job: Job, encoded: bool = False) -> keras.Model:
    """In float32, as it is exported."""
    model = job.plan.model.model_copy(update={"compute_layout": "nhwc", "dropout": 0.0})
    return build_network(model, job.card.channels, len(job.card.classes), padding=job.card.padding, encoded=encoded)


def _calibration_images(job: Job, training: Samples) -> list[Inputs]:
    """The first training batches, the same for every worker and every validation."""
    train = job.plan.train
    changes = {
        "batch_size": min(_BATCH_SIZE, job.batch_size),
        "input": train.input.model_copy(update={"service": None, "deterministic": True}),
        "augment": train.augment.model_copy(update={"feature_dropout": 0.0}),
    }
    job = job.model_copy(update={"plan": job.plan.model_copy(update={"train": train.model_copy(update=changes)})})
    batches = training_batches(job, training, Share(), step=0, attempt=0)
    return [images for images, _ in batches.take(train.calibration_batches)]


class Validator:
    def __init__(
        self, job: Job, training: Samples | None, validation: Samples, worker: int = 0, workers: int = 1
    ) -> None:
        """Without `training`, weights are scored as they are given."""
        self.training, self.validation = training, validation
        data, train, self._names = job.description, job.plan.train, job.description.class_names
        self._encoded, self._normalisation = isinstance(validation, Views), job.card.normalisation
        self.network = plain_network(job, self._encoded)
        self.sample: Sample | None = None
        loss_of = make_loss(train, data)

        batch_size = min(_BATCH_SIZE, job.batch_size) if job.card.geometry.mode == "resize" else 1  # sizes differ
        pieces = validation.dataset().map(as_written(lambda piece: (*validation.load(piece), piece["place"])))
        limit = train.validation_steps * job.batch_size if train.validation_steps > 0 else -1
        self._batches, self._all_batches = pieces.take(limit).batch(batch_size), pieces.batch(batch_size)
        self._share, self._seen, self._scored = (workers, worker), Seen(), Weights()
        self._image_count = data.splits["validation"]

        @tf.function(input_signature=self._batches.element_spec[:2], autograph=False)
        def predict(inputs: Inputs, masks: tf.Tensor) -> tuple[tf.Tensor, ...]:
            count = tf.shape(masks)[0]
            if lone_images_are_slow():
                rows = tf.range(tf.maximum(count, 2)) % count
                inputs = tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), inputs)
            if not self._encoded:
                inputs = normalise(inputs, self._normalisation.mean, self._normalisation.deviation)
            logits = self.network(inputs, training=False)[:count]
            return tf.cast(logits, tf.float16), tf.argmax(logits, -1, tf.int32), loss_of(logits, masks)

        self._predict = predict
        norms = (
            layer for layer in all_layers(self.network) if isinstance(layer, BatchNormalization) and layer.trainable
        )
        self._moving = [
            (weight, norm.momentum) for norm in norms for weight in (norm.moving_mean, norm.moving_variance)
        ]
        self._calibration = _calibration_images(job, training) if self._moving and training else []
        self._observe = tf.function(lambda images: self.network(images, training=True), autograph=False)

    def calibrated(self, weights: Weights) -> Weights:
        """Batch normalisation's moving statistics trail the weights, so they are measured again for these."""
        set_weights(self.network, weights)
        if self._calibration:
            for weight, _ in self._moving:
                weight.assign(tf.zeros(weight.shape))
            for images in self._calibration:
                self._observe(images)
            for weight, momentum in self._moving:
                weight.assign(weight / (1 - momentum ** len(self._calibration)))  # undoes the start from 0
        return {name: weight.numpy() for name, weight in named_weights(self.network).items()}

    def weights(self) -> Weights:
        """Those that were scored last."""
        return self._scored

    def seen_with(self, weights: Weights) -> Seen:
        """Each image's logits. Often the last validation has them."""
        if weights is not self._scored or self._share[0] > 1:
            set_weights(self.network, weights)
            self._run(self._batches)
        return self._seen

    def logits_of_each_image(self, weights: Weights) -> Iterator[np.ndarray]:  # -> [height, width, classes]
        self.calibrated(weights)
        pieces = []
        for images, masks, places in self._all_batches.as_numpy_iterator():
            for logits, mask, (_, rows, columns) in zip(
                self._predict(images, masks)[0].numpy(), masks, places, strict=True
            ):
                pieces.append((logits, mask))
                if len(pieces) == rows * columns:
                    yield joined(pieces, columns)[0]
                    pieces = []

    def __call__(self, weights: Weights, add_up: Callable[[np.ndarray], np.ndarray] = np.asarray) -> dict[str, Any]:
        """`add_up` sums an array over the workers, each of which scores its own batches."""
        self._scored = self.calibrated(weights)
        sums = add_up(self._run(self._batches.shard(*self._share)))
        confusion = sums[2:].astype(np.int64).reshape(len(self._names), -1)
        return score(confusion, self._names) | {"loss": float(sums[0] / sums[1])}

    def _run(self, batches: tf.data.Dataset) -> np.ndarray:
        classes, kept = len(self._names), ValidationLogits(self._image_count)
        sums = np.zeros(2 + classes * (classes + 1))  # loss, images, and the confusion matrix
        self._seen = []
        for number, (images, masks, places) in enumerate(batches.as_numpy_iterator()):
            logits, predicted, loss = (value.numpy() for value in self._predict(images, masks))
            sums += [loss * len(masks), len(masks), *count_confusion(masks, predicted, classes).ravel()]
            if not number:
                mean, deviation = self._normalisation.mean, self._normalisation.deviation
                pixels = images["image"][:4] * np.array(deviation) + mean if self._encoded else images[:4]
                self.sample = (pixels, masks[:4], predicted[:4])
            for piece in zip(logits, masks, places, strict=True):
                kept.add(*piece)
        self._seen = kept.take()
        return sums


def wait_for_job(training: Path, timeout: float, run_is_under_way: Callable[[], bool]) -> Job:
    """The job that trains now; with no run under way, the latest."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        latest = max(training.glob(f"*/{JOB_FILE}"), key=lambda path: path.stat().st_mtime, default=None)
        if latest and not (run_is_under_way() and latest.with_name(FINISHED_FILE).exists()):
            return Job.model_validate_json(latest.read_bytes())
        time.sleep(_POLL)
    raise InputError(
        f"No training began in {training.parent} within {timeout:g} s, so there is no checkpoint to score.\n"
        "Start `maskline run` with the same --workdir in another terminal, or raise --timeout."
    )


def score_checkpoints(job: Job, timeout: float) -> Iterator[dict[str, Any]]:
    """Ends with training, when the run starts to train on the validation images, or after `timeout` idle seconds."""
    import_functions(job.plan)
    validate = Validator(job, training_records(job, Share()), Records(job, job.validation_files, training=False))
    trackers = Trackers(job, active=True, log_file="continuous.jsonl")
    deadline = time.monotonic() + timeout
    looked_at = None
    try:
        while time.monotonic() < deadline:
            finished = Path(job.path(FINISHED_FILE)).exists()
            newest = list_checkpoints(job.path("checkpoints"))[-1:]
            checkpoint = read_checkpoint(newest[0]) if newest and newest != looked_at else None
            looked_at = newest
            if checkpoint and checkpoint.state.trains_on_validation(job.plan.train):
                return
            if checkpoint and checkpoint.state.step:
                metrics = validate(read_frozen(job.path("checkpoints")) | checkpoint.current_weights)
                trackers.record("continuous", checkpoint.state.step, metrics, validate.sample)
                yield {"step": checkpoint.state.step, "metrics": metrics}
                deadline = time.monotonic() + timeout
            if finished:
                return
            time.sleep(_POLL)
    finally:
        trackers.close("FINISHED")
