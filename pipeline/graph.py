"""The one definition of the pipeline, for every runner."""

import json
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
from maskline.components.report import Report
from maskline.components.statistics_gen import StatisticsGen
from maskline.components.trainer import Trainer
from maskline.components.transform import Transform
from maskline.modules.config.data import UNLABELLED
from maskline.modules.config.schema import Config, without_needless_images
from maskline.modules.data.survey.discovery import SOURCES_FOLDER
from maskline.modules.errors import InputError
from maskline.modules.mounts import mounted
from maskline.modules.planning.fingerprint import recipe_digest, training_settings
from maskline.pipeline.beam_options import beam_options, dataflow_options, runs_here, uses_dataflow
from maskline.pipeline.metadata.store import connection_to
from maskline.pipeline.steps import MASKS_FOLDER, PIPELINE_NAME
from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir


@dataclass(frozen=True)
class Storage:
    """All that differs between runners."""

    pipeline_root: str
    serving: str
    training: str  # checkpoints and logs, which outlive a failed step
    masks: str  # that models predicted for the test images
    connection: metadata.ConnectionConfigType | None = None
    known_facts: str | None = None
    cloud: bool = False  # whether the `cloud` settings apply

    @classmethod
    def local(cls, workdir: Workdir, store: str | None = None) -> "Storage":
        workdir.require_local()
        places = (workdir.artifacts, workdir.serving, workdir.training, workdir.known_facts)
        artifacts, serving, training, known = (str(workdir.plain_root() / place.name) for place in places)
        return cls(
            artifacts,
            serving,
            training,
            os.path.join(artifacts, MASKS_FOLDER),
            connection_to(workdir, store),
            known_facts=known,
        )


def create_pipeline(
    config: Config,
    workdir: str | os.PathLike[str] | Storage = DEFAULT_WORKDIR,
    data_digest: str | None = None,
    warnings: list[str] | None = None,
) -> Pipeline:
    """Builds the TFX pipeline, for any runner.

    Maskline's own launchers give `data_digest`, to switch the cache on, and the `warnings` so far, for the report.
    """
    if not config.data.all_sources:
        raise InputError("The config names no data.\nSet data.sources.")
    config = without_needless_images(with_mounted_paths(config))
    unlabelled: list[str] = [UNLABELLED] if config.data.unlabelled else []
    if not isinstance(storage := workdir, Storage):
        storage = Storage.local(Workdir(storage).create(), config.runtime.metadata_store)

    cloud = {"cloud": config.cloud.model_dump(mode="json", exclude_defaults=True)} if storage.cloud else {}
    stated = list(config.runtime.beam_options)
    shared_folder = None if runs_here(stated) else os.path.join(os.path.dirname(storage.serving), SOURCES_FOLDER)
    # Read the user's files into records, whatever their layout.
    ingest = Ingest(config.data, data_digest, storage.serving, storage.known_facts, shared_folder)
    description = ingest.outputs["description"]
    # Bring the records into the pipeline.
    example_gen = ImportExampleGen(ingest.outputs["records"])
    examples = example_gen.outputs["examples"]
    # Measure the images, and list the records' fields for Transform.
    statistics_gen = StatisticsGen(examples, excluded=unlabelled)
    statistics = statistics_gen.outputs["statistics"]
    schema_gen = components.SchemaGen(statistics)
    # Resize the images, and find their mean and deviation.
    transform = Transform(examples, schema_gen.outputs["schema"], description, config.model, unlabelled)
    # A cluster caches no step, and builds this graph in each. All of them would download weights to digest them.
    cache_keys = {} if storage.cloud else {"recipe": recipe_digest(config)}
    # Plan, train and export a model.
    trainer = Trainer(
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        hyperparameters=description,
        run_fn="maskline.modules.training.trainer.run_fn",
        train_args=trainer_pb2.TrainArgs(splits=["train", *unlabelled]),
        eval_args=trainer_pb2.EvalArgs(splits=["validation"]),
        custom_config={
            "settings": training_settings(config),
            "serving": storage.serving,
            "training": storage.training,
            **cache_keys,
            **cloud,
        },
    )
    rules, model = config.gate.model_dump_json(), trainer.outputs["model"]
    # Fetch the model that is served now.
    live_model = LiveModel(serving=storage.serving, rules=rules)
    live_model.add_upstream_node(trainer)  # as late as can be, so that the baseline is fresh
    compared = {"description": description, "model": model, "baseline_model": live_model.outputs["model"]}
    reference, masks_folder = live_model.outputs["reference"], storage.masks
    # Score both models on the test split.
    evaluator = Evaluator(masks_folder, rules, examples=examples, reference_model=reference, **compared)
    # Compare this run's statistics with those of the live model's data.
    validator = components.ExampleValidator(statistics, live_model.outputs["schema"])
    # Decide whether the new model may go live.
    gate = Gate(
        statistics=statistics,
        anomalies=validator.outputs["anomalies"],
        evaluation=evaluator.outputs["evaluation"],
        inventory=ingest.outputs["inventory"],
        reference_model=reference,
        settings=config.model_dump_json(exclude_defaults=True),
        earlier_warnings=json.dumps(warnings),
        **compared,
    )
    # Publish it, if the gate agrees.
    pusher = Pusher(model, gate.outputs["blessing"], storage.serving, cloud)
    # Show what happened, and why.
    report = Report(
        examples=examples,
        model_run=trainer.outputs["model_run"],
        evaluation=evaluator.outputs["evaluation"],
        blessing=gate.outputs["blessing"],
        pushed_model=pusher.outputs["pushed_model"],
        masks_folder=masks_folder,
        **compared,
    )

    if uses_dataflow(stated):
        paths = [storage.pipeline_root, storage.masks, *(source.path for source in config.data.sources_to_read)]
        stated += dataflow_options(stated, config.cloud, paths)
    steps = [ingest, example_gen, statistics_gen, schema_gen, transform, trainer]
    return Pipeline(
        pipeline_name=PIPELINE_NAME,
        pipeline_root=storage.pipeline_root,
        components=[*steps, live_model, evaluator, validator, gate, pusher, report],
        metadata_connection_config=storage.connection,
        beam_pipeline_args=beam_options(stated),
        enable_cache=False,  # safe anywhere; local/tfx_process.py enables it for the steps that allow it
    )


def with_mounted_paths(config: Config) -> Config:
    weights, start = config.model.encoder_weights, config.train.initial_weights
    paths = {"model.encoder_weights": weights and mounted(weights), "train.initial_weights": start and mounted(start)}
    return config.with_settings(paths)
