"""Times real training steps, and real calls of an exported model."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.config.loading import load_config
from maskline.modules.config.runtime import ONE_PROCESS
from maskline.modules.config.schema import Config, Plan
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.records import RecordMaker
from maskline.modules.environment import tensorflow_silenced
from maskline.modules.errors import InputError
from maskline.modules.evaluation.labelled_data import survey_for
from maskline.modules.events import Listener
from maskline.modules.exports.card import Card
from maskline.modules.inference.latency import inference_seconds, step_seconds, summarise
from maskline.modules.inference.model import Model, StoredModel
from maskline.modules.inference.runtimes import Runtime
from maskline.modules.planning.planner import window_of
from maskline.modules.training.distribution.cluster import detect_membership
from maskline.modules.training.job import FINISHED_FILE, LOG_FILE
from maskline.pipeline.local import runner
from maskline.pipeline.metadata.history import History
from maskline.pipeline.workdir import Workdir


def time_training(
    config: Config, scratch: Path, warmup: int, iterations: int, listener: Listener
) -> tuple[dict[str, Any], Path, DataConfig]:
    """Trains in a workdir of its own. Gives the figures, the model and its data."""
    if config.runtime.strategy not in ONE_PROCESS and detect_membership(os.environ):
        raise InputError(
            "`maskline benchmark` starts its own workers, so it can't run under mpirun, srun or TF_CONFIG.\n"
            "Run it by itself, and give the number of workers in runtime.workers."
        )
    if config.data.good and not config.data.sources:
        raise InputError(
            "A model from good parts alone takes no training steps, so there are none to time.\n"
            "Make it with `maskline run`, and time it with `maskline benchmark --model`."
        )
    steps = warmup + iterations
    length = {"steps": steps, "epochs": None, "time_budget": None, "patience": None}
    length |= {"validate_every": steps, "validation_steps": 1}
    settings = {f"train.{name}": value for name, value in length.items()}
    settings |= {"runtime.log_every": 1, "runtime.mlflow": None, "runtime.metadata_store": None}
    result = runner.run(config.with_settings(settings), scratch, listener, gate=False)
    assert result.run_id and result.model and result.plan
    folder = History(Workdir(scratch)).run(result.run_id).outputs["Trainer", "model_run"]
    plan = Plan.of(load_config(result.plan))
    batch_size = plan.train.batch_size
    figures = summarise(step_seconds(folder / LOG_FILE, batch_size), batch_size, warmup)
    waited = json.loads((folder / FINISHED_FILE).read_bytes())["input_wait"]
    figures |= {"size": window_of(plan), "precision": plan.runtime.precision, "input_wait": round(waited, 4)}
    return figures, Path(result.model), plan.data


def time_inference(
    stored: StoredModel, runtime: Runtime | None, data: DataConfig, warmup: int, iterations: int, listener: Listener
) -> dict[str, Any]:
    """Times the model on the data's images, test images first; with no data, on noise of the model's working size."""
    card, runtime = stored.card, stored.runtime_for(runtime)
    size, images = _own_images(card, data, listener) if data.all_sources else _noise(card)
    with tensorflow_silenced():
        seconds = inference_seconds(Model(stored, runtime), images, warmup + iterations, listener)
    is_int8 = stored.export and stored.export.card.export.format == "onnx-int8"
    precision = "int8" if is_int8 else "bfloat16" if runtime == "openvino-bf16" else "float32"
    about = {"size": size, "precision": precision, "runtime": runtime}
    return summarise(seconds, 1, warmup) | about


def _own_images(card: Card, data: DataConfig, listener: Listener) -> tuple[tuple[int, int], Iterator[Raster]]:
    survey, _ = survey_for(card, data, listener)
    encoder, samples = RecordMaker.of(survey), sorted(survey.samples, key=lambda sample: sample.split != "test")
    return encoder.description.median_size, (encoder.read(sample)[0] for sample in itertools.cycle(samples))


def _noise(card: Card) -> tuple[tuple[int, int], Iterator[Raster]]:
    shape = (*card.geometry.size, card.channels)
    pixels = np.random.default_rng(0).normal(card.normalisation.mean, card.normalisation.deviation, shape)
    if card.dtype != "float32":
        pixels = pixels.clip(np.iinfo(card.dtype).min, np.iinfo(card.dtype).max)
    return card.geometry.size, itertools.repeat(Raster(pixels.astype(card.dtype)))
