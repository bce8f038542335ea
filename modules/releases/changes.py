"""What a release changed, and whether another model still carries that change."""

from typing import Any

from maskline.modules.data.description import ClassInfo, Stored
from maskline.modules.digests import digest
from maskline.modules.releases.training_record import PairKey, TrainingRecord


class Change(Stored):
    """At most one of the last four is set: the first that had any bearing on the model."""

    classes: tuple[ClassInfo, ...] = ()
    pairs: tuple[PairKey, ...] = ()  # added or relabelled
    removed: tuple[str, ...] = ()  # pictures
    settings: dict[str, Any] = {}  # their new values; None for one that was left open again
    recipe: str = ""  # of a release that was only trained again

    def pairs_in(self, record: TrainingRecord) -> list[int]:
        """The positions of the record's pairs that are part of this change."""
        own = set(self.pairs)
        return [at for at, key in enumerate(record.keys(self.classes)) if key in own or (key[0], "") in own]

    def settings_in(self, record: TrainingRecord) -> dict[str, Any]:
        kept = {name: value for name, value in self.settings.items() if record.settings.get(name) == value}
        return kept if record.settings else {}

    def is_carried_by(self, record: TrainingRecord) -> bool:
        """Whether most of it is still there."""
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
    settings = {own: after.settings.get(own) for own in names if before.settings.get(own) != after.settings.get(own)}
    if len(settings) > 1:
        settings.pop("seed", None)  # or another seed would count as mending
    return Change(settings=settings) if settings else Change(recipe=_recipe(after))


def _recipe(record: TrainingRecord) -> str:
    learned = sorted((pair.image, pair.labels) for pair in record.pairs if pair.split != "test")
    return digest([learned, {name: value for name, value in record.settings.items() if name != "seed"}])
