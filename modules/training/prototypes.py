"""Finds the prototypes of good parts, and how far each good part lies from those of the others."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from maskline.modules import events
from maskline.modules.config.model import ModelConfig
from maskline.modules.events import Listener
from maskline.modules.exports.card import embedding_of
from maskline.modules.models.anomalies import LEAST_DISTANCE, patch_features, prototypes_name
from maskline.modules.models.encoders import ANOMALY_PREFIX
from maskline.modules.models.folding import fold_frozen
from maskline.modules.models.network import Weights, named_weights
from maskline.modules.planning.anomalies import LEAST_ENCODED, MOST_DEFECTS, MOST_GOOD_PARTS
from maskline.modules.preprocessing.pixels import normalise
from maskline.modules.training.features import view_key
from maskline.modules.training.input.records import Part, Records, parts_in
from maskline.modules.training.job import Job
from maskline.modules.training.setup.job_planner import load_encoder

_FOLDS, _ROUNDS = 8, 3
_MOST_PATCHES, _PATCHES_AT_ONCE = 40_000, 2048  # that the search for prototypes looks at
_ENCODING_SHARE = 0.75  # of the time
_SUSPECT_DEVIATIONS, _MOST_SUSPECTS = 4.0, 0.1  # above the typical good part; of the good parts


@dataclass
class Tile:
    """An image, or a piece of a large one."""

    part: Part
    key: str
    features: list[np.ndarray]  # by stage: float16 [rows, columns, channels]
    distances: list[np.ndarray] = field(default_factory=list)  # by stage: [rows, columns], as NearestPrototype's

    def distance_map(self, size: tuple[int, ...] | None = None) -> np.ndarray:  # -> [1, height, width, 1]
        size = size or self.distances[0].shape
        return sum(tf.image.resize(stage[None, ..., None], size, "bilinear").numpy() for stage in self.distances)


@dataclass(frozen=True)
class Prototypes:
    """No tile's distances are from prototypes that its own part, or a near-duplicate of it, has helped to make."""

    weights: Weights  # of the encoder and the prototypes, by their names in the whole network
    tiles: dict[str, Tile]  # by key
    peaks: dict[Part, float]  # each part's greatest distance
    suspects: list[Part]  # good parts that are so odd that they were left out

    @property
    def good_parts(self) -> list[Part]:
        """The oddest first, without the suspects."""
        good = (part for part in self.peaks if part.is_clean and part not in self.suspects)
        return sorted(good, key=lambda part: -self.peaks[part])

    def embeddings(self) -> np.ndarray:  # -> [tiles, channels]
        return np.array([embedding_of(tile.features[-1]) for tile in self.tiles.values()])


def find_prototypes(job: Job, seconds: float | None, listener: Listener) -> Prototypes:
    """Looks at as many good parts as the time allows, up to a limit. Those that are held back come first."""
    files, deadline = job.train_files + job.validation_files, time.monotonic() + _ENCODING_SHARE * (seconds or np.inf)
    parts, encoder = parts_in(files), _load_encoder(job)
    good = sorted((part for part in parts if part.is_clean), key=lambda part: part.group not in job.held_back)
    defects = [part for part in parts if not part.is_clean][:MOST_DEFECTS]
    wanted, tiles = [*defects, *good[:MOST_GOOD_PARTS]], list[Tile]()
    for done, of_part in enumerate(_encoded(job, encoder, Records(job, files, False, only=wanted), wanted), start=1):
        tiles += of_part
        listener(events.progress("Looking at the good parts", done, len(wanted)))
        if done >= len(defects) + LEAST_ENCODED and (time.monotonic() > deadline or len(tiles) >= 2 * MOST_GOOD_PARTS):
            break

    assert job.plan.model.prototypes
    stages = [_Stage(tiles, stage, job.plan.model.prototypes) for stage in range(len(tiles[0].features))]
    peaks = _measure(tiles, stages, suspects=[])
    if suspects := _suspects({part: peak for part, peak in peaks.items() if part.is_clean}):
        peaks = _measure(tiles, stages, suspects)
    weights = {ANOMALY_PREFIX + name: weight.numpy() for name, weight in named_weights(encoder).items()}
    taught = np.array([tile.part.is_clean and tile.part not in suspects for tile in tiles])
    weights |= {f"{prototypes_name(at)}-prototypes": stage.prototypes(taught) for at, stage in enumerate(stages)}
    return Prototypes(weights, {tile.key: tile for tile in tiles}, peaks, suspects)


def _load_encoder(job: Job) -> keras.Model:
    name, image = job.task.anomaly_encoder(job.plan.model), keras.Input((None, None, job.card.channels))
    encoder = keras.Model(image, patch_features(image, job.plan.model, name))
    if job.anomaly_weights:
        origin = job.plan.model.encoder_weights if name == job.plan.model.encoder else name
        load_encoder(encoder, job.anomaly_weights, ModelConfig(encoder=name, encoder_weights=origin))
    else:  # model.encoder_weights is `random`
        for weight_name, weight in named_weights(encoder).items():
            if weight_name.endswith("-kernel"):
                weight.assign(keras.initializers.HeNormal(job.plan.seed)(weight.shape))
    return encoder


