"""Per-pixel counting inside TFMA: a step that calls the models, and a metric that sums its counts."""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
import tensorflow as tf
import tensorflow_model_analysis as tfma
from tensorflow_model_analysis import constants
from tensorflow_model_analysis.metrics import metric_types

from maskline.modules.data.description import Description
from maskline.modules.data.records import decode_mask
from maskline.modules.evaluation.blind import predict_blind
from maskline.modules.evaluation.confusion import count_confusion, score, translation
from maskline.modules.evaluation.predicted_masks import PredictedMasks, RecordImage
from maskline.modules.threads import in_threads

CANDIDATE, BASELINE, BLIND = "candidate", "baseline", "blind"
_COUNTS = "maskline_counts"
_REQUEST_IMAGES = 8
_SMALL_AREA = 4e6  # pixels; the logits of two larger images may not fit in memory


def make_eval_config(description: Description, masks_folder: str) -> tfma.EvalConfig:
    """Both travel as the metric's config, which is all that TFX passes to an extractor."""
    metric = tfma.MetricConfig(
        class_name="PooledScores",
        module=__name__,
        config=json.dumps({"description": description.model_dump_json(), "masks_folder": masks_folder}),
    )
    return tfma.EvalConfig(
        model_specs=[
            tfma.ModelSpec(name=CANDIDATE, model_type=constants.TF_GENERIC),
            tfma.ModelSpec(name=BASELINE, model_type=constants.TF_GENERIC, is_baseline=True),
        ],
        metrics_specs=[tfma.MetricsSpec(metrics=[metric])],
        slicing_specs=[tfma.SlicingSpec()],
    )


def settings_in(eval_config: tfma.EvalConfig) -> tuple[Description, str]:
    settings = json.loads(eval_config.metrics_specs[0].metrics[0].config)
    return Description.model_validate_json(settings["description"]), settings["masks_folder"]


def read_confusions(evaluation: str) -> dict[str, np.ndarray]:
    """The pooled matrices of the candidate, the blind predictor and, if there is one, the baseline."""
    confusions = {}
    for sliced in tfma.load_metrics(evaluation, "tfrecord"):
        for entry in () if sliced.slice_key.single_slice_keys else sliced.metric_keys_and_values:
            predictor, _, kind = entry.key.name.partition("/")
            if kind == "confusion_matrix":
                array = entry.value.array_value
                confusions[predictor] = np.array(array.int64_values, np.int64).reshape(list(array.shape))
    return confusions


class CountPixels(beam.DoFn):
    """Turns a batch of records into one small extract for each, so that no pixels travel further."""

    def __init__(self, model_paths: dict[str, str], description: Description, masks_folder: str) -> None:
        super().__init__()
        self._model_paths, self._description, self._masks_folder = model_paths, description, masks_folder

    def setup(self) -> None:
        self._masks = {name: PredictedMasks(Path(path), self._masks_folder) for name, path in self._model_paths.items()}
        self._commonest = np.array(self._description.blind_prediction, np.uint8)

    def process(self, extracts: dict[str, Any]) -> Iterator[dict[str, Any]]:
        batch = extracts[constants.ARROW_RECORD_BATCH_KEY]
        records = batch.column(batch.schema.get_field_index(constants.ARROW_INPUT_COLUMN)).flatten().to_pylist()
        # Decoding and counting use one core, so they overlap with the network's work on other images.
        small = math.prod(self._description.largest_size) <= _SMALL_AREA
        size = _REQUEST_IMAGES if small else 1
        requests = [records[start : start + size] for start in range(0, len(records), size)]
        for counts in itertools.chain.from_iterable(in_threads(self._count, requests, 2 if small else 1)):
            # TFMA insists on the labels.
            yield {_COUNTS: counts, constants.LABELS_KEY: np.zeros(1), constants.FEATURES_KEY: {}}

    def _count(self, records: list[bytes]) -> list[dict[str, np.ndarray]]:
        data, truths, images = self._description, [], []
        for record in records:
            features = tf.train.Example.FromString(record).features.feature
            truths.append(decode_mask(features["mask"].bytes_list.value[0]))
            content, is_file = features["image"].bytes_list.value[0], bool(features["is_file"].int64_list.value[0])
            images.append(RecordImage(content, is_file, (truths[-1].shape[0], truths[-1].shape[1]), data.dtype))
        predictions = {BLIND: [predict_blind(self._commonest, *image.size) for image in images]}
        for name, masks in self._masks.items():
            columns = translation(masks.card.classes, data.classes)
            predictions[name] = [columns[mask] for mask in masks.of(images)]
        return [
            {name: count_confusion(truth, masks[index], len(data.classes)) for name, masks in predictions.items()}
            for index, truth in enumerate(truths)
        ]


class _TakeCounts(metric_types.Preprocessor):
    def process(self, extracts: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
        yield extracts[_COUNTS]


class _SumCounts(beam.CombineFn):
    def __init__(self, class_names: list[str]) -> None:
        super().__init__()
        self._class_names = class_names

    def create_accumulator(self) -> dict[str, np.ndarray]:
        return {}

    def add_input(self, total: dict[str, np.ndarray], counts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return total | {name: total.get(name, 0) + matrix for name, matrix in counts.items()}

    def merge_accumulators(self, totals: Iterable[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return functools.reduce(self.add_input, totals, {})

    def extract_output(self, total: dict[str, np.ndarray]) -> dict[metric_types.MetricKey, Any]:
        values: dict[metric_types.MetricKey, Any] = {}
        for predictor, confusion in total.items():
            values[metric_types.MetricKey(f"{predictor}/confusion_matrix")] = confusion.astype(np.int64)
            for name, value in score(confusion, self._class_names).items():
                for key, number in (
                    {f"{name}/{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
                ).items():
                    if number is not None:
                        values[metric_types.MetricKey(f"{predictor}/{key}")] = float(number)
        return values


def _computations(description: str) -> list[metric_types.MetricComputation]:
    class_names = Description.model_validate_json(description).class_names
    keys = [metric_types.MetricKey(f"{CANDIDATE}/confusion_matrix")]
    return [metric_types.MetricComputation(keys, [_TakeCounts()], _SumCounts(class_names))]


class PooledScores(metric_types.Metric):
    """Confusion matrix, IoU, Dice and pixel accuracy, under names such as `candidate/iou/crack`."""

    def __init__(self, description: str, name: str = "pooled_scores", **_: Any) -> None:
        super().__init__(_computations, description=description)
