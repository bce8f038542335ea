"""TFX's StatisticsGen, reading only the small numeric features, in bounded batches."""

from typing import Any

import tensorflow_data_validation as tfdv
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx import components
from tfx.components.statistics_gen import executor
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.types import BaseChannel

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts
from maskline.modules.data.records import FLOAT_FEATURES, INTEGER_FEATURES


class StatisticsGenExecutor(executor.Executor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        with tfx_internals.bounded_batches():
            super().Do(inputs, outputs, properties)


class StatisticsGen(components.StatisticsGen):
    EXECUTOR_SPEC = BeamExecutorSpec(StatisticsGenExecutor)

    def __init__(self, examples: BaseChannel) -> None:
        schema = schema_pb2.Schema()
        for names, kind in ((INTEGER_FEATURES, schema_pb2.INT), (FLOAT_FEATURES, schema_pb2.FLOAT)):
            schema.feature.extend(schema_pb2.Feature(name=name, type=kind) for name in names)
        # No feature here has top values to count, and a sketch spares the dozen Beam stages that would count them.
        options = tfdv.StatsOptions(
            schema=schema, experimental_filter_read_paths=True, use_sketch_based_topk_uniques=True
        )
        super().__init__(examples, stats_options=options)
