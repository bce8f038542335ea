"""Compiled specs, metadata and installed scripts name these, so they must import in every release."""

import pkgutil

import pytest

NAMES = [
    "pipeline.cli.main:main",
    "pipeline.cluster.task:main",
    "components.ingest:IngestExecutor",
    "components.example_gen:ImportExampleGenExecutor",
    "components.statistics_gen:StatisticsGenExecutor",
    "components.transform:TransformExecutor",
    "components.trainer:TrainerExecutor",
    "components.trainer:ReplicaExecutor",
    "components.live_model:LiveModel",
    "components.evaluator:EvaluatorExecutor",
    "components.gate:Gate",
    "components.pusher:PusherExecutor",
    "components.report:Report",
    "components.vertex_training:VertexTrainingExecutor",
    "modules.training.trainer:run_fn",
    "modules.preprocessing.transform:preprocessing_fn",
    "modules.evaluation.tfma_metric:PooledScores",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_name_imports(name):
    assert callable(pkgutil.resolve_name(f"maskline.{name}"))
