"""Reads labelled data on which a model is to be scored, outside the pipeline."""

from maskline.modules.config.data import DataConfig
from maskline.modules.data import codes
from maskline.modules.data.checking import inspect_all
from maskline.modules.data.concluding import conclude
from maskline.modules.data.discovery import discover
from maskline.modules.data.pairs import ClassTable, TableEntry
from maskline.modules.data.survey import Survey
from maskline.modules.errors import InputError
from maskline.modules.evaluation.comparability import why_incomparable
from maskline.modules.events import Listener
from maskline.modules.serving.card import Card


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
