"""The TFMA metric that sums counts for each slice, its config, and how its results are read back.

Names come from TFMA's submodules. Its top level lacks them where TFX was not imported first, as in a Beam worker.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
from tensorflow_model_analysis import constants
from tensorflow_model_analysis.api import model_eval_lib
from tensorflow_model_analysis.metrics import metric_types
from tensorflow_model_analysis.proto import config_pb2

from maskline.modules.data.description import Description, Stored
from maskline.modules.evaluation.metrics import BASELINE, BLIND, CANDIDATE, OVERALL, Metrics, metrics_of, sliced_metrics
from maskline.modules.tasks.counts import Counts, add_counts, score

COUNTS = "maskline_counts"
ByRole = dict[str, Counts]


class Settings(Stored):
    """They travel as the metric's config, which is all that TFX passes to an extractor."""

    description: Description
    masks_folder: str
    output_folder: str
    references: dict[str, str] = {}  # more models' folders, by role; TFX's Evaluator takes only two


def make_eval_config(settings: Settings) -> config_pb2.EvalConfig:
    config = json.dumps({"settings": settings.model_dump_json()})
    return config_pb2.EvalConfig(
        model_specs=[
            config_pb2.ModelSpec(name=CANDIDATE, model_type=constants.TF_GENERIC),
            config_pb2.ModelSpec(name=BASELINE, model_type=constants.TF_GENERIC, is_baseline=True),
        ],
        metrics_specs=[
            config_pb2.MetricsSpec(
                metrics=[config_pb2.MetricConfig(class_name="PooledScores", module=__name__, config=config)]
            )
        ],
        slicing_specs=[
            config_pb2.SlicingSpec(),
            *(config_pb2.SlicingSpec(feature_keys=[key]) for key in settings.description.slice_keys),
        ],
    )


def settings_in(eval_config: config_pb2.EvalConfig) -> Settings:
    return Settings.model_validate_json(json.loads(eval_config.metrics_specs[0].metrics[0].config)["settings"])


def read_metrics(evaluation: str, data: Description) -> dict[str, Metrics]:
    """Reads the metrics by role, each with its slices."""
    counts: dict[str, dict[str, Counts]] = {}
    for sliced in model_eval_lib.load_metrics(evaluation, "tfrecord"):
        keys = sliced.slice_key.single_slice_keys
        name = f"{keys[0].column}={keys[0].bytes_value.decode()}" if keys else OVERALL
        for entry in sliced.metric_keys_and_values:
            role, _, rest = entry.key.name.partition("/")
            if rest.startswith("counts/"):
                array = np.array(entry.value.array_value.int64_values, np.int64)
                of_slice = counts.setdefault(role, {}).setdefault(name, {})
                of_slice[rest.removeprefix("counts/")] = array.reshape(list(entry.value.array_value.shape))
    blind = score(counts.pop(BLIND)[OVERALL]["confusion"], data.class_names)
    return {role: sliced_metrics(by_slice, data) for role, by_slice in counts.items()} | {BLIND: blind}


def _numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(inner, f"{name}/{key}")
    elif isinstance(value, int | float):
        yield name, float(value)


class _TakeCounts(metric_types.Preprocessor):
    def process(self, extracts: dict[str, Any]) -> Iterator[ByRole]:
        yield extracts[COUNTS]


class _SumCounts(beam.CombineFn):
    def __init__(self, data: Description) -> None:
        super().__init__()
        self._data = data

    def create_accumulator(self) -> ByRole:
        return {}

    def add_input(self, total: ByRole, counts: ByRole) -> ByRole:
        return total | {role: add_counts(total.get(role, {}), of_role) for role, of_role in counts.items()}

    def merge_accumulators(self, totals: Iterable[ByRole]) -> ByRole:
        return functools.reduce(self.add_input, totals, {})

    def extract_output(self, total: ByRole) -> dict[metric_types.MetricKey, Any]:
        values: dict[str, Any] = {}
        for role, counts in total.items():
            values |= {f"{role}/counts/{name}": array.astype(np.int64) for name, array in counts.items()}
            scores = (
                score(counts["confusion"], self._data.class_names) if role == BLIND else metrics_of(counts, self._data)
            )
            scores["thresholds"] = {row.pop("threshold"): row for row in scores.get("thresholds") or ()}
            values.update(_numbers(scores, role))
        return {metric_types.MetricKey(name): value for name, value in values.items()}


def _computations(settings: str) -> list[metric_types.MetricComputation]:
    keys = [metric_types.MetricKey(f"{CANDIDATE}/counts/confusion")]
    summing = _SumCounts(Settings.model_validate_json(settings).description)
    return [metric_types.MetricComputation(keys, [_TakeCounts()], summing)]


class PooledScores(metric_types.Metric):
    """Every score, under names such as `candidate/iou/crack`, and the counts that they come from."""

    def __init__(self, settings: str, name: str = "pooled_scores", **_: Any) -> None:
        super().__init__(_computations, settings=settings)
