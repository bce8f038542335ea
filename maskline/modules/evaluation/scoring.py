"""Scores any model on any labelled data, outside the pipeline."""

from typing import Any

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.data import codes
from maskline.modules.data.checking import inspect_all
from maskline.modules.data.discovery import discover
from maskline.modules.data.pairs import ClassTable, TableEntry
from maskline.modules.data.records import Encoder
from maskline.modules.data.survey import Sample, Survey, conclude
from maskline.modules.errors import InputError
from maskline.modules.evaluation.confusion import count_confusion, score, translation
from maskline.modules.evaluation.gate import why_incomparable
from maskline.modules.events import Listener
from maskline.modules.serving.card import Card
from maskline.modules.serving.model import Model


def survey_for(card: Card, config: DataConfig, listener: Listener, tested: frozenset[bytes]) -> tuple[Survey, bool]:
    """Surveys the data, and says whether it is what the model was trained on."""
    sources = discover(config, listener)
    findings = inspect_all(sources, listener)
    survey = conclude(sources, findings, config, tested, training=False)
    trained_on = bool(survey.description and survey.description.digest == card.data_digest)
    if not trained_on and not config.classes and not any(source.found.table for source in sources):
        # A small set may lack a class or be mostly foreground, so the model's values are tried first.
        for source in sources:
            source.found.table = _table_of(card)
        by_model = conclude(sources, findings, config, tested, training=False)
        if len(by_model.samples) >= len(survey.samples) and len(by_model.errors) <= len(survey.errors):
            survey = by_model
    if reason := why_incomparable(card, survey.require_sound()):
        raise InputError(
            f"The model can't be scored on {config.sources[0].path}: {reason}.\n"
            "Choose another model, or name the data's classes as the model does with data.classes."
        )
    return survey, trained_on


def _table_of(card: Card) -> ClassTable:
    entries = [
        TableEntry(item.name, codes.from_value(value))
        for item in card.classes
        for value in (item.value, *item.merged_values)
    ]
    entries += [TableEntry("ignored", codes.from_value(value), ignored=True) for value in card.ignored_values]
    return ClassTable("the model", tuple(entries))


def score_samples(model: Model, survey: Survey, samples: list[Sample], listener: Listener) -> dict[str, Any]:
    encoder = Encoder.of(survey)
    data = encoder.description
    columns = translation(model.card.classes, data.classes)
    confusion = np.zeros((len(data.classes), len(data.classes) + 1), np.int64)
    for done, sample in enumerate(samples, start=1):
        image, truth = encoder.read(sample)
        confusion += count_confusion(truth, columns[model.segment(image).mask], len(data.classes))
        listener({"kind": "progress", "task": "Scoring", "done": done, "total": len(samples)})
    return score(confusion, data.class_names)
