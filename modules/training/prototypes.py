"""Finds the prototypes of good parts and of defects, and how far each good part lies from those of the others."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np
from PIL import Image
from scipy import sparse

from maskline.modules import events
from maskline.modules.config.model import ModelConfig
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.statistics import median_and_deviation
from maskline.modules.environment import usable_cores
from maskline.modules.events import Listener
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.inference.runtimes import onnxruntime_network
from maskline.modules.models.anomalies import (
    DEFECT_PROTOTYPES,
    DEFECT_WEIGHT,
    LEAST_DISTANCE,
    patch_features,
    prototypes_name,
)
from maskline.modules.models.encoders import ANOMALY_ENCODER, ANOMALY_PREFIX, encoder_named
from maskline.modules.models.network import Weights, named_weights
from maskline.modules.models.transformer import NORM_EPSILON
from maskline.modules.planning.anomalies import LEAST_ENCODED, MOST_DEFECTS, MOST_GOOD_PARTS
from maskline.modules.preprocessing.geometry import Geometry
from maskline.modules.training.features import view_key
from maskline.modules.training.input.parts import Part, pairs_of, parts_in
from maskline.modules.training.input.records import tile_windows
from maskline.modules.training.job import Job
from maskline.modules.training.setup.job_planner import load_encoder

_ROUNDS = 3
_MOST_PATCHES, _PATCHES_AT_ONCE = 40_000, 2048  # that the search for prototypes looks at
_ENCODING_SHARE = 0.65  # of the time
_DEVIATIONS = 4.0
_MARKED = 0.3  # of a patch, for it to stand for a defect
_MOST_SUSPECTS, _MOST_RELATIVES = 0.1, 0.25  # of the parts


@dataclass
class Tile:
    """An image, or a piece of a large one."""

    part: Part
    key: str
    features: list[np.ndarray]  # by stage: float16 [rows, columns, channels]
    marked: np.ndarray | None = None  # [rows, columns]: the share of each patch that is labelled as a defect
    distances: np.ndarray = field(init=False)  # [rows, columns]: the sum of NearestPrototype's over the stages
    relatives: set[Part] = field(init=False)  # whose photos may show the same part


@dataclass(frozen=True)
class Prototypes:
    """No tile's distances are from prototypes that its own part, or a relative, has helped to make."""

    weights: Weights  # of the encoder and the prototypes, by their names in the whole network
    tiles: dict[str, Tile]  # by key
    peaks: dict[Part, float]  # each part's greatest distance from the good parts
    suspects: list[Part]  # good parts that are so odd that they were left out

    @property
    def good_parts(self) -> list[Part]:
        """The oddest first, without the suspects."""
        good = (part for part in self.peaks if part.is_clean and part not in self.suspects)
        return sorted(good, key=lambda part: -self.peaks[part])

    @property
    def patch_fill(self) -> float:
        """The share of its patches that one of the wider labelled defects fills."""
        marked = [tile.marked for tile in self.tiles.values() if tile.marked is not None and tile.marked.any()]
        return float(np.quantile([np.average(shares, weights=shares) for shares in marked] or [1], 0.75))


def find_prototypes(job: Job, seconds: float | None, listener: Listener) -> Prototypes:
    """Looks at as many good parts as the time allows, up to a limit. Those that are held back come first."""
    files, deadline = job.train_files + job.validation_files, time.monotonic() + _ENCODING_SHARE * (seconds or np.inf)
    parts, encoder = parts_in(files), _load_encoder(job)
    good = sorted((part for part in parts if part.is_clean), key=lambda part: part.key not in job.held_back)
    defects = [part for part in parts if not part.is_clean][:MOST_DEFECTS]
    wanted, tiles = [*defects, *good[:MOST_GOOD_PARTS]], list[Tile]()
    for done, of_part in enumerate(_encoded(job, encoder, wanted), start=1):
        tiles += of_part
        listener(events.progress("Looking at the good parts", done, len(wanted)))
        if done >= len(defects) + LEAST_ENCODED and (time.monotonic() > deadline or len(tiles) >= 2 * MOST_GOOD_PARTS):
            break

    assert job.plan.model.prototypes
    by_stage, peaks, suspects = cluster_patches(tiles, job.plan.model.prototypes)
    weights = {ANOMALY_PREFIX + name: weight.numpy() for name, weight in named_weights(encoder).items()}
    weights |= {f"{prototypes_name(stage)}-prototypes": prototypes for stage, prototypes in enumerate(by_stage)}
    for stage in range(len(by_stage)) if job.task.is_supervised else ():
        weights[f"{prototypes_name(stage, of_defects=True)}-prototypes"] = defect_prototypes(tiles, stage)
    return Prototypes(weights, {tile.key: tile for tile in tiles}, peaks, suspects)


