import json

import pytest
from tfx.orchestration.kubeflow.v2.kubeflow_v2_dag_runner import (
    KubeflowV2DagRunner,
    KubeflowV2DagRunnerConfig,
)

from maskline import InputError, create_pipeline, load_config
from maskline.pipeline.graph import Storage
from maskline.pipeline.steps import STEPS


def test_the_graph_compiles_for_kubeflow_v2(tmp_path):
    secrets = ["runtime.metadata_store=postgresql://me:hunter2@db/runs", "runtime.mlflow=https://me:hunter2@track"]
    secrets += ["data.sources=https://files/parts.zip?token=hunter2", "runtime.environment={API_KEY: hunter2}"]
    config = load_config(overrides=[*secrets, "train.steps=5"])
    pipeline = create_pipeline(
        config,
        Storage(
            pipeline_root="/shared/root", serving="/shared/serving", training="/shared/training", masks="/shared/masks"
        ),
    )
    runner = KubeflowV2DagRunner(
        KubeflowV2DagRunnerConfig(default_image="maskline:test"),
        output_dir=str(tmp_path),
        output_filename="job.json",
    )
    runner.run(pipeline)

    text = (tmp_path / "job.json").read_text()
    spec = json.loads(text)["pipelineSpec"]
    tasks = spec["root"]["dag"]["tasks"]
    assert sorted(tasks) == sorted(STEPS)
    assert set(tasks["Evaluator"]["dependentTasks"]) == {"Ingest", "ImportExampleGen", "Trainer", "LiveModel"}
    assert set(tasks["Pusher"]["dependentTasks"]) == {"Trainer", "Gate"}
    # Open-source Kubeflow rejects resolvers, so every step must be a container.
    assert all(step["container"]["image"] == "maskline:test" for step in spec["deploymentSpec"]["executors"].values())
    assert "sqlite" not in text
    assert "https://files/parts.zip" in text and "hunter2" not in text


def test_the_steps_are_in_the_order_that_commands_expect(tmp_path):
    pipeline = create_pipeline(load_config(overrides=["data.sources=parts"]), tmp_path)
    assert [step.id for step in pipeline.components] == list(STEPS)


def test_a_pipeline_needs_data(tmp_path):
    with pytest.raises(InputError, match=r"data\.sources"):
        create_pipeline(load_config(), tmp_path)
