"""Where a run's figures go: a JSON-lines log, TensorBoard and MLflow."""

import json
import logging
import math
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from maskline.modules.config.passwords import redacted, reveal
from maskline.modules.data.overlays import class_colours, overlay, to_rgb
from maskline.modules.errors import InputError
from maskline.modules.training.job import LOG_FILE, Job

Sample = tuple[np.ndarray, np.ndarray, np.ndarray]  # images, true masks, predicted masks


def _numbers(values: dict[str, Any], prefix: str) -> dict[str, float]:
    """Flattens {"iou": {"crack": 0.5}} to {"prefix/iou/crack": 0.5}, leaving out all but finite numbers."""
    flat: dict[str, float] = {}
    for key, value in values.items():
        if isinstance(value, dict) and key != "pixels":
            flat |= _numbers(value, f"{prefix}/{key}")
        elif isinstance(value, int | float) and math.isfinite(value):
            flat[f"{prefix}/{key}"] = float(value)
    return flat


class Trackers:
    """Only the chief's are `active`, so that there is one record of a run."""

    def __init__(self, job: Job, active: bool, log_file: str = LOG_FILE) -> None:
        self._job, self._active, self._log_file, runtime = job, active, log_file, job.plan.runtime
        self._board = self._mlflow = None
        if active:
            os.makedirs(job.folder, exist_ok=True)
        self._profiling = self._profiled = False
        if active and runtime.tensorboard:
            self._board = tf.summary.create_file_writer(job.path("tensorboard"), flush_millis=10_000)
        if active and runtime.mlflow and log_file == LOG_FILE:
            self._mlflow = MlflowRun(job)

    def record(self, kind: str, step: int, values: dict[str, Any], sample: Sample | None = None) -> None:
        if not self._active:
            return
        with open(self._job.path(self._log_file), "a") as file:
            file.write(json.dumps({"kind": kind, "step": step, "time": round(time.time(), 3), **values}) + "\n")
        numbers = _numbers(values, kind)
        if self._mlflow:
            self._mlflow.record(step, numbers)
        if self._board:
            with self._board.as_default(step):
                for name, value in numbers.items():
                    tf.summary.scalar(name, value)
                if sample:
                    tf.summary.image(f"{kind}/image_truth_prediction", self._draw(sample), max_outputs=4)

    def _draw(self, sample: Sample) -> np.ndarray:
        data = self._job.description
        colours = class_colours(len(data.classes), data.background)
        rows = []
        for pixels, *masks in zip(*sample, strict=True):
            image = to_rgb(pixels.astype(data.dtype))
            rows.append(np.concatenate([image, *(overlay(image, m, colours, data.background) for m in masks)], axis=1))
        return np.stack(rows)

    def profile(self, next_step: float) -> None:
        first, last = self._job.plan.runtime.profile_steps or (0, -1)
        if self._profiling and next_step > last:
            tf.profiler.experimental.stop()
            self._profiling = False
        elif self._active and not self._profiled and first <= next_step <= last:
            tf.profiler.experimental.start(self._job.path("tensorboard"))
            self._profiling = self._profiled = True

    def close(self, status: str) -> None:
        self.profile(math.inf)
        if self._board:
            self._board.close()
        if self._mlflow:
            self._mlflow.close(status)


class MlflowRun:
    """One run for each fingerprint, so that a resumed run goes on with its own curves."""

    def __init__(self, job: Job) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        runtime, fingerprint = job.plan.runtime, job.card.fingerprint
        try:
            self._client = client = MlflowClient(reveal(runtime.mlflow or ""))
            known = client.get_experiment_by_name(runtime.experiment)
            # Beside a local store; MLflow's default is whichever folder a process happens to run in.
            store = runtime.mlflow or ""
            files = (
                Path(store.removeprefix("sqlite:///")).with_name("mlflow-artifacts")
                if store.startswith("sqlite:///")
                else None
            )
            experiment = (
                known.experiment_id
                if known
                else client.create_experiment(runtime.experiment, files and files.absolute().as_uri())
            )
            earlier = client.search_runs([experiment], f"tags.fingerprint = '{fingerprint}'")
            run = earlier[0] if earlier else client.create_run(experiment, tags={"fingerprint": fingerprint})
            self._id = run.info.run_id
            settings = job.plan.model_dump(include={"model", "train"})
            params = [
                Param(f"{name}.{key}", str(value))
                for name, section in settings.items()
                for key, value in section.items()
            ]
            client.log_batch(self._id, params=[] if earlier else params)
        except Exception as error:  # each kind of store raises its own
            raise InputError(f"The MLflow store can't be used: {redacted(str(error))}\nCheck runtime.mlflow.") from None

    def record(self, step: int, numbers: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        # Class names are users' text, and MLflow takes few characters.
        metrics = [Metric(re.sub(r"[^\w/ -]", "_", name), value, now, step) for name, value in numbers.items()]
        self._attempt(self._client.log_batch, metrics=metrics)

    def record_release(self, tags: dict[str, str], metrics: dict[str, Any], files: Sequence[Path], model: Path) -> None:
        self.record(0, _numbers(metrics, "test"))
        for key, value in tags.items():
            self._attempt(self._client.set_tag, key=key, value=value)
        for file in files:
            self._attempt(self._client.log_artifact, local_path=str(file))
        self._attempt(self._client.log_artifacts, local_dir=str(model), artifact_path="model")
        self.close("FINISHED")

    def close(self, status: str) -> None:
        self._attempt(self._client.set_terminated, status=status)

    def _attempt(self, call: Any, **arguments: Any) -> None:
        try:
            call(self._id, **arguments)
        except Exception as error:  # a tracking server that goes away must not end a run
            logging.error("MLflow took no record: %s", redacted(str(error)))
