"""Scores any model on any labelled data, outside the pipeline."""

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.records import Encoder
from maskline.modules.data.slices import key_of, slices_of, telling_keys
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.evaluation.confusion import translation
from maskline.modules.evaluation.counts import Counts, Predicted, Truth, add_counts, levels_of
from maskline.modules.evaluation.metrics import OVERALL, Metrics, sliced_metrics
from maskline.modules.events import Listener
from maskline.modules.inference.bands import fits_whole, segment_in_bands
from maskline.modules.inference.prediction import Segmenter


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
    encoder = Encoder.of(survey)
    data, slices = encoder.description, [slices_of(sample.pair, sample.facts) for sample in samples]
    columns, keys = translation(model.card.classes, data.classes), telling_keys(slices)
    by_slice: dict[str, Counts] = {}
    for done, (sample, names) in enumerate(zip(samples, slices, strict=True), start=1):
        image, truth = encoder.read(sample)
        mask, levels = predict_for_scoring(model, image)
        counts = Truth(truth, data).count(Predicted(columns[mask], levels))
        for name in {OVERALL, *(name for name in names if key_of(name) in keys)}:
            by_slice[name] = add_counts(by_slice.get(name, {}), counts)
        listener({"kind": "progress", "task": "Scoring", "done": done, "total": len(samples)})
    return sliced_metrics(by_slice, data)
