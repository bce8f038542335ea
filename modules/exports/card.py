"""assets.extra/maskline.json: all that a client needs to know of a served model."""

import base64
import json
import math
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from pydantic import ValidationError

from maskline.modules.data.decoding.codes import MaskValue
from maskline.modules.data.description import ClassInfo, Description, Slicing, Stored, UsualRange
from maskline.modules.data.statistics import median_and_deviation
from maskline.modules.errors import InputError
from maskline.modules.preprocessing.geometry import Geometry, Padding

_CHANNELS = 384  # of the features, at most: the last ones, which are of the deepest stage
_ENOUGH_TO_CALIBRATE = 20  # validation images
_DEVIATIONS = 3  # above the typical distance, where the limit lies
_LEAST_MARGIN, _LEAST_DISTANCE = 1.5, 0.01

CARD_FILE = "assets.extra/maskline.json"
MODEL_FORMAT = (
    2  # that of a model with a least score, prototypes, objects or slices, which an earlier release would misread
)
SCORE_TEMPERATURE = 2.0
OBJECT_MAPS = ("depth", "flow_y", "flow_x")  # the depth as a logit, and the direction in which it grows


def embedding_of(features: np.ndarray) -> np.ndarray:  # [height, width, channels] -> [channels], of length 1
    mean = features[..., -_CHANNELS:].astype(np.float32, copy=False).mean((0, 1))
    return mean / (np.linalg.norm(mean) or 1)


@lru_cache(maxsize=2)
def _unpacked(embeddings: str, channels: int) -> np.ndarray:
    return np.frombuffer(base64.b64decode(embeddings), "<f2").reshape(-1, channels).astype(np.float32)


class Neighbours(Stored):
    """An image's distance is one less its embedding's cosine with the nearest of these."""

    embeddings: str  # float16 [images, channels], in base64
    channels: int
    typical: float  # the distance of an image that the model has not seen
    limit: float

    @property
    def matrix(self) -> np.ndarray:
        return _unpacked(self.embeddings, self.channels)

    def distance(self, embedding: np.ndarray) -> float:
        return 1 - float(np.einsum("ic,c->i", self.matrix, embedding).max())

    @classmethod
    def of(cls, training: np.ndarray, validation: np.ndarray) -> "Neighbours":  # [images, channels] each
        distances = 1 - (validation @ training.T).max(1)
        if len(validation) < _ENOUGH_TO_CALIBRATE and len(training) > 1:  # each training image against the others too
            distances = np.append(distances, 1 - (training @ training.T - 2 * np.eye(len(training))).max(1))
        typical, deviation = median_and_deviation(distances)
        limit = max(typical + _DEVIATIONS * deviation, _LEAST_MARGIN * typical, typical + _LEAST_DISTANCE)
        packed = base64.b64encode(training.astype("<f2").tobytes()).decode()
        return cls(embeddings=packed, channels=training.shape[1], typical=typical, limit=limit)


class TrainingSummary(Stored):
    appearance: dict[str, UsualRange]
    smallest_size: tuple[int, int]
    largest_size: tuple[int, int]
    neighbours: Neighbours | None = None  # None for a network whose features Maskline doesn't know


def logit_offset(threshold: float) -> float:
    """Gives what is taken off a class's logit, so that it needs this probability against the background alone."""
    return math.log(threshold / (1 - threshold))


def thresholds_below(min_score: float, thresholds: dict[str, float], names: list[str]) -> dict[str, float]:
    """Lowers the thresholds as far as is needed for every part that reaches this score to have something marked."""
    most = 0.5 if min_score >= 0 else float(f"{1 / (1 + math.exp(min(1 - min_score, 80))):.2g}")
    lowered = {name: min(thresholds.get(name, 0.5), most) for name in names}
    return {name: value for name, value in lowered.items() if value != 0.5}


class Normalisation(Stored):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


class Evidence(Stored):
    """The scores of parts that the model has not learned from, lowest first."""

    good: tuple[float, ...]
    defective: tuple[float, ...] = ()


