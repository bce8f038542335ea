"""Batches from Transform's records."""

import tensorflow as tf

from maskline.modules.data.description import Description


def read_records(patterns: list[str]) -> tf.data.Dataset:
    files = sorted(file for pattern in patterns for file in tf.io.gfile.glob(pattern))
    return tf.data.TFRecordDataset(files, "GZIP")


def read_normalisation(patterns: list[str]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation that Transform's analyzers found, which it puts in every record."""
    features = tf.train.Example.FromString(next(iter(read_records(patterns))).numpy()).features.feature
    return tuple(features["mean"].float_list.value), tuple(features["deviation"].float_list.value)


def parse(record: tf.Tensor, description: Description, size: tuple[int, int]) -> tuple[tf.Tensor, tf.Tensor]:
    fields = tf.io.parse_single_example(record, dict.fromkeys(("image", "mask"), tf.io.FixedLenFeature([], tf.string)))
    image = tf.ensure_shape(tf.io.parse_tensor(fields["image"], description.dtype), [*size, description.channels])
    mask = tf.ensure_shape(tf.io.parse_tensor(fields["mask"], tf.uint8), [*size, 1])
    return tf.cast(image, tf.float32), tf.cast(mask[..., 0], tf.int32)


def endless(records: tf.data.Dataset, description: Description, seed: int) -> tf.data.Dataset:
    """Shuffles and repeats, drawing from each source by its weight where weights are given."""
    if not description.source_weights:
        return records.shuffle(1024, seed).repeat()

    def of_source(index: int) -> tf.data.Dataset:
        spec = {"source": tf.io.FixedLenFeature([], tf.int64)}
        return records.filter(lambda record: tf.io.parse_single_example(record, spec)["source"] == index)

    # A source with no training pairs ends at once, and is passed over.
    streams = [of_source(index).shuffle(1024, seed).repeat() for index in range(len(description.source_weights))]
    return tf.data.Dataset.sample_from_datasets(streams, description.source_weights, seed)
