"""Scores weights on the validation split, also from a second process. It predicts as a served model does."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.layers import BatchNormalization

from maskline.modules.config.user_code import import_functions
from maskline.modules.data.labels.objects import classes_of
from maskline.modules.environment import lone_images_are_slow
from maskline.modules.errors import InputError
from maskline.modules.exports.card import Card
from maskline.modules.inference.predictor import logits_in_bands
from maskline.modules.inference.runtimes import Network
from maskline.modules.inference.scenes import Scene
from maskline.modules.models.network import Weights, all_layers, named_weights, set_weights
from maskline.modules.preprocessing.geometry import Geometry
from maskline.modules.preprocessing.pixels import normalise
from maskline.modules.tasks import plain_unet
from maskline.modules.tasks.counts import count_confusion, score
from maskline.modules.tasks.matching import object_scores
from maskline.modules.training.checkpoints import list_checkpoints, read_checkpoint, read_frozen
from maskline.modules.training.features import FeatureCache, Planes, Views, view_key
from maskline.modules.training.input.batches import Samples, Share, training_batches, training_records
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import FINISHED_FILE, JOB_FILE, Job
from maskline.modules.training.tracking import Sample, Trackers
from maskline.modules.training.validation.object_thresholds import count_objects
from maskline.modules.training.validation.thresholds import Seen, ValidationLogits

_CALIBRATION_BATCH_SIZE = 8  # at most; fixed, so that the number of workers changes no batch
_SHOWN_IMAGES = 4
_POLL = 0.5


def plain_network(job: Job, encoded: bool = False) -> keras.Model:
    """Builds the network that the job trains, in float32."""
    return plain_unet(job.plan.model, job.card, len(job.task.outputs(job.description)), encoded)


def _calibration_images(job: Job, training: Samples) -> list[tf.Tensor | Planes]:
    """Gives the first training batches, which are the same for every worker and every validation."""
    changes = {
        "train.batch_size": min(_CALIBRATION_BATCH_SIZE, job.batch_size),
        "train.input.service": None,
        "train.input.deterministic": True,
        "train.augment.feature_dropout": 0.0,
    }
    job = job.model_copy(update={"plan": job.plan.with_settings(changes)})
    batches = training_batches(job, training, Share(), step=0, attempt=0)
    return [images for images, _ in batches.take(job.plan.train.calibration_batches)]


def for_the_predictor(network: keras.Model, card: Card, features: FeatureCache | None) -> Network:
    """Makes the function from a tile's raw pixels to its logits. With `features`, the tile has been encoded."""

    def logits_of(inputs: tf.Tensor | Planes) -> tf.Tensor:
        copies = 2 if lone_images_are_slow() else 1
        return network(tf.nest.map_structure(lambda tensor: tf.stack([tensor] * copies), inputs), training=False)[:1]

    if features:
        signature = [tf.TensorSpec([], tf.string), tf.TensorSpec([2], tf.int32)]
        decode = tf.function(lambda key, size: logits_of(features.read_whole(key, size)), signature, autograph=False)
        return lambda images: decode(view_key(images[0]), images.shape[1:3]).numpy()
    mean, deviation = card.normalisation.mean, card.normalisation.deviation
    signature = [tf.TensorSpec([None, None, card.channels])]
    predict = tf.function(lambda image: logits_of(normalise(image, mean, deviation)), signature, autograph=False)
    return lambda images: predict(images[0]).numpy()


def logits_of_records(predict: Network, records: Records, geometry: Geometry) -> Iterator[np.ndarray]:
    """Gives each image's logits at the working size, [classes, height, width]."""
    for _, (image, _) in records.arrays(records.dataset()):
        yield np.concatenate(list(logits_in_bands(predict, Scene.of_pixels(image), geometry)), axis=1)


