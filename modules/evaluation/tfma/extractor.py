"""The step inside TFMA that calls the models, and counts."""

import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
from tensorflow_model_analysis import constants

from maskline.modules.data.slices import key_of
from maskline.modules.evaluation.blind import predict_blind
from maskline.modules.evaluation.confusion import count_confusion
from maskline.modules.evaluation.counts import Predicted, Truth
from maskline.modules.evaluation.examples import Example
from maskline.modules.evaluation.image_results import BASELINE, BLIND, CANDIDATE, IMAGE_RESULTS_FILE, result_line
from maskline.modules.evaluation.predicted_masks import PredictedMasks
from maskline.modules.evaluation.tfma.metric import COUNTS, Settings
from maskline.modules.threads import in_threads

_LINE = "maskline_result"
_REQUEST_IMAGES = 8
_SMALL_AREA = 4e6  # pixels; the logits of two larger images may not fit in memory


@beam.ptransform_fn
def count_images(batches: beam.PCollection, models: dict[str, str], settings: Settings) -> beam.PCollection:
    """Also writes each image's own counts, since TFMA keeps only sums."""
    extracts = batches | "Count" >> beam.ParDo(_CountImages(models, settings))
    path = os.path.join(settings.output_folder, IMAGE_RESULTS_FILE)
    extracts | beam.Map(_line_of) | beam.io.WriteToText(path, shard_name_template="")
    return extracts


def _line_of(extracts: dict[str, Any]) -> str:
    return extracts[_LINE]


class _CountImages(beam.DoFn):
    """Turns a batch of records into one small extract for each, so that no pixels travel further."""

    def __init__(self, models: dict[str, str], settings: Settings) -> None:
        super().__init__()
        self._models, self._data, self._masks_folder = models, settings.description, settings.masks_folder

    def setup(self) -> None:
        self._masks = {
            role: PredictedMasks(Path(path), self._masks_folder, self._data) for role, path in self._models.items()
        }
        self._commonest = np.array(self._data.blind_prediction, np.uint8)

    def process(self, extracts: dict[str, Any]) -> Iterator[dict[str, Any]]:
        batch = extracts[constants.ARROW_RECORD_BATCH_KEY]
        records = batch.column(batch.schema.get_field_index(constants.ARROW_INPUT_COLUMN)).flatten().to_pylist()
        # Decoding and counting use one core, so they overlap with the network's work on other images.
        small = math.prod(self._data.largest_size) <= _SMALL_AREA
        size = _REQUEST_IMAGES if small else 1
        requests = [records[start : start + size] for start in range(0, len(records), size)]
        yield from itertools.chain.from_iterable(in_threads(self._predict, requests, 2 if small else 1))

    def _predict(self, records: list[bytes]) -> list[dict[str, Any]]:
        examples = [Example.parse(record, self._data) for record in records]
        predictions = {role: masks.of(examples) for role, masks in self._masks.items()}
        return [
            self._count(example, {role: own[index] for role, own in predictions.items()})
            for index, example in enumerate(examples)
        ]

    def _count(self, example: Example, predictions: dict[str, Predicted]) -> dict[str, Any]:
        truth = Truth(example.mask, self._data)
        counts = {role: truth.count(predicted) for role, predicted in predictions.items()}
        doubted = truth.doubted_share([own for role, own in predictions.items() if role in (CANDIDATE, BASELINE)])
        about = {name: getattr(example, name) for name in ("file", "group", "slices", "picture")}
        blind = count_confusion(truth.mask, predict_blind(self._commonest, *truth.mask.shape), len(self._data.classes))
        features: dict[str, list[str]] = {}
        for name in example.slices:
            features.setdefault(key_of(name), []).append(name.partition("=")[2])
        return {
            COUNTS: counts | {BLIND: {"confusion": blind}},
            _LINE: result_line(about | {"doubted": doubted}, counts),
            constants.FEATURES_KEY: {key: np.array(values, object) for key, values in features.items()},
            constants.LABELS_KEY: np.zeros(1),  # TFMA insists on them
        }
