"""assets.extra/training.json: the pairs and settings that a model was made from. It has no file names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from maskline.modules.config.schema import Config
from maskline.modules.data.description import ClassInfo, Description, Stored
from maskline.modules.data.labels.class_list import match_classes
from maskline.modules.data.survey.inventory import Entry, labels_digest
from maskline.modules.planning.fingerprint import resolved_settings

TRAINING_FILE = "assets.extra/training.json"
PairKey = tuple[str, str]  # the digests of the picture and of its labels


class RecordedPair(Stored):
    """Of a model that the first release stored, less is known."""

    image: str
    split: str
    labels: str = ""  # empty if unknown
    mask: str = ""
    classes: tuple[int, ...] | None = None  # of each value in the mask


class TrainingRecord(Stored):
    classes: tuple[ClassInfo, ...]
    pairs: tuple[RecordedPair, ...] = ()
    settings: dict[str, Any] = {}  # empty if unknown

    @classmethod
    def of(cls, inventory: Sequence[Entry], data: Description, config: Config) -> "TrainingRecord":
        weights = {"data.sources.weight": list(data.source_weights)} if data.source_weights else {}
        return cls.model_validate(
            {"classes": data.classes, "pairs": inventory, "settings": resolved_settings(config) | weights}
        )

    def keys(self, classes: Sequence[ClassInfo] | None = None) -> list[PairKey]:
        """For each pair, as a model with these classes knows it. So giving the classes names relabels nothing."""
        matches = match_classes(self.classes, classes or self.classes)
        names = [
            own.name if at is None or not classes else classes[at].name
            for own, at in zip(self.classes, matches, strict=True)
        ]
        return [
            (pair.image, pair.labels if pair.classes is None else labels_digest(pair.mask, pair.classes, names))
            for pair in self.pairs
        ]

    def tested_alike(self, earlier: "TrainingRecord") -> tuple[frozenset[str], int]:
        """The pictures that `earlier` was tested on and whose labels are still the same; and how many have others."""
        before = {(pair.image, pair.labels) for pair in earlier.pairs if pair.split == "test"}
        now = set(self.keys(earlier.classes))
        same = frozenset(image for image, _ in before & now)
        return same, len(({image for image, _ in before} & {image for image, _ in now}) - same)


def read_training_record(model: Path) -> TrainingRecord | None:
    """None if it is missing or damaged. The run that trained the model has the same facts: see stored_runs.py."""
    try:
        return TrainingRecord.model_validate_json((model / TRAINING_FILE).read_bytes())
    except (OSError, ValidationError):
        return None