class ObjectThresholds(Stored):
    """How the maps become objects. A depth runs from 0 at an object's outline to 1 in its middle."""

    core: float = 0.4  # pixels that are this deep, and that touch, are of one object
    agreement: float = 0.3  # an object is dropped if the flow fits its outline less well than this; 1 is a perfect fit
    min_area: int = 0


class Card(Stored):
    format_version: int = 1
    task: str = "classes"  # what the network's outputs mean
    classes: tuple[ClassInfo, ...]  # in the order of the model's class indices
    background: int
    ignored_values: tuple[MaskValue, ...]
    channels: int
    dtype: str
    geometry: Geometry
    normalisation: Normalisation
    thresholds: dict[str, float] = {}  # by class; 0.5 for any other
    min_region: dict[str, int] = {}  # by class: an 8-connected region of fewer pixels becomes background
    min_score: float | None = None  # the mask of a part with a lower score is all background
    score_area: float | None = None  # in pixels: marking more than this adds nothing to a part's score
    objects: ObjectThresholds | None = None  # only if the network gives OBJECT_MAPS after the classes' logits
    slicing: Slicing | None = None  # only if it has learned from stacks
    evidence: Evidence | None = None  # on which that was set
    held_back: tuple[str, ...] = ()  # the digests of the good parts that its U-Net has not learned from
    network: dict[str, Any] = {}  # the `model` settings that the weights fit
    views: int = 0  # train.views, which the next plan keeps, so that it encodes only new images
    padding: Padding = "zeros"  # a card without this field is of a model that pads with zeros
    fingerprint: str
    data_digest: str
    weights_fingerprint: str | None = None  # the same for models that differ only in thresholds and smallest regions
    trained_on_validation: bool = False
    pixel_size: str | None = None  # data.pixel_size, for images that state no scale
    is_taught: bool = False  # it has also learned from unlabelled images, as a teacher labelled them
    training_summary: TrainingSummary | None = None

    @property
    def keeps_features(self) -> bool:
        """Whether the network's features are needed, to hold them against those of the training images."""
        return bool(self.training_summary and self.training_summary.neighbours)

    @property
    def has_prototypes(self) -> bool:
        return bool(self.network.get("prototypes"))

    @property
    def own_channels(self) -> int:
        """The channels of an image, without those of its neighbouring slices."""
        return self.slicing.channels if self.slicing and not self.slicing.is_plain else self.channels

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(item.name for item in self.classes)

    @property
    def outputs(self) -> tuple[str, ...]:
        """Names each channel of the network's output."""
        return (*self.class_names, *(OBJECT_MAPS if self.objects else ()))

    @property
    def logit_offsets(self) -> list[float]:
        return [logit_offset(self.thresholds.get(item.name, 0.5)) for item in self.classes]

    @classmethod
    def describing(cls, description: Description, **fields: Any) -> "Card":
        shared = ("task", "classes", "background", "ignored_values", "channels", "dtype", "slicing")
        fields |= {"objects": ObjectThresholds()} if description.has_objects else {}
        return cls(data_digest=description.digest, **{key: getattr(description, key) for key in shared}, **fields)


AnyCard = TypeVar("AnyCard", bound=Card)


def parse_card(kind: type[AnyCard], fields: dict[str, Any], model: Path) -> AnyCard:
    if fields["format_version"] > MODEL_FORMAT:
        raise InputError(f"{model} was made by a later release of Maskline.\nUpgrade Maskline to use it.")
    return kind.model_validate(fields)


def read_card(model: Path) -> Card:
    try:
        return parse_card(Card, json.loads((model / CARD_FILE).read_bytes()), model)
    except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
        raise InputError(
            f"{model} is not a Maskline model: its {CARD_FILE} is missing or damaged.\n"
            "Give a version number, or a folder such as maskline-work/serving/1."
        ) from error


def model_digest(model: Path) -> str:
    """Digests all that decides a model's answers. A missing file counts as empty."""
    digest = xxhash.xxh3_128()
    for path in (model / "saved_model.pb", model / CARD_FILE, *sorted(model.glob("variables/variables*"))):
        digest.update(xxhash.xxh3_128_digest(path.read_bytes() if path.is_file() else b""))
    return digest.hexdigest()