def _encoded(job: Job, encoder: keras.Model, records: Records, parts: list[Part]) -> Iterator[list[Tile]]:
    folded, scaling = fold_frozen(encoder), job.card.normalisation
    encode = tf.function(
        lambda image: folded(normalise(image, scaling.mean, scaling.deviation)[None]),
        [tf.TensorSpec([None, None, job.card.channels])],
        autograph=False,
    )
    for part, (image, _) in records.in_order(parts):
        yield [
            Tile(part, view_key(pixels), [stage[0].numpy().astype(np.float16) for stage in encode(pixels)])
            for pixels in (image[window] for window in records.tile_windows(image))
        ]


class _Stage:
    """Clusters one stage's good patches by k-means. Prototypes can then be made from any subset of the tiles."""

    def __init__(self, tiles: list[Tile], stage: int, count: int) -> None:
        self.grid, self._count = tiles[0].features[stage].shape[:2], count
        self.patches = np.stack([tile.features[stage].reshape(np.prod(self.grid), -1) for tile in tiles])
        random, good = np.random.default_rng(0), np.flatnonzero([tile.part.is_clean for tile in tiles])
        places = random.permutation(len(good) * self.patches.shape[1])[:_MOST_PATCHES]
        self._owners = good[places % len(good)]  # the tile of each patch in the sample
        self._sample = self.patches[self._owners, places // len(good)].astype(np.float32)
        centres = self._sample[:count]
        for _ in range(_ROUNDS):
            self._clusters = nearest(self._sample, centres)[1]
            centres = self.prototypes(np.ones(len(tiles), bool))

    def prototypes(self, taught: np.ndarray) -> np.ndarray:  # [tiles] bool -> [count, channels]
        """Gives each cluster's mean over these tiles. An empty cluster repeats another."""
        clusters = np.where(taught[self._owners], self._clusters, -1)  # TensorFlow leaves out -1
        means = tf.math.unsorted_segment_sum(self._sample, clusters, self._count).numpy()
        sizes = np.bincount(clusters[clusters >= 0], minlength=self._count)
        return np.resize(means[sizes > 0] / sizes[sizes > 0, None].astype(np.float32), means.shape)


def nearest(patches: np.ndarray, prototypes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives each patch's squared distance from the nearest prototype, and which that is."""
    halves, found = np.square(prototypes).sum(1) / 2, []
    for start in range(0, len(patches), _PATCHES_AT_ONCE):
        gaps = patches[start : start + _PATCHES_AT_ONCE] @ prototypes.T
        found.append(np.subtract(halves, gaps, out=gaps).argmin(1))
    indices = np.concatenate(found)
    return np.square(patches - prototypes[indices]).sum(1), indices


def _measure(tiles: list[Tile], stages: list[_Stage], suspects: list[Part]) -> dict[Part, float]:
    """Sets each tile's distances, from the prototypes of the other folds. Gives each part's greatest."""
    groups = dict.fromkeys(tile.part.group for tile in sorted(tiles, key=lambda tile: not tile.part.is_clean))
    fold_of = dict(zip(groups, itertools.cycle(range(_FOLDS))))
    folds = np.array([fold_of[tile.part.group] for tile in tiles])
    taught = np.array([tile.part.is_clean and tile.part not in suspects for tile in tiles])
    if len(set(folds[taught])) == 1:  # all are one group, so the best that can be done is to part them
        folds = np.arange(len(tiles)) % _FOLDS
    for tile in tiles:
        tile.distances = []
    for stage, fold in itertools.product(stages, np.unique(folds)):
        prototypes = stage.prototypes(taught & (folds != fold))
        for at in np.flatnonzero(folds == fold):
            distances = nearest(stage.patches[at].astype(np.float32), prototypes)[0]
            tiles[at].distances.append(np.log(np.maximum(distances, LEAST_DISTANCE)).reshape(stage.grid))
    peaks: dict[Part, float] = {}
    for tile in tiles:
        peaks[tile.part] = max(peaks.get(tile.part, -np.inf), float(tile.distance_map().max()))
    return peaks


def _suspects(peaks: dict[Part, float]) -> list[Part]:
    typical = np.median(list(peaks.values()))
    deviation = 1.48 * np.median(np.abs(np.array(list(peaks.values())) - typical))  # which a few defects don't move
    oddest = sorted(peaks, key=lambda part: -peaks[part])[: round(_MOST_SUSPECTS * len(peaks))]
    return [part for part in oddest if peaks[part] > typical + _SUSPECT_DEVIATIONS * deviation]
