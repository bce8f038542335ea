"""assets.extra/maskline.json: all that a client needs to know of a served model."""

import json
import math
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from pydantic import ValidationError

from maskline.modules.data.decoding.codes import MaskValue
from maskline.modules.data.description import ClassInfo, Description, Stored
from maskline.modules.errors import InputError
from maskline.modules.exports.training_summary import TrainingSummary
from maskline.modules.preprocessing.geometry import Geometry, Padding

CARD_FILE = "assets.extra/maskline.json"
MODEL_FORMAT = 1


def handicap(threshold: float) -> float:
    """What is taken off a class's logit, so that it needs this probability against the background alone."""
    return math.log(threshold / (1 - threshold))


class Normalisation(Stored):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


class Card(Stored):
    format_version: int = MODEL_FORMAT
    classes: tuple[ClassInfo, ...]  # in the order of the model's class indices
    background: int
    ignored_values: tuple[MaskValue, ...]
    channels: int
    dtype: str
    geometry: Geometry
    normalisation: Normalisation
    thresholds: dict[str, float] = {}  # by class; 0.5 for any other
    min_region: dict[str, int] = {}  # by class: an 8-connected region of fewer pixels becomes background
    network: dict[str, Any] = {}  # the `model` settings that the weights fit
    views: int = 0  # train.views, which the next plan keeps, so that it encodes only new images
    padding: Padding = "zeros"  # a card without this field is of a model that pads with zeros
    fingerprint: str
    data_digest: str
    weights_fingerprint: str | None = None  # the same for models that differ only in thresholds and smallest regions
    trained_on_validation: bool = False
    training_summary: TrainingSummary | None = None

    @property
    def keeps_features(self) -> bool:
        """Whether the network's features are needed, to hold them against those of the training images."""
        return bool(self.training_summary and self.training_summary.neighbours)

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(item.name for item in self.classes)

    @property
    def handicaps(self) -> list[float]:
        return [handicap(self.thresholds.get(item.name, 0.5)) for item in self.classes]

    @classmethod
    def describing(cls, description: Description, **fields: Any) -> "Card":
        shared = ("classes", "background", "ignored_values", "channels", "dtype")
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
    """Of all that decides a model's answers. A missing file counts as empty."""
    digest = xxhash.xxh3_128()
    for path in (model / "saved_model.pb", model / CARD_FILE, *sorted(model.glob("variables/variables*"))):
        digest.update(xxhash.xxh3_128_digest(path.read_bytes() if path.is_file() else b""))
    return digest.hexdigest()
