"""assets.extra/training.json: the pairs and settings that a model was made from, and what changed between two."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from maskline.modules.config.schema import Config
from maskline.modules.data.description import ClassInfo, Description, Stored
from maskline.modules.data.labels.mapping import match_classes
from maskline.modules.data.survey.inventory import Entry, labels_digest
from maskline.modules.files import digest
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
    ranges: dict[str, tuple[float, float]] = {}  # of the images' statistics, such as `brightness`; empty if unknown

    @classmethod
    def of(cls, inventory: Sequence[Entry], data: Description, config: Config) -> "TrainingRecord":
        weights = {"data.sources.weight": list(data.source_weights)} if data.source_weights else {}
        return cls.model_validate(
            {"classes": data.classes, "pairs": inventory, "settings": resolved_settings(config) | weights}
        )

    def keys(self, classes: Sequence[ClassInfo] | None = None) -> list[PairKey]:
        """Gives each pair's key, as a model with these classes knows it. So giving the classes names relabels
        nothing."""
        matches = match_classes(self.classes, classes or self.classes)
        names = [
            info.name if at is None or not classes else classes[at].name
            for info, at in zip(self.classes, matches, strict=True)
        ]
        return [
            (pair.image, pair.labels if pair.classes is None else labels_digest(pair.mask, pair.classes, names))
            for pair in self.pairs
        ]

    def tested_alike(self, earlier: "TrainingRecord") -> tuple[frozenset[str], int]:
        """Gives the pictures that `earlier` was tested on and whose labels are still the same; and how many have
        others."""
        before = {(pair.image, pair.labels) for pair in earlier.pairs if pair.split == "test"}
        now = set(self.keys(earlier.classes))
        same = frozenset(image for image, _ in before & now)
        return same, len(({image for image, _ in before} & {image for image, _ in now}) - same)


def read_training_record(model: Path) -> TrainingRecord | None:
    """Reads a model's record, or gives None if it is missing or damaged. upgrades.py can then find the facts
    elsewhere."""
    try:
        return TrainingRecord.model_validate_json((model / TRAINING_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


class Change(Stored):
    """At most one of the last four is set: the first that had any bearing on the model."""

    classes: tuple[ClassInfo, ...] = ()
    pairs: tuple[PairKey, ...] = ()  # added or relabelled
    removed: tuple[str, ...] = ()  # pictures
    settings: dict[str, Any] = {}  # their new values; None for one that was left open again
    recipe: str = ""  # of a release that was only trained again

    def pairs_in(self, record: TrainingRecord) -> list[int]:
        """Gives the positions of the record's pairs that are part of this change."""
        changed = set(self.pairs)
        return [at for at, key in enumerate(record.keys(self.classes)) if key in changed or (key[0], "") in changed]

    def settings_in(self, record: TrainingRecord) -> dict[str, Any]:
        kept = {name: value for name, value in self.settings.items() if record.settings.get(name) == value}
        return kept if record.settings else {}

    def is_carried_by(self, record: TrainingRecord) -> bool:
        """Says whether most of it is still there."""
        if self.pairs:
            return 2 * len({record.pairs[at].image for at in self.pairs_in(record)}) > len(dict(self.pairs))
        if self.removed:
            return 2 * len(set(self.removed) - {pair.image for pair in record.pairs}) > len(self.removed)
        if self.settings:
            return 2 * len(self.settings_in(record)) > len(self.settings)
        return self.recipe == _recipe(record)


def change_between(before: TrainingRecord, after: TrainingRecord) -> Change:
    known, pictures = set(before.keys()), {pair.image for pair in before.pairs}
    knows_tests = any(pair.split == "test" for pair in before.pairs)

    def is_new(image: str, labels: str) -> bool:
        return image not in pictures or bool(labels and known.isdisjoint([(image, labels), (image, "")]))

    new = [
        pair
        for pair, key in zip(after.pairs, after.keys(before.classes), strict=True)
        if is_new(*key) and (knows_tests or pair.split != "test")
    ]
    if any(pair.split != "test" for pair in new):
        return Change(classes=after.classes, pairs=tuple(sorted({(pair.image, pair.labels) for pair in new})))
    learned = {pair.image for pair in before.pairs if pair.split != "test"}
    if removed := learned - {pair.image for pair in after.pairs}:
        return Change(removed=tuple(sorted(removed)))

    names = sorted(before.settings.keys() | after.settings.keys()) if before.settings and after.settings else []
    settings = {
        name: after.settings.get(name) for name in names if before.settings.get(name) != after.settings.get(name)
    }
    if len(settings) > 1:
        settings.pop("seed", None)  # or another seed would count as mending
    return Change(settings=settings) if settings else Change(recipe=_recipe(after))


def _recipe(record: TrainingRecord) -> str:
    learned = sorted((pair.image, pair.labels) for pair in record.pairs if pair.split != "test")
    return digest([learned, {name: value for name, value in record.settings.items() if name != "seed"}])
