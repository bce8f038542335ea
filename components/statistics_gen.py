"""TFX's StatisticsGen on the small numeric features, and the ranges against which ExampleValidator checks them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow_data_validation as tfdv
from tensorflow_metadata.proto.v0 import anomalies_pb2, schema_pb2
from tfx import components
from tfx.components.statistics_gen import executor, stats_artifact_utils
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.types import Artifact, BaseChannel, artifact_utils

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts
from maskline.modules.config.data import SPLITS
from maskline.modules.data.records import FLOAT_FEATURES, INTEGER_FEATURES
from maskline.modules.wording import percentage

Ranges = dict[str, tuple[float, float]]
_ANOMALIES_FILE = "SchemaDiff.pb"
# What each feature means to a user, and how its values are written.
_WATCHED: dict[str, tuple[str, Callable[[float], str]]] = {
    "brightness": ("an image's mean brightness", "{:.4g}".format),
    "contrast": ("an image's contrast (the deviation of its pixels)", "{:.4g}".format),
    "width": ("the images' width", "{:,.0f} pixels".format),
    "height": ("the images' height", "{:,.0f} pixels".format),
    "foreground_share": ("the labelled foreground's share of an image", percentage),
    "ignored_share": ("the ignored share of a mask", percentage),
}


def _schema() -> schema_pb2.Schema:
    schema = schema_pb2.Schema()
    for names, kind in ((INTEGER_FEATURES, schema_pb2.INT), (FLOAT_FEATURES, schema_pb2.FLOAT)):
        schema.feature.extend(schema_pb2.Feature(name=name, type=kind) for name in names)
    return schema


class StatisticsGenExecutor(executor.Executor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        with tfx_internals.bounded_batches():
            super().Do(inputs, outputs, properties)


class StatisticsGen(components.StatisticsGen):
    EXECUTOR_SPEC = BeamExecutorSpec(StatisticsGenExecutor)

    def __init__(self, examples: BaseChannel, excluded: list[str]) -> None:
        # No feature here has top values to count, and a sketch spares the dozen Beam stages that would count them.
        options = tfdv.StatsOptions(
            schema=_schema(), experimental_filter_read_paths=True, use_sketch_based_topk_uniques=True
        )
        super().__init__(examples, stats_options=options, exclude_splits=excluded)


def ranges_in(statistics: Artifact) -> Ranges:
    """Gives the lowest and the highest value of each watched feature, over all splits."""
    values: dict[str, list[float]] = {name: [] for name in _WATCHED}
    for split in SPLITS:
        for feature in stats_artifact_utils.load_statistics(statistics, split).proto().datasets[0].features:
            if (name := feature.path.step[0]) in values:
                values[name] += feature.num_stats.min, feature.num_stats.max
    return {name: (min(found), max(found)) for name, found in values.items()}


def schema_allowing(ranges: Ranges) -> schema_pb2.Schema:
    """Allows somewhat more than these ranges, since new images always reach a little further than a few old ones."""
    schema = _schema()
    for feature in (feature for feature in schema.feature if feature.name in ranges):
        low, high = ranges[feature.name]
        margin = (high - low) / 2 + max(abs(low), abs(high)) / 10
        if feature.type == schema_pb2.INT:
            feature.int_domain.min, feature.int_domain.max = math.floor(low - margin), math.ceil(high + margin)
        else:
            feature.float_domain.min, feature.float_domain.max = low - margin, high + margin
    return schema


def shifts_in(anomalies: Artifact, now: Ranges, live: Ranges) -> list[str]:
    """Gives a sentence for each feature in which ExampleValidator found values far outside the live model's range."""
    shifted = set()
    for split in SPLITS:
        content = Path(artifact_utils.get_split_uri([anomalies], split), _ANOMALIES_FILE).read_bytes()
        shifted.update(anomalies_pb2.Anomalies.FromString(content).anomaly_info)
    return [
        f"The data has shifted: {meaning} now ranges from {form(now[name][0])} to {form(now[name][1])}. "
        f"In the live model's data it was {form(live[name][0])} to {form(live[name][1])}."
        for name, (meaning, form) in _WATCHED.items()
        if name in shifted and name in live and (name != "foreground_share" or live[name][1])  # or it had no labels
    ]
