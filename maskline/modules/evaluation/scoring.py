"""Scores any model on any labelled data, outside the pipeline."""

from maskline.modules.config.data import DataConfig
from maskline.modules.data import codes
from maskline.modules.data.checking import inspect_all
from maskline.modules.data.concluding import conclude
from maskline.modules.data.discovery import discover
from maskline.modules.data.pairs import ClassTable, TableEntry
from maskline.modules.data.records import Encoder
from maskline.modules.data.slices import key_of, slices_of, telling_keys
from maskline.modules.data.survey import Sample, Survey
from maskline.modules.errors import InputError
from maskline.modules.evaluation.comparability import why_incomparable
from maskline.modules.evaluation.confusion import translation
from maskline.modules.evaluation.counts import Counts, Predicted, Truth, add_counts, levels_of
from maskline.modules.evaluation.metrics import OVERALL, Metrics, sliced_metrics
from maskline.modules.events import Listener
from maskline.modules.serving.card import Card
from maskline.modules.serving.prediction import Segmenter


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


def score_samples(model: Segmenter, survey: Survey, samples: list[Sample], listener: Listener) -> Metrics:
    encoder = Encoder.of(survey)
    data, slices = encoder.description, [slices_of(sample.pair, sample.facts) for sample in samples]
    columns, keys = translation(model.card.classes, data.classes), telling_keys(slices)
    by_slice: dict[str, Counts] = {}
    for done, (sample, names) in enumerate(zip(samples, slices, strict=True), start=1):
        image, truth = encoder.read(sample)
        prediction = model.segment(image)
        levels = levels_of(prediction.probabilities, model.card.background)
        counts = Truth(truth, data).count(Predicted(columns[prediction.mask], levels))
        for name in {OVERALL, *(name for name in names if key_of(name) in keys)}:
            by_slice[name] = add_counts(by_slice.get(name, {}), counts)
        listener({"kind": "progress", "task": "Scoring", "done": done, "total": len(samples)})
    return sliced_metrics(by_slice, data)
