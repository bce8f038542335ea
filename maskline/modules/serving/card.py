"""assets.extra/maskline.json: all that a client needs to know of a served model."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from maskline.modules.data.codes import MaskValue
from maskline.modules.data.description import ClassInfo, Description, Stored
from maskline.modules.errors import InputError

CARD_FILE = "assets.extra/maskline.json"
MODEL_FORMAT = 1


class Geometry(Stored):
    mode: Literal["resize"] = "resize"  # the whole image is brought to this size
    height: int
    width: int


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
    thresholds: dict[str, float] = {}  # empty: the likeliest class wins
    fingerprint: str
    data_digest: str

    @classmethod
    def describing(cls, description: Description, **fields: Any) -> "Card":
        shared = ("classes", "background", "ignored_values", "channels", "dtype")
        return cls(data_digest=description.digest, **{key: getattr(description, key) for key in shared}, **fields)


def read_card(model: Path) -> Card:
    path = model / CARD_FILE
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > MODEL_FORMAT:
            raise InputError(f"{model} was made by a later release of Maskline.\nUpgrade Maskline to use it.")
        return Card.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
        raise InputError(
            f"{model} is not a Maskline model: its {CARD_FILE} is missing or damaged.\n"
            "Give a version number, or a folder such as maskline-work/serving/1."
        ) from error
