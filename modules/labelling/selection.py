"""Looks at unlabelled images, and picks those that are most worth labelling."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.decoding import nodata
from maskline.modules.data.decoding.pair_facts import picture_digest, thumbnail_of
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.overlays import to_rgb
from maskline.modules.data.survey.duplicates import has_duplicate, usual_detail
from maskline.modules.events import Listener
from maskline.modules.exports.card import embedding_of
from maskline.modules.inference.model import Model
from maskline.modules.inference.predictor import at_working_size, logits_in_bands
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.unfamiliarity import Examination
from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.pretrained import fetch_encoder
from maskline.modules.planning.encoders import USUAL
from maskline.modules.tasks.decoding import softmax

UNLIKE, UNCERTAIN = "unlike anything labelled", "the model is uncertain"
ODD = "most unlike the good parts"
_COMPARED = 2000  # images, among which the most typical are looked for
_ALIKE = 0.1  # of the usual distance between images; two that are closer count as duplicates
_SHORTLIST, _SHORTLIST_SHARE = 3, 0.15  # times the count, and of the images at most
_RARE_TURNS = 2  # for each turn of the other reasons
Turn = tuple[str, Callable[[], int]]
_SIDE = 192  # at which a pretrained encoder sees each image
_STEP = 2  # every second pixel says as much of the model's doubt


@dataclass(frozen=True, slots=True)
class Impression:
    """The little that is kept of an image, so that memory stays level."""

    digest: bytes
    thumbnail: bytes
    embedding: np.ndarray  # float16, of length 1
    uncertainty: float = 0.0
    presence: np.ndarray | None = None  # [classes]: how far each leads the others, where it does so most
    score: float = 0.0  # the most that any leads the background


@dataclass(frozen=True)
class AlreadyLabelled:
    digests: frozenset[bytes]
    thumbnails: Sequence[bytes]
    embeddings: np.ndarray | None  # [images, channels], of some of them


def select(
    pool: Sequence[Impression], labelled: AlreadyLabelled, rare: dict[int, str], count: int, only_oddest: bool = False
) -> list[tuple[int, str]]:
    """Positions in the pool, each with its reason. The reasons take turns. `rare` names the rare classes.

    `only_oddest` is for a model that knows no defect yet: the first need is to find some.
    """
    thumbnails = [image.thumbnail for image in pool]
    usual = usual_detail([*thumbnails, *labelled.thumbnails])
    copies = has_duplicate(thumbnails, labelled.thumbnails, usual)
    firsts = {image.digest: at for at, image in reversed(list(enumerate(pool)))}
    free = np.zeros(len(pool), bool)
    free[[at for digest, at in firsts.items() if digest not in labelled.digests and at not in copies]] = True
    if not free.any():
        return []
    coverage = _Coverage(np.array([image.embedding for image in pool], np.float32), labelled.embeddings, free)

    def highest(scores: Sequence[float]) -> Callable[[], int]:
        """Picks the most novel of the highest-scoring images, since the very highest are often one scene over and
        over."""
        ranked = np.argsort(-np.array(scores, float), kind="stable")
        length = max(1, min(_SHORTLIST * count, round(_SHORTLIST_SHARE * len(pool))))

        def pick() -> int:
            shortlist = ranked[free[ranked]][:length]
            return int(shortlist[(coverage.distances[shortlist] * np.linspace(1, 0.5, len(shortlist))).argmax()])

        return pick

    def oddest() -> int:
        return int(np.where(free, [image.score for image in pool], -np.inf).argmax())

    by_class = [
        (
            f"likely to hold the rare class {name}",
            highest([image.presence[index] for image in pool if image.presence is not None]),
        )
        for index, name in rare.items()
    ]
    others = [(UNLIKE, lambda: coverage.most_typical_uncovered(free))]
    if pool[0].presence is not None:
        others.append((UNCERTAIN, highest([image.uncertainty for image in pool])))

    chosen: list[tuple[int, str]] = []
    turns = _turns([], [(ODD, oddest)]) if only_oddest else _turns(by_class, others)
    reason, pick = next(turns)
    while len(chosen) < count and free.any():
        free[at := pick()] = False
        earlier = [thumbnails[picked] for picked, _ in chosen]
        if not (coverage.is_repeat(at) or has_duplicate([thumbnails[at]], earlier, usual)):
            chosen.append((at, reason))
            coverage.add(at)
            reason, pick = next(turns)
    return chosen


def _turns(by_class: list[Turn], others: list[Turn]) -> Iterator[Turn]:
    rare = itertools.cycle(by_class)
    for other in itertools.cycle(others):
        yield from itertools.islice(rare, _RARE_TURNS)
        yield other


class _Coverage:
    """How far each image is from all that is labelled or chosen."""

    def __init__(self, embeddings: np.ndarray, known: np.ndarray | None, free: np.ndarray) -> None:
        self._embeddings, candidates = embeddings, np.flatnonzero(free)
        self._some = np.sort(np.random.default_rng(0).permutation(candidates)[:_COMPARED])
        self._between = 1 - embeddings[self._some] @ embeddings[self._some].T
        self.distances = np.full(len(embeddings), 2.0) if known is None else 1 - (embeddings @ known.T).max(1)
        self._to_chosen = np.full(len(embeddings), 2.0)
        nearest = np.where(np.eye(len(self._some), dtype=bool), 2, self._between).min(1)
        self._alike = _ALIKE * float(np.median(nearest)) if len(nearest) > 1 else 0.0

    def most_typical_uncovered(self, free: np.ndarray) -> int:
        """Picks the image that brings the others nearest. The furthest one would be an oddity, and teach little."""
        if not free[self._some].any():
            return int(np.where(free, self.distances, -np.inf).argmax())
        gains = np.maximum(self.distances[self._some].astype(np.float32) - self._between, 0).sum(1)
        return int(self._some[np.where(free[self._some], gains, -np.inf).argmax()])

    def is_repeat(self, at: int) -> bool:
        return bool(self._to_chosen[at] < self._alike)

    def add(self, at: int) -> None:
        self._to_chosen = np.minimum(self._to_chosen, 1 - self._embeddings @ self._embeddings[at])
        self.distances = np.minimum(self.distances, self._to_chosen)


Look = Callable[[Raster], Impression]


def by_model(model: Model) -> Look:
    def look(image: Raster) -> Impression:
        examination, card = Examination(model), model.card
        scene = at_working_size(Scene.of(image, card), card.geometry)
        presence, doubt, marked = np.full(len(card.classes), -np.inf), 0.0, 0.0
        for logits in logits_in_bands(examination.network, scene, card.geometry):
            logits = logits[: len(card.classes), ::_STEP, ::_STEP]
            presence = np.maximum(presence, (logits - logits[card.background]).max((1, 2)))
            probabilities = softmax(logits)
            doubt += float((1 - probabilities.max(0)).sum())
            marked += float((1 - probabilities[card.background]).sum()) + 0.01 * probabilities[0].size
        if not np.isfinite(presence).all():
            raise UnreadableError("makes the model answer NaN or infinity")
        thumbnail, score = thumbnail_of(image), float(np.delete(presence, card.background).max())
        tiles = np.array(examination.embeddings)
        embedding = embedding_of(tiles[None]) if len(tiles) else _of_thumbnail(thumbnail)
        return Impression(
            picture_digest(image), thumbnail, embedding.astype(np.float16), doubt / marked, presence, score
        )

    return look


def by_thumbnail(image: Raster) -> Impression:
    thumbnail = thumbnail_of(image)
    return Impression(picture_digest(image), thumbnail, _of_thumbnail(thumbnail).astype(np.float16))


def _of_thumbnail(thumbnail: bytes) -> np.ndarray:
    pixels = np.frombuffer(thumbnail, np.uint8).reshape(16, 2, 16, 2).mean((1, 3))
    return embedding_of((pixels - pixels.mean()).reshape(1, 1, -1))


def by_encoder(stated: ModelConfig, listener: Listener) -> Look:
    encoder = encoder_named(stated.encoder if stated.has_encoder else USUAL)
    config = ModelConfig.model_validate(
        {"encoder": encoder.name, "encoder_weights": stated.encoder_weights or encoder.weights}
    )
    weights = fetch_encoder(config, listener)

    import tensorflow as tf

    from maskline.modules.models.network import build_encoder, features_name
    from maskline.modules.training.setup.job_planner import load_encoder

    network = build_encoder(config, 3)
    load_encoder(network, weights, config)
    run = tf.function(network, autograph=False).get_concrete_function(tf.TensorSpec([1, _SIDE, _SIDE, 3]))

    def look(image: Raster) -> Impression:
        small = Image.fromarray(to_rgb(nodata.filled(image))).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
        pixels = (np.asarray(small)[None] - np.array(encoder.mean)) / encoder.deviation
        features = run(tf.constant(pixels, tf.float32))[features_name(encoder.strides[-1])][0].numpy()
        return Impression(picture_digest(image), thumbnail_of(image), embedding_of(features).astype(np.float16))

    return look
