"""Which pieces training sees, in what order, and where in them its patches lie."""

import math

import numpy as np
import tensorflow as tf

from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.preprocessing.pixels import as_written, class_indices
from maskline.modules.training.features import Views
from maskline.modules.training.input.records import Piece, Records
from maskline.modules.training.job import Job

_ENDLESS = 2**30  # rounds


def _class_odds(job: Job) -> tf.Tensor:
    """Gives each class's odds of being aimed at: none for the background, and more for a rarer class."""
    pixels = np.array(job.description.class_pixels["train"], np.float64)
    odds = np.where(pixels > 0, pixels.sum() / np.maximum(pixels, 1), 0)
    odds[job.description.background] = 0
    return tf.constant(odds, tf.float32)


def stream(job: Job, records: Records | Views, seed: int, start: int) -> tf.data.Dataset:
    """Gives pairs of a position and a piece. Each round is shuffled by a seed of its own, so none needs replaying."""
    train, odds = job.plan.train, _class_odds(job)
    aimed_share, weights = train.foreground_share, job.description.source_weights

    def pool(source: int | None, aimed: bool) -> tf.data.Dataset:
        pieces = records.dataset()
        if aimed or train.input.images == "with_foreground":
            pieces = pieces.filter(as_written(lambda piece: tf.reduce_any((piece["pixels"] > 0) & (odds > 0))))
        elif job.description.is_scribbled("train"):
            pieces = pieces.filter(as_written(lambda piece: tf.reduce_any(piece["pixels"] > 0)))
        if source is not None:
            pieces = pieces.filter(as_written(lambda piece: piece["source"] == source))
        return pieces.map(as_written(lambda piece: piece | {"aimed": aimed}))

    pools = [
        (pool(source, aimed), weight * share)
        for source, weight in (enumerate(weights) if weights else [(None, 1.0)])
        for aimed, share in ((False, 1 - aimed_share), (True, aimed_share))
        if share
    ]
    chances = [chance for _, chance in pools]
    # Files are read from their start in each round, so it is long enough for every pool to reach their end.
    length = records.count * min(100, math.ceil(sum(chances) / min(chances)))

    @as_written
    def one_round(number: tf.Tensor) -> tf.data.Dataset:
        def draw(purpose: int, index: tf.Tensor) -> tf.Tensor:
            return tf.stack([seed + (purpose << 40), -1 - number * 2**32 - index])

        def shuffled(purpose: int, pieces: tf.data.Dataset) -> tf.data.Dataset:
            # Dataset.shuffle takes no tensor as its seed, so this permutes one buffer at a time.
            @as_written
            def permute(index: tf.Tensor, block: Piece) -> Piece:
                order = tf.argsort(tf.random.stateless_uniform(tf.shape(block["source"]), draw(purpose, index)))
                return {key: tf.gather(column, order) for key, column in block.items()}

            return pieces.batch(records.shuffle_buffer).repeat().enumerate().map(permute).unbatch()

        @as_written
        def pick(index: tf.Tensor) -> tf.Tensor:
            return tf.random.stateless_categorical(tf.math.log([chances]), 1, draw(0, index))[0, 0]

        mixed, *others = parts = [shuffled(1 + index, pieces) for index, (pieces, _) in enumerate(pools)]
        if others:  # an empty pool ends at once, and is passed over
            mixed = tf.data.Dataset.choose_from_datasets(parts, tf.data.Dataset.counter().map(pick), False)
        return mixed.take(length).enumerate(number * length)

    return tf.data.Dataset.range(start // length, _ENDLESS).flat_map(one_round).skip(start % length)


def aim(job: Job, piece: Piece, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Gives the (x, y) near which a window should lie: on a foreground class if the piece is `aimed`, or else anywhere.

    Between scribbles there is nothing to learn, so there it lies on a stroke.
    """
    draws, mask = tf.random.stateless_uniform([2], seed), class_indices(labels)

    def among(wanted: tf.Tensor) -> tf.Tensor:
        places = tf.where(wanted)  # [pixels, 2]
        count = tf.shape(places)[0]
        index = tf.minimum(tf.cast(draws[1] * tf.cast(count, tf.float32), tf.int32), count - 1)
        return tf.cast(places[index, ::-1], tf.float32)

    def on_foreground() -> tf.Tensor:
        odds = tf.cumsum(tf.where(piece["pixels"] > 0, _class_odds(job), 0))
        return among(mask == tf.argmax(odds > draws[0] * odds[-1], output_type=tf.int32))

    def anywhere() -> tf.Tensor:
        return draws * tf.cast(tf.shape(mask)[::-1], tf.float32)

    def on_a_stroke() -> tf.Tensor:
        return among(mask != IGNORE)

    return tf.cond(piece["aimed"], on_foreground, on_a_stroke if job.description.is_scribbled("train") else anywhere)
