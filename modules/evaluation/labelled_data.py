"""Reads labelled images outside the pipeline: from a data set, or from a run's own records."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import Description
from maskline.modules.data.labels.objects import classes_of
from maskline.modules.data.pairing.pairs import ClassTable, TableEntry
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.survey.aggregation import aggregate
from maskline.modules.data.survey.check import inspect_all
from maskline.modules.data.survey.discovery import discover
from maskline.modules.data.survey.samples import Sample, Survey, slices_of
from maskline.modules.data.survey.splits import NO_HISTORY, DataHistory
from maskline.modules.errors import InputError
from maskline.modules.evaluation.gate.verdict import why_incomparable
from maskline.modules.events import Listener, warning, with_progress
from maskline.modules.exports.card import Card
from maskline.modules.wording import counted


def survey_for(
    card: Card | None, config: DataConfig, listener: Listener, history: DataHistory = NO_HISTORY
) -> tuple[Survey, bool]:
    """Surveys the data, and says whether it is what the model was trained on."""
    sources = discover(config.with_settings({"unlabelled": ()}), listener, card.slicing if card else history.slicing)
    if card and card.objects and config.objects is None:
        config = config.model_copy(update={"objects": True})
    findings = inspect_all(sources, listener)
    survey = aggregate(sources, findings, config, history, training=False)
    if not card:
        return _told(survey, listener), False
    trained_on = bool(survey.description and survey.description.digest == card.data_digest)
    is_numbered = any(labels.numbered for labels in survey.labels.values())
    if not (trained_on or is_numbered or config.classes) and not any(source.found.table for source in sources):
        # A small set may lack a class or be mostly foreground, so the model's values are tried first.
        for source in sources:
            source.found.table = _table_of(card)
        by_model = aggregate(sources, findings, config, history, training=False)
        if len(by_model.samples) >= len(survey.samples) and len(by_model.errors) <= len(survey.errors):
            survey = by_model
    require_comparable(card, survey, config)
    return _told(survey, listener), trained_on


def _told(survey: Survey, listener: Listener) -> Survey:
    for text in survey.warnings:
        listener(warning(text))
    return survey


def require_comparable(card: Card, survey: Survey, config: DataConfig) -> None:
    if reason := why_incomparable(card, survey.require_sound()):
        raise InputError(
            f"The model can't be scored on {config.all_sources[0].path}: {reason}.\n"
            "Choose another model, or name the data's classes as the model does with data.classes."
        )


def samples_in(survey: Survey, split: str) -> list[Sample]:
    if not (samples := [sample for sample in survey.scorable if split in ("all", sample.split)]):
        raise InputError(f"The data has no pairs in its {split} split.\nUse --split all.")
    return samples


def samples_to_score(
    survey: Survey, split: str | None, is_own_data: bool, seen: frozenset[str]
) -> tuple[str, list[Sample]]:
    """Gives the samples of the split that was asked for, or else those that no model has `seen`, with their name."""
    if split:
        return split, samples_in(survey, split)
    samples = survey.unseen(seen)
    if is_own_data or survey.splits_given:
        split, samples = "test", [sample for sample in samples if sample.split == "test"]
    if not samples:
        raise InputError(
            f"Every {'test ' if split else ''}image here was used in training or validation, or is a near-duplicate of "
            "one that was. Their scores would say nothing of new images.\n"
            "Give --data other labelled images. To score these all the same, use --split all"
        )
    return split or ("all" if len(samples) == len(survey.scorable) else "unseen"), samples


def seen_among(samples: list[Sample], seen: frozenset[str]) -> list[Sample]:
    return [sample for sample in samples if sample.facts.image_digest.hex() in seen]


def describe_seen(model: str, seen: frozenset[str], samples: list[Sample]) -> str | None:
    if not (known := seen_among(samples, seen)):
        return None
    return (
        f"{model} has seen {len(known):,} of these {counted(len(samples), 'image')} in training or validation, such as "
        f"{known[0].pair.name}. Its scores on new images will be lower than these."
    )


def _table_of(card: Card) -> ClassTable:
    entries = [
        TableEntry(item.name, codes.from_value(value))
        for item in card.classes
        for value in (item.value, *item.merged_values)
    ]
    entries += [TableEntry("ignored", codes.from_value(value), ignored=True) for value in card.ignored_values]
    return ClassTable("the model", tuple(entries))


@dataclass(frozen=True)
class Labelled:
    image: Raster
    labels: np.ndarray  # as in data/labels/objects.py
    file: str
    group: str
    slices: tuple[str, ...]

    @property
    def mask(self) -> np.ndarray:
        return classes_of(self.labels)


@dataclass(frozen=True)
class LabelledData:
    description: Description
    read: Callable[[str, Container[int]], Iterator[Labelled]]  # the pairs at these places in a split

    def spread(self, split: str, task: str, listener: Listener, most: int | None = None) -> Iterator[Labelled]:
        """Reads pairs from evenly over the split, whose files are often sorted by kind."""
        size = self.description.splits.get(split, 0)
        count = min(size, most or size)
        return with_progress(self.read(split, {at * size // count for at in range(count)}), task, count, listener)

    @classmethod
    def of_survey(cls, survey: Survey, chosen: Sequence[Sample]) -> "LabelledData":
        encoder = RecordMaker.of(survey)
        sizes = {split: sum(sample.split == split for sample in chosen) for split in encoder.description.splits}

        def read(split: str, places: Container[int]) -> Iterator[Labelled]:
            samples = (sample for sample in chosen if sample.split == split)
            for sample in (sample for at, sample in enumerate(samples) if at in places):
                file = sample.pair.file_name(len(encoder.labels))
                slices = tuple(slices_of(sample.pair, sample.facts))
                yield Labelled(*encoder.read_labels(sample), file, sample.pair.unit(len(encoder.labels)), slices)

        return cls(encoder.description.model_copy(update={"splits": sizes}), read)

    @classmethod
    def of_records(cls, folder: Path, description: Description) -> "LabelledData":
        """Reads a run's own records. `folder` is Ingest's output."""

        def read(split: str, places: Container[int]) -> Iterator[Labelled]:
            import tensorflow as tf

            from maskline.modules.cache import plain_path
            from maskline.modules.evaluation.examples import Example

            files = sorted(str(file) for file in plain_path(folder).glob(f"Split-{split}/*"))
            records = tf.data.TFRecordDataset(files, "GZIP").as_numpy_iterator()
            for record in (content for at, content in enumerate(records) if at in places):
                example = Example.parse(record, description)
                yield Labelled(example.raster(), example.labels, example.file, example.group, example.slices)

        return cls(description, read)