def cluster_patches(tiles: list[Tile], count: int) -> tuple[list[np.ndarray], dict[Part, float], list[Part]]:
    """Sets each tile's relatives and distances. Gives each stage's prototypes, each part's peak, and the suspects."""
    stages = [_Stage(tiles, stage, count) for stage in range(len(tiles[0].features))]
    taught, related = np.array([tile.part.is_clean for tile in tiles]), _related(tiles, stages[0].patches)
    peaks = _measure(tiles, stages, taught, related)
    if suspects := _suspects({part: peak for part, peak in peaks.items() if part.is_clean}):
        taught &= [tile.part not in suspects for tile in tiles]
        peaks = _measure(tiles, stages, taught, related)
    for tile, row in zip(tiles, related, strict=True):
        tile.relatives = {tiles[at].part for at in np.flatnonzero(row)}
    return [stage.prototypes(stage.sums(taught)) for stage in stages], peaks, suspects


def _load_encoder(job: Job) -> keras.Model:
    """Gives the model from a normalised image to its stages' features, side by side."""
    assert job.anomaly_weights
    image = keras.Input((None, None, job.card.channels))
    encoder = keras.Model(image, keras.layers.Concatenate(name="stages")(patch_features(image, job.plan.model)))
    config = ModelConfig(encoder=ANOMALY_ENCODER, encoder_weights=encoder_named(ANOMALY_ENCODER).weights)
    load_encoder(encoder, Path(job.anomaly_weights).read_bytes(), config)
    return encoder


def _encoded(job: Job, encoder: keras.Model, parts: list[Part]) -> Iterator[list[Tile]]:
    """Gives each part's tiles. ONNX Runtime encodes a lone image twice as quickly as TensorFlow."""
    any_size = job.card.model_copy(update={"geometry": Geometry(mode="tiles", height=0, width=0)})
    encode = onnxruntime_network(to_onnx(encoder, any_size), usable_cores())
    ends = np.cumsum([stage.shape[-1] for stage in encoder.get_layer("stages").input])[:-1]

    def tile(part: Part, pixels: np.ndarray, mask: np.ndarray) -> Tile:
        features = encode(pixels[None])[0].astype(np.float16)
        marked = Image.fromarray(((mask != job.card.background) & (mask != IGNORE)).astype(np.float32))
        shares = np.asarray(marked.resize((features.shape[1], features.shape[0]), Image.Resampling.BOX))
        return Tile(part, view_key(pixels), np.split(features, ends, -1), shares)

    for part, image, mask in pairs_of(job, parts):
        yield [tile(part, np.ascontiguousarray(image[window]), mask[window]) for window in tile_windows(job, image)]


