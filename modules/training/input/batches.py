"""The stream of training batches.

There is one stream of records, fixed by the seed, and each worker takes its own rows of every global batch. So the
number of workers changes no batch, and a resumed run goes on at the record where it stopped.
"""

import os
from dataclasses import dataclass

import tensorflow as tf

from maskline.modules.preprocessing.pixels import as_written, normalise
from maskline.modules.training.features import Planes, Views
from maskline.modules.training.input.augmentation import augment
from maskline.modules.training.input.flaws import perhaps_flawed
from maskline.modules.training.input.records import Piece, Records
from maskline.modules.training.input.sampling import aim, stream
from maskline.modules.training.job import Job

Samples = Records | Views


@dataclass(frozen=True)
class Share:
    """One worker's part of the global batch."""

    worker: int | tf.Tensor = 0  # a tensor under parameter servers, where one graph serves all workers
    workers: int = 1
    devices: int = 1

    def device_rows(self, batch_size: int) -> list[list[int]]:
        """Divides a batch's rows by worker and device. The shares differ by one at most."""
        replicas = self.workers * self.devices
        rows = [batch_size // replicas + (replica < batch_size % replicas) for replica in range(replicas)]
        return [rows[start : start + self.devices] for start in range(0, replicas, self.devices)]


def shards_by_file(job: Job, share: Share) -> bool:
    train = job.plan.train
    wanted = train.input.sharding == "file" and not (
        train.input.service or train.views or train.trains_on_validation or job.held_back
    )
    if not (wanted and isinstance(share.worker, int) and 1 < share.workers <= len(job.train_files)):
        return False
    # Each worker fills as much of a batch, so unequal shares would weigh some images more.
    sizes = [os.path.getsize(file) for file in job.train_files]
    shares = [sum(sizes[worker :: share.workers]) for worker in range(share.workers)]
    return max(shares) <= 1.25 * min(shares)


def training_records(job: Job, share: Share) -> Records:
    files = job.train_files[share.worker :: share.workers] if shards_by_file(job, share) else job.train_files
    return Records(job, files, training=True)


def training_batches(job: Job, records: Samples, share: Share, step: int, attempt: int) -> tf.data.Dataset:
    """Gives a batch for each of this worker's devices in turn, from `step` on. Another attempt gives other batches."""
    config, by_device = job.plan.train.input, share.device_rows(job.batch_size)
    by_worker = [sum(rows) for rows in by_device]
    rows = tf.gather(tf.constant(by_worker, tf.int64), share.worker)
    first_row = tf.gather(tf.constant([sum(by_worker[:at]) for at in range(share.workers)], tf.int64), share.worker)
    seed = job.plan.seed + (attempt << 32)

    pieces = stream(job, records, seed, step * job.batch_size)
    if shards_by_file(job, share):
        seed += (share.worker + 1) << 48
    elif share.workers > 1 and not config.service:  # a service hands each record to one worker by itself
        pieces = pieces.filter(lambda place, _: (place - first_row) % job.batch_size < rows)
    examples = pieces.map(
        as_written(
            lambda place, piece: _example(job, records, piece, tf.stack([tf.constant(seed, tf.int64), 3 * place]))
        ),
        config.parallelism or None,
    )

    even = len({count for counts in by_device for count in counts}) == 1
    if config.service and (config.service_before_batching or not even):
        examples = _through_service(examples, job, step, attempt)
    batches = examples.batch(by_device[0][0] if even else rows, drop_remainder=True)
    if config.service and even and not config.service_before_batching:
        batches = _through_service(batches, job, step, attempt)
    if not even and share.devices > 1:
        batches = batches.rebatch(tf.gather(tf.constant(by_device, tf.int64), share.worker))
    return (batches.prefetch(config.prefetch) if config.prefetch else batches).with_options(_options(job))


@as_written
def _example(job: Job, records: Samples, piece: Piece, seed: tf.Tensor) -> tuple[tf.Tensor | Planes, tf.Tensor]:
    if isinstance(records, Views):
        mask = records.mask(piece)
        return records.window(
            piece, mask, aim(job, piece, mask, seed + 2), seed, job.plan.train.augment.feature_dropout
        )
    image, mask = records.load(piece)
    data, model = job.statistics, job.card.normalisation
    config, place = job.plan.train.augment.model_copy(update={"crop": None}), None
    if job.plan.model.patch_size or job.plan.train.augment.crop:
        config, place = config.model_copy(update={"crop": job.window}), aim(job, piece, mask, seed + 2)
    image, mask = augment(normalise(image, data.mean, data.deviation), mask, config, seed, place)
    if not job.task.is_supervised:
        black = normalise(tf.zeros([job.card.channels]), data.mean, data.deviation)
        image, mask = perhaps_flawed(image, mask, black, seed)
    if data != model:
        image = normalise(image * data.deviation + data.mean, model.mean, model.deviation)
    return image, mask


def _through_service(dataset: tf.data.Dataset, job: Job, step: int, attempt: int) -> tf.data.Dataset:
    """Reads through a tf.data service. The workers of one run share a job there, and so get different elements."""
    config, service = job.plan.train.input, tf.data.experimental.service
    name = config.service_job or "maskline"
    if config.service_shared:  # the cache wants a stream that is known to be endless
        cache = service.CrossTrainerCache(job.token)
        shared = service.distribute("parallel_epochs", config.service, f"{name}-{attempt}", cross_trainer_cache=cache)
        return dataset.repeat().apply(shared)
    # The service's own workers each take whole epochs.
    return dataset.apply(
        service.distribute("distributed_epoch", config.service, f"{name}-{job.token}-{step}-{attempt}")
    )


def _options(job: Job) -> tf.data.Options:
    config, options = job.plan.train.input, tf.data.Options()
    options.deterministic = config.deterministic
    options.autotune.enabled = -1 in (config.parallelism, config.prefetch)  # its thread makes an iterator slow to free
    options.autotune.autotune_algorithm = tf.data.experimental.AutotuneAlgorithm[config.autotune.upper()]
    if job.plan.runtime.data_threads:
        options.threading.private_threadpool_size = job.plan.runtime.data_threads
    return options
