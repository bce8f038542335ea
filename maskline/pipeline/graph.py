"""The one definition of the pipeline, for every runner."""

import os
from dataclasses import dataclass

from tfx import components
from tfx.orchestration import metadata
from tfx.orchestration.pipeline import Pipeline
from tfx.proto import trainer_pb2

from maskline.components.evaluator import Evaluator
from maskline.components.example_gen import ImportExampleGen
from maskline.components.gate import Gate
from maskline.components.ingest import Ingest
from maskline.components.live_model import LiveModel
from maskline.components.pusher import Pusher
from maskline.components.statistics_gen import StatisticsGen
from maskline.components.transform import Transform
from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError
from maskline.modules.fingerprint import (
    DATA_CODE,
    TRAINING_CODE,
    code_digest,
    initial_weights_digest,
    training_settings,
)
from maskline.pipeline.lineage import PIPELINE_NAME
from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir

_BEAM_OPTIONS = (
    # Beam's default runner may download a binary.
    "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner",
    # Never used by that runner, but without it each step builds a source package of TFX.
    "--sdk_container_image=unused",
    "--no_pipeline_type_check",  # a second in each step, for a graph that never changes
)


@dataclass(frozen=True)
class Storage:
    """All that differs between runners."""

    pipeline_root: str
    serving: str
    training: str  # checkpoints and logs, which outlive a failed step
    connection: metadata.ConnectionConfigType | None = None
    beam_options: tuple[str, ...] = _BEAM_OPTIONS
    known_facts: str | None = None

    @classmethod
    def local(cls, workdir: Workdir) -> "Storage":
        root = workdir.plain_root()
        connection = metadata.sqlite_metadata_connection_config(str(root / workdir.metadata.name))
        serving, training, known = (
            str(root / p.name) for p in (workdir.serving, workdir.training, workdir.known_facts)
        )
        return cls(str(root / "artifacts"), serving, training, connection, known_facts=known)


def create_pipeline(
    config: Config,
    workdir: str | os.PathLike[str] | Storage = DEFAULT_WORKDIR,
    data_digest: str | None = None,
) -> Pipeline:
    """The TFX pipeline, for any runner. `data_digest` lets Maskline's own launcher switch the cache on."""
    if not config.data.sources:
        raise InputError("The config names no data.\nSet data.sources.")
    storage = workdir if isinstance(workdir, Storage) else Storage.local(Workdir(workdir).create())

    ingest = Ingest(config.data, data_digest, code_digest(DATA_CODE), storage.known_facts)
    description = ingest.outputs["description"]
    example_gen = ImportExampleGen(ingest.outputs["records"])
    examples = example_gen.outputs["examples"]
    statistics_gen = StatisticsGen(examples)
    schema_gen = components.SchemaGen(statistics_gen.outputs["statistics"])
    validator = components.ExampleValidator(statistics_gen.outputs["statistics"], schema_gen.outputs["schema"])
    transform = Transform(examples, schema_gen.outputs["schema"], description, config.model)
    transform.add_upstream_node(validator)
    trainer = components.Trainer(
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        hyperparameters=description,
        run_fn="maskline.modules.training.trainer.run_fn",
        train_args=trainer_pb2.TrainArgs(splits=["train"]),
        eval_args=trainer_pb2.EvalArgs(splits=["validation"]),
        custom_config={
            "settings": training_settings(config),
            "serving": storage.serving,
            "training": storage.training,
            "digests": [code_digest(TRAINING_CODE), initial_weights_digest(config)],  # for the cache
        },
    )
    live_model = LiveModel(serving=storage.serving)
    live_model.add_upstream_node(trainer)  # as late as can be, so that the baseline is fresh
    models = {"model": trainer.outputs["model"], "baseline_model": live_model.outputs["model"]}
    masks_folder = os.path.join(storage.pipeline_root, "predicted-masks")
    evaluator = Evaluator(masks_folder, examples=examples, description=description, **models)
    gate = Gate(
        evaluation=evaluator.outputs["evaluation"],
        description=description,
        settings=config.gate.model_dump_json(),
        **models,
    )
    pusher = Pusher(trainer.outputs["model"], gate.outputs["blessing"], storage.serving)

    steps = [ingest, example_gen, statistics_gen, schema_gen, validator, transform, trainer]
    return Pipeline(
        pipeline_name=PIPELINE_NAME,
        pipeline_root=storage.pipeline_root,
        components=[*steps, live_model, evaluator, gate, pusher],
        metadata_connection_config=storage.connection,
        beam_pipeline_args=list(storage.beam_options),
        enable_cache=False,  # safe anywhere; launch.py enables it for the steps that allow it
    )
