"""Turns the trained weights into a SavedModel, with a checked ONNX file inside it for predicting without TensorFlow."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras
import tensorflow as tf

from maskline.modules.conversion.converter import checked_export
from maskline.modules.conversion.onnx_library import convert_with_library
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.evaluation.operating_points import Aim
from maskline.modules.events import Listener, warning
from maskline.modules.exports.card import Card
from maskline.modules.exports.export_file import ONNX_FILE, ExportError, in_one_line
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.exports.saved_model import export_model
from maskline.modules.files import whole_or_not_at_all
from maskline.modules.inference.tensorflow_runtime import SavedModel
from maskline.modules.models.network import set_weights
from maskline.modules.preprocessing.pixels import to_working_form
from maskline.modules.training.checkpoints import write_whole
from maskline.modules.training.input import records
from maskline.modules.training.job import FINISHED_FILE, UNCHECKED_ONNX_FILE, Job
from maskline.modules.training.learner import Learner
from maskline.modules.training.summary import summarise
from maskline.modules.training.validation.floors import aimed_at
from maskline.modules.training.validation.logits import Seen
from maskline.modules.training.validation.thresholds import describe_tuning, tune
from maskline.modules.training.validation.validator import Validator, plain_network

_IMAGES, _PIXELS = 8, 1e6  # at most; `maskline export` checks more
_SECONDS_TO_CONVERT = 180


def export_trained(job: Job, learner: Learner, validator: Validator, listener: Listener) -> None:
    """On the chief."""
    assert validator.training
    state = learner.state
    seen = [] if job.plan.train.trains_on_validation else validator.seen_with(learner.chosen)
    network = plain_network(job) if learner.encoder else validator.network
    set_weights(network, learner.frozen | learner.chosen)
    summary = summarise(job, network, validator.training, validator.validation)
    export_tuned(job, network, job.card.model_copy(update={"training_summary": summary}), seen, listener)
    outcome = {
        "steps": state.step,
        "seconds": state.seconds,
        "encoding_seconds": state.encoding_seconds,
        "input_wait": state.waiting_seconds / state.seconds if state.seconds else 0.0,
        "recoveries": state.recoveries,
        "metrics": state.metrics,
    }
    write_whole(job.path(FINISHED_FILE), json.dumps(outcome).encode())


def export_tuned(job: Job, network: keras.Model, card: Card, seen: Seen, listener: Listener) -> None:
    """The thresholds are tuned first, as they go inside the model."""
    geometry, data = card.geometry, job.description
    area_ratio = math.prod(data.median_size) / math.prod(geometry.size)  # image pixels to a working pixel
    area_ratio = geometry.scale**-2 if geometry.mode == "tiles" else area_ratio
    seen = [] if card.trained_on_validation else seen  # images that were trained on would make any threshold look good
    tuning = tune(seen, data, job.plan.model, area_ratio)
    if seen and (aim := Aim.of(job.plan.gate)):
        tuning = aimed_at(aim, tuning, seen, data, job.plan.model, area_ratio)
    for line in describe_tuning(tuning):
        listener({"kind": "note", "text": line})
    card = card.model_copy(update={"thresholds": tuning.thresholds, "min_region": tuning.min_region})
    export_model(network, card, job.export_folder)
    write_onnx(job.model_copy(update={"card": card}), network)


def write_onnx(job: Job, network: keras.Model) -> None:
    """On the chief, which has the network. It leaves a graph for `add_onnx`, if our own writer knows its layers."""
    unchecked = job.path(UNCHECKED_ONNX_FILE)
    if tf.io.gfile.exists(unchecked):  # of an earlier start, which was stopped
        tf.io.gfile.remove(unchecked)
    try:
        write_whole(unchecked, to_onnx(network, job.card))
    except Exception:  # nothing here may cost a trained model
        logging.warning("The network is left to tf2onnx.", exc_info=True)


def add_onnx(job: Job, listener: Listener, seconds: float = _SECONDS_TO_CONVERT) -> None:
    """The graph is checked here, where TensorFlow runs as it does for any client."""
    unchecked, original = Path(job.path(UNCHECKED_ONNX_FILE)), SavedModel(Path(job.export_folder))
    with _or_a_warning(listener):
        if unchecked.exists():
            network = unchecked.read_bytes()
            unchecked.unlink()
        else:
            listener({"kind": "note", "text": "  Converting the network to ONNX with tf2onnx."})
            network = convert_with_library(original.path, seconds)
        export = checked_export(network, "onnx", original, list(_validation_images(job)))
        with whole_or_not_at_all(Path(job.export_folder, ONNX_FILE)) as partial:
            partial.write_bytes(export.content)


@contextmanager
def _or_a_warning(listener: Listener) -> Iterator[None]:
    """The ONNX file only saves time, so no failure to make it may cost a trained model."""
    try:
        yield
    except Exception as error:
        logging.exception("The ONNX file could not be made.")
        cause = error if isinstance(error, ExportError) else f"{type(error).__name__}: {in_one_line(error)}"
        text = (
            f"The model is trained, but it gets no ONNX file: {cause}. "
            "It can still be served. `predict` will run it with TensorFlow, which is slower."
        )
        listener(warning(text))


def _validation_images(job: Job) -> Iterator[Raster]:
    """Transform's copies, brought back to their own scale. Those with foreground come first."""
    scale, pixels = 1 if isinstance(job.stored, tuple) else 1 / job.stored, 0
    side = max(1, int(_PIXELS**0.5 / scale))
    for image in records.first_images(job.validation_files, job.card.dtype, _IMAGES):
        image = to_working_form(tf.cast(image[:side, :side], tf.float32), scale, job.card.dtype)
        yield Raster(image.numpy().astype(job.card.dtype))
        if (pixels := pixels + image.shape[0] * image.shape[1]) >= _PIXELS:
            return
