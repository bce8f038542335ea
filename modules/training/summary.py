"""Summarises the training images for the model's card."""

from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from maskline.modules.environment import lone_images_are_slow
from maskline.modules.exports.training_summary import Neighbours, TrainingSummary, embedding_of
from maskline.modules.models.network import ARCHITECTURES, deepest_features
from maskline.modules.preprocessing.pixels import as_written, normalise
from maskline.modules.training.features.views import Views
from maskline.modules.training.input.batches import Samples
from maskline.modules.training.job import Job

_IMAGES, _LEAST_IMAGES = 64, 8
_PIXELS = _IMAGES * 256 * 256  # of each split, since the encoder must run on them


def summarise(job: Job, network: keras.Model, training: Samples, validation: Samples) -> TrainingSummary | None:
    """`network` is whole, and has its final weights."""
    data, neighbours, scaling = job.description, None, job.card.normalisation
    if not data.appearance:  # of records that an earlier release wrote
        return None
    if job.plan.model.architecture in ARCHITECTURES and (features := deepest_features(network)) is not None:
        encoder = keras.Model(network.input, features)

        @tf.function(input_signature=[tf.TensorSpec([None, None, job.card.channels])], autograph=False)
        def encode(image: tf.Tensor) -> tf.Tensor:
            images = [normalise(image, scaling.mean, scaling.deviation)] * (2 if lone_images_are_slow() else 1)
            return encoder(tf.stack(images), training=False)[0]

        embeddings = [np.array(list(_embeddings(own, encode))) for own in (training, validation)]
        if all(own.size and np.isfinite(own).all() for own in embeddings):
            neighbours = Neighbours.of(*embeddings)
    sizes = {"smallest_size": data.smallest_size, "largest_size": data.largest_size}
    return TrainingSummary(appearance=data.appearance, neighbours=neighbours, **sizes)


def _embeddings(samples: Samples, encode: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[np.ndarray]:
    pieces, pixels = samples.dataset(), 0
    if isinstance(samples, Views):  # the first view is the image as it is
        pieces = pieces.filter(as_written(lambda own: tf.strings.regex_full_match(own["planes"], ".*-0")))
    for number, piece in enumerate(pieces.shuffle(samples.shuffle_buffer, seed=1).take(_IMAGES), start=1):
        if isinstance(samples, Views):
            yield embedding_of(samples.deepest_features(piece).numpy())
            continue
        image, _ = samples.load(piece)
        yield embedding_of(encode(image).numpy())
        pixels += image.shape[0] * image.shape[1]
        if pixels >= _PIXELS and number >= _LEAST_IMAGES:
            return
