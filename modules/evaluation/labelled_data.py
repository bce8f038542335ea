"""Reads labelled data on which a model is to be scored, outside the pipeline."""

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding import codes
from maskline.modules.data.pairing.pairs import ClassTable, TableEntry
from maskline.modules.data.survey.aggregation import aggregate
from maskline.modules.data.survey.check import inspect_all
from maskline.modules.data.survey.discovery import discover
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.data.survey.splits import NO_HISTORY, DataHistory
from maskline.modules.errors import InputError
from maskline.modules.evaluation.gate.comparability import why_incomparable
from maskline.modules.events import Listener, warning
from maskline.modules.exports.card import Card
from maskline.modules.wording import counted


def survey_for(
    card: Card | None, config: DataConfig, listener: Listener, history: DataHistory = NO_HISTORY
) -> tuple[Survey, bool]:
    """Surveys the data, and says whether it is what the model was trained on."""
    sources = discover(config, listener)
    findings = inspect_all(sources, listener)
    survey = aggregate(sources, findings, config, history, training=False)
    if not card:
        return _told(survey, listener), False
    trained_on = bool(survey.description and survey.description.digest == card.data_digest)
    if not trained_on and not config.classes and not any(source.found.table for source in sources):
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
            f"The model can't be scored on {config.sources[0].path}: {reason}.\n"
            "Choose another model, or name the data's classes as the model does with data.classes."
        )


def samples_in(survey: Survey, split: str) -> list[Sample]:
    if not (samples := [sample for sample in survey.samples if split in ("all", sample.split)]):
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
    return split or ("all" if len(samples) == len(survey.samples) else "unseen"), samples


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