class Validator:
    def __init__(
        self, job: Job, training: Samples | None, validation: Records, worker: int = 0, workers: int = 1
    ) -> None:
        """Without `training`, weights are scored as they are given."""
        self.training, self.validation = training, validation
        self.features = training.cache if isinstance(training, Views) else None
        self.network = plain_network(job, encoded=bool(self.features))
        self.sample: Sample | None = None
        self._data, self._geometry, train = job.description, job.card.geometry, job.plan.train
        self._area_ratio = job.area_ratio
        self._predict = for_the_predictor(self.network, job.card, self.features)
        limit = train.validation_steps * job.batch_size if train.validation_steps > 0 else -1
        self._images = validation.dataset().take(limit)
        self._share, self._seen, self._scored = (workers, worker), Seen(), Weights()

        loss_of, classes = job.task.loss(train, self._data), len(self._data.classes)
        self._classes_and_loss = tf.function(
            lambda logits, mask: (tf.argmax(logits[..., :classes], -1, tf.int32), loss_of(logits[None], mask[None])),
            [tf.TensorSpec(self.network.output.shape[1:]), tf.TensorSpec([None, None], tf.int32)],
            autograph=False,
        )
        norms = (
            layer for layer in all_layers(self.network) if isinstance(layer, BatchNormalization) and layer.trainable
        )
        self._moving = [
            (weight, norm.momentum) for norm in norms for weight in (norm.moving_mean, norm.moving_variance)
        ]
        self._calibration = _calibration_images(job, training) if self._moving and training else []
        self._observe = tf.function(lambda images: self.network(images, training=True), autograph=False)

    def calibrated(self, weights: Weights) -> Weights:
        """Measures batch normalisation's statistics again for these weights, since the moving ones trail them."""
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
        """Gives the weights that were scored last."""
        return self._scored

    def seen_with(self, weights: Weights) -> Seen:
        """Gives each image's logits under these weights. Often the last validation has them."""
        if weights is not self._scored or self._share[0] > 1:
            set_weights(self.network, weights)
            self._run(self._images)
        return self._seen

    def logits_of_each_image(self, weights: Weights) -> Iterator[np.ndarray]:  # -> [classes, height, width]
        self.calibrated(weights)
        yield from logits_of_records(self._predict, self.validation, self._geometry)

    def __call__(self, weights: Weights, add_up: Callable[[np.ndarray], np.ndarray] = np.asarray) -> dict[str, Any]:
        """Scores these weights. `add_up` sums an array over the workers, each of which scores its own images."""
        self._scored, names = self.calibrated(weights), self._data.class_names
        sums = add_up(self._run(self._images.shard(*self._share)))
        metrics = score(sums[2:].astype(np.int64).reshape(len(names), -1), names) | {"loss": float(sums[0] / sums[1])}
        if self._data.has_objects:
            metrics["f1"] = object_scores(add_up(count_objects(self._seen, self._data, self._area_ratio)))["f1"]
        return metrics

    def _run(self, images: tf.data.Dataset) -> np.ndarray:
        classes, kept = len(self._data.classes), ValidationLogits(self._data.splits["validation"])
        sums = np.zeros(2 + classes * (classes + 1))  # loss, images, and the confusion matrix
        self._seen, shown = [], list[Sample]()
        most_shown = _SHOWN_IMAGES if self._geometry.mode == "resize" else 1  # they must be of one size
        for _, (image, mask) in self.validation.arrays(images):
            top = 0
            for band in logits_in_bands(self._predict, Scene.of_pixels(image), self._geometry):
                logits, rows = band.transpose(1, 2, 0), slice(top, top + band.shape[1])
                predicted, loss = (value.numpy() for value in self._classes_and_loss(logits, mask[rows]))
                share = len(logits) / len(image)
                sums += [share * loss, share, *count_confusion(classes_of(mask[rows]), predicted, classes).ravel()]
                kept.add(logits, mask[rows] if self._data.has_objects else classes_of(mask[rows]), top)
                if len(shown) < most_shown:
                    shown.append((image[rows], classes_of(mask[rows]), predicted))
                top = rows.stop
        if shown:
            pixels, truths, masks = (np.stack(part)[:, :, : self._geometry.width] for part in zip(*shown, strict=True))
            self.sample = pixels, truths, masks
        self._seen = kept.take()
        return sums


def wait_for_job(training: Path, timeout: float, run_is_under_way: Callable[[], bool]) -> Job:
    """Finds the job that trains now; with no run under way, the latest."""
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
    if not job.plan.model.is_trained:
        return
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