def defect_prototypes(tiles: list[Tile], stage: int) -> np.ndarray:  # -> [DEFECT_PROTOTYPES, channels]
    """Picks patches of the labelled defects, and moves each tile's distances by how near it comes to them."""
    marked = [
        tile.features[stage][tile.marked >= min(_MARKED, tile.marked.max())]
        for tile in tiles
        if tile.marked is not None and tile.marked.any()
    ]
    prototypes = np.zeros((DEFECT_PROTOTYPES, tiles[0].features[stage].shape[-1]), np.float32)  # equally far from all
    if marked:
        random, share = np.random.default_rng(0), -(-DEFECT_PROTOTYPES // len(marked))  # a small defect counts as much
        picked = np.concatenate([random.permutation(patches)[:share] for patches in marked])
        prototypes = np.resize(_unit_length(picked), prototypes.shape)
    for tile in tiles:
        patches = _unit_length(tile.features[stage].reshape(-1, prototypes.shape[1]))
        tile.distances += DEFECT_WEIGHT * _log_distances(patches, prototypes).reshape(tile.distances.shape)
    return prototypes


def _unit_length(patches: np.ndarray) -> np.ndarray:  # [patches, channels]
    return patches / np.sqrt(np.square(patches, dtype=np.float32).sum(1, keepdims=True) + NORM_EPSILON)


def _log_distances(patches: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(nearest(patches.astype(np.float32, copy=False), prototypes)[0], LEAST_DISTANCE))


class _Stage:
    """Clusters one stage's good patches by k-means. Prototypes can then be made from any subset of the tiles."""

    def __init__(self, tiles: list[Tile], stage: int, count: int) -> None:
        self.grid, self._count = tiles[0].features[stage].shape[:2], count
        self.patches = np.stack([tile.features[stage].reshape(np.prod(self.grid), -1) for tile in tiles])
        for patches in self.patches:
            patches[:] = _unit_length(patches)
        random, good = np.random.default_rng(0), np.flatnonzero([tile.part.is_clean for tile in tiles])
        places = random.permutation(len(good) * self.patches.shape[1])[:_MOST_PATCHES]
        self._owners = good[places % len(good)]  # the tile of each patch in the sample
        self._sample = self.patches[self._owners, places // len(good)].astype(np.float32)
        centres = self._sample[:count]
        for _ in range(_ROUNDS):
            self._clusters = nearest(self._sample, centres)[1]
            centres = self.prototypes(self.sums(np.ones(len(tiles), bool)))

    def sums(self, chosen: np.ndarray) -> np.ndarray:  # [tiles] bool -> [count, 1 + channels]
        """Gives each cluster's size, and the sum of its patches, among these tiles."""
        places = np.flatnonzero(chosen[self._owners])
        members = sparse.csr_matrix(
            (np.ones(len(places), np.float32), (self._clusters[places], places)), (self._count, len(self._sample))
        )
        return np.hstack([np.asarray(members.sum(1)), members @ self._sample])

    def prototypes(self, sums: np.ndarray) -> np.ndarray:  # -> [count, channels]
        """Gives each cluster's mean. An empty cluster repeats another."""
        filled = sums[sums[:, 0] > 0]
        return np.resize(filled[:, 1:] / filled[:, :1], (self._count, sums.shape[1] - 1))


def nearest(patches: np.ndarray, prototypes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives each patch's squared distance from the nearest prototype, and which that is."""
    halves, found = np.square(prototypes).sum(1) / 2, []
    for start in range(0, len(patches), _PATCHES_AT_ONCE):
        gaps = patches[start : start + _PATCHES_AT_ONCE] @ prototypes.T
        found.append(np.subtract(halves, gaps, out=gaps).argmin(1))
    indices = np.concatenate(found)
    return np.square(patches - prototypes[indices]).sum(1), indices


def _related(tiles: list[Tile], patches: np.ndarray) -> np.ndarray:  # -> [tiles, tiles] bool
    """Says which tiles may show the same part: those of one group, and those with the same details in the same places.

    Features find a part under another light, where the survey's thumbnails often don't.
    """
    details = patches[..., ::4].astype(np.float32)
    details -= details.mean(0)  # what the fixture puts in every image
    details = (details - details.mean(1, keepdims=True)).reshape(len(tiles), -1)
    details /= np.maximum(np.linalg.norm(details, axis=1, keepdims=True), 1e-6)
    likeness, groups = details @ details.T, np.array([tile.part.group for tile in tiles])
    most_alike = likeness >= np.quantile(likeness, 1 - _MOST_RELATIVES, axis=1, keepdims=True)
    return (groups[:, None] == groups) | (most_alike & (likeness > _far_above(likeness.ravel())))


def _measure(tiles: list[Tile], stages: list[_Stage], taught: np.ndarray, related: np.ndarray) -> dict[Part, float]:
    """Sets each tile's distances, from the prototypes of the taught tiles that are not related to it."""
    for tile in tiles:
        tile.distances = np.zeros(stages[0].grid, np.float32)
    for stage in stages:
        total = stage.sums(taught)
        for at, tile in enumerate(tiles):
            # If all are one group, the best that can be done is to leave out the tile itself.
            own = related[at] if (taught & ~related[at]).any() else np.arange(len(tiles)) == at
            others = total - stage.sums(taught & own)
            # A cluster in which the others have under half of their usual share would not be there without this part.
            is_theirs = 2 * others[:, 0] * total[:, 0].sum() >= total[:, 0] * others[:, 0].sum()
            prototypes = stage.prototypes(others[is_theirs])
            tile.distances += _log_distances(stage.patches[at], prototypes).reshape(stage.grid)
    peaks: dict[Part, float] = {}
    for tile in tiles:
        peaks[tile.part] = max(peaks.get(tile.part, -np.inf), float(tile.distances.max()))
    return peaks


def _suspects(peaks: dict[Part, float]) -> list[Part]:
    limit = _far_above(np.array(list(peaks.values())))
    oddest = sorted(peaks, key=lambda part: -peaks[part])[: round(_MOST_SUSPECTS * len(peaks))]
    return [part for part in oddest if peaks[part] > limit]


def _far_above(values: np.ndarray) -> float:
    """Gives the limit for outliers, which the outliers themselves don't move."""
    typical, deviation = median_and_deviation(values)
    return typical + _DEVIATIONS * deviation
