"""Scores models on labelled data outside the pipeline, with the counts that the Evaluator makes."""

from collections.abc import Callable

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.records import Encoder
from maskline.modules.data.slices import key_of, slices_of, telling_keys
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.evaluation import blind
from maskline.modules.evaluation.confusion import count_confusion, score, translation
from maskline.modules.evaluation.counts import Counts, Predicted, Truth, add_counts, levels_of
from maskline.modules.evaluation.image_results import BLIND, CANDIDATE, ImageResults, result_line
from maskline.modules.evaluation.metrics import OVERALL, Metrics, sliced_metrics
from maskline.modules.events import Listener
from maskline.modules.inference.bands import fits_whole, segment_in_bands
from maskline.modules.inference.prediction import Segmenter

Predictor = Callable[[Sample, Raster], Predicted]  # in the data's class indices


def predict_for_scoring(model: Segmenter, raster: Raster) -> Predicted:
    """In the model's class indices. It keeps two bytes for each pixel, however many classes there are."""
    background = model.card.background
    if fits_whole(model.card, raster.pixels.shape):
        prediction = model.segment(raster)
        return Predicted(prediction.mask, levels_of(prediction.probabilities, background))
    levels = np.empty(raster.pixels.shape[:2], np.uint8)

    def note_levels(rows: slice, probabilities: np.ndarray) -> None:
        levels[rows] = levels_of(probabilities, background)

    return Predicted(segment_in_bands(model, raster, note_levels), levels)


def score_samples(model: Segmenter, survey: Survey, samples: list[Sample], listener: Listener) -> Metrics:
    return count_samples({CANDIDATE: predictor_of(model, survey)}, survey, samples, listener)[0][CANDIDATE]


def predictor_of(model: Segmenter, survey: Survey) -> Predictor:
    columns = translation(model.card.classes, survey.require_sound().classes)

    def predict(_: Sample, image: Raster) -> Predicted:
        mask, levels = predict_for_scoring(model, image)
        return Predicted(columns[mask], levels)

    return predict


def count_samples(
    predictors: dict[str, Predictor],
    survey: Survey,
    samples: list[Sample],
    listener: Listener,
    with_blind: bool = False,
) -> tuple[dict[str, Metrics], ImageResults]:
    """Both `predictors` and the metrics are by role. `with_blind` also scores the guess that ignores the image."""
    encoder = Encoder.of(survey)
    data, keys = encoder.description, telling_keys(slices_of(sample.pair, sample.facts) for sample in samples)
    totals: dict[str, dict[str, Counts]] = {role: {} for role in predictors}
    commonest, classes = _commonest_classes(survey, samples) if with_blind else None, len(data.classes)
    lines, blind_confusion = [], np.zeros((classes, classes + 1), np.int64)
    for done, sample in enumerate(samples, start=1):
        image, mask = encoder.read(sample)
        truth, file = Truth(mask, data), sample.pair.file_name(len(survey.labels))
        counts = {role: truth.count(predict(sample, image)) for role, predict in predictors.items()}
        slices = sorted({name for name in slices_of(sample.pair, sample.facts) if key_of(name) in keys})
        for role, name in ((role, name) for role in predictors for name in (OVERALL, *slices)):
            totals[role][name] = add_counts(totals[role].get(name, {}), counts[role])
        about = {"file": file, "group": sample.pair.unit(len(survey.labels)), "slices": slices}
        lines.append(result_line(about | {"picture": sample.facts.image_digest.hex()}, counts))
        if commonest is not None:
            blind_confusion += count_confusion(mask, blind.predict_blind(commonest, *mask.shape), classes)
        listener({"kind": "progress", "task": "Scoring", "done": done, "total": len(samples)})
    metrics = {role: sliced_metrics(by_slice, data) for role, by_slice in totals.items()}
    if with_blind:
        metrics[BLIND] = score(blind_confusion, data.class_names)
    return metrics, ImageResults(lines, classes)


def _commonest_classes(survey: Survey, scored: list[Sample]) -> np.ndarray:
    """At each position, in the training masks that are not scored. With none, the commonest class of all."""
    encoder, taken = Encoder.of(survey), set(map(id, scored))
    training = [sample for sample in survey.samples if sample.split == "train" and id(sample) not in taken]
    pixels = encoder.description.pixels
    if not training:
        return np.full((1, 1), np.argmax(pixels), np.uint8)
    votes = sum(blind.votes(encoder.read(sample)[1], len(pixels)) for sample in training)
    return np.argmax(votes, axis=-1).astype(np.uint8)
