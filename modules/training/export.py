"""Turns trained weights into a SavedModel with a checked ONNX file. Where only thresholds change, it reuses weights."""

import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from maskline.modules import events
from maskline.modules.config.user_code import import_functions
from maskline.modules.conversion.converter import checked_export
from maskline.modules.conversion.onnx_library import convert_with_library
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import Description
from maskline.modules.environment import lone_images_are_slow
from maskline.modules.errors import InputError
from maskline.modules.evaluation.operating_points import Aim
from maskline.modules.events import Listener, warning
from maskline.modules.exports.card import MODEL_FORMAT, Card, Neighbours, TrainingSummary, embedding_of, read_card
from maskline.modules.exports.export_file import ONNX_FILE, ExportError, in_one_line
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.exports.saved_model import export_model, stored_weights
from maskline.modules.files import write_atomically
from maskline.modules.inference.runtimes import SavedModel
from maskline.modules.models.network import ARCHITECTURES, deepest_features, set_weights
from maskline.modules.planning.fingerprint import fingerprint, weights_fingerprint
from maskline.modules.preprocessing.pixels import as_written, normalise, to_working_form
from maskline.modules.releases.integrity import damage_of
from maskline.modules.releases.serving_folder import read_release, versions
from maskline.modules.training.checkpoints import State
from maskline.modules.training.features import FeatureCache, Views, view_key
from maskline.modules.training.input import records
from maskline.modules.training.input.batches import Samples
from maskline.modules.training.input.records import Records, list_files
from maskline.modules.training.job import FINISHED_FILE, JOB_FILE, LOG_FILE, UNCHECKED_ONNX_FILE, Job, training_folder
from maskline.modules.training.learner import Learner
from maskline.modules.training.setup.job_planner import config_of, training_files
from maskline.modules.training.validation.calibration import with_evidence
from maskline.modules.training.validation.object_thresholds import of_classes, tune_objects
from maskline.modules.training.validation.thresholds import Seen, aimed_at, describe_tuning, tune, with_min_score
from maskline.modules.training.validation.validator import Validator, plain_network

_CHECKED_IMAGES, _CHECKED_PIXELS = 8, 1e6  # at most; `maskline export` checks more
_SECONDS_TO_CONVERT = 180

_IMAGES, _LEAST_IMAGES = 64, 8
_PIXELS = _IMAGES * 256 * 256  # of each split, since the encoder must run on them


def export_trained(job: Job, learner: Learner, validator: Validator, listener: Listener) -> None:
    """Exports the chosen weights, and records that training is over. Only the chief calls it."""
    state = learner.state
    seen = [] if job.plan.train.trains_on_validation else validator.seen_with(learner.chosen)
    network = plain_network(job) if learner.encoder else validator.network
    set_weights(network, learner.frozen | learner.chosen)
    card = job.card.model_copy(update={"training_summary": summarise(job, network, validator)})
    started = time.monotonic()
    if job.plan.model.prototypes or job.held_back:
        network, card = with_evidence(job, network, card, listener)
    excess = time.monotonic() - started - job.reserved_seconds if job.reserved_seconds else 0.0  # over the estimate
    export_tuned(job, network, card, seen, listener)
    _record_outcome(
        job, replace(state, seconds=state.seconds + excess, encoding_seconds=state.encoding_seconds + excess)
    )


def export_prototypes(job: Job, listener: Listener) -> None:
    """Makes and exports a model that has only prototypes."""
    started = time.monotonic()
    network, card = with_evidence(job, None, job.card, listener)
    summary, seconds = _summary_of(job.description, neighbours=None), time.monotonic() - started
    export_tuned(job, network, card.model_copy(update={"training_summary": summary}), [], listener)
    _record_outcome(job, State(seconds=seconds, encoding_seconds=seconds))


def _record_outcome(job: Job, state: State) -> None:
    outcome = {
        "steps": state.step,
        "seconds": state.seconds,
        "encoding_seconds": state.encoding_seconds,
        "input_wait": state.waiting_seconds / state.seconds if state.seconds else 0.0,
        "recoveries": state.recoveries,
        "metrics": state.metrics,
    }
    write_atomically(job.path(FINISHED_FILE), json.dumps(outcome))


def export_tuned(job: Job, network: keras.Model, card: Card, seen: Seen, listener: Listener) -> None:
    """Sets the operating point, which goes inside the model, and exports it."""
    data, stated, aim, area_ratio = job.description, job.plan.model, Aim.of(job.plan.gate), job.area_ratio
    seen = [] if card.trained_on_validation else seen  # images that were trained on would make any threshold look good
    # A floor on region recall is met by thresholds and smallest regions, where there are regions to count.
    by_pixels = stated.decides_by_pixels or (seen and aim.min_recall is not None)
    if card.objects:  # which decide the classes' thresholds too, unless a floor needs others
        objects, thresholds, line = tune_objects(seen, data, stated, area_ratio)
        listener(events.note(line))
        card, seen = card.model_copy(update={"objects": objects}), of_classes(seen, data)
        if not aim:
            stated = stated.with_settings({"thresholds": thresholds, "min_region": stated.min_region or 0})
    if stated.min_score is not None or (card.evidence and not by_pixels):
        tuning = tune(seen, data, stated.with_settings({"min_region": stated.min_region or 0}), area_ratio)
        tuning = with_min_score(tuning, card.evidence, aim, data, stated)
    else:
        tuning = tune(seen, data, stated, area_ratio)
        tuning = aimed_at(aim, tuning, seen, data, stated, area_ratio) if seen and aim else tuning
    for line in describe_tuning(tuning, card.evidence) if aim or card.evidence or not card.objects else ():
        listener(events.note(line))
    decisions = {name: getattr(tuning, name) for name in ("thresholds", "min_region", "min_score")}
    decisions["pixel_size"] = job.plan.data.pixel_size
    is_new_kind = tuning.min_score is not None or stated.prototypes or card.objects or card.slicing
    card = card.model_copy(update=decisions | {"format_version": MODEL_FORMAT if is_new_kind else 1})
    export_model(network, card, job.export_folder)
    write_onnx(job.model_copy(update={"card": card}), network)


def write_onnx(job: Job, network: keras.Model) -> None:
    """Leaves an unchecked graph for `add_onnx`, if our own writer knows the network's layers."""
    unchecked = Path(job.path(UNCHECKED_ONNX_FILE))
    unchecked.unlink(missing_ok=True)  # of an earlier start, which was stopped
    try:
        write_atomically(unchecked, to_onnx(network, job.card))
    except Exception:  # nothing here may cost a trained model
        logging.warning("The network is left to tf2onnx.", exc_info=True)


def add_onnx(job: Job, listener: Listener, seconds: float = _SECONDS_TO_CONVERT) -> None:
    """Checks the graph and adds it to the model. Here TensorFlow runs as it does for any client."""
    unchecked, original = Path(job.path(UNCHECKED_ONNX_FILE)), SavedModel(Path(job.export_folder))
    with _or_a_warning(listener):
        if unchecked.exists():
            network = unchecked.read_bytes()
            unchecked.unlink()
        else:
            listener(events.note("  Converting the network to ONNX with tf2onnx."))
            network = convert_with_library(original.path, seconds)
        export = checked_export(network, "onnx", original, list(_validation_images(job)))
        write_atomically(Path(job.export_folder, ONNX_FILE), export.content)


@contextmanager
def _or_a_warning(listener: Listener) -> Iterator[None]:
    """Turns a failure into a warning. The ONNX file only saves time, so it must never cost a trained model."""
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
    """Gives Transform's copies, brought back to their own scale. Those with foreground come first."""
    scale, pixels = 1 if isinstance(job.stored, tuple) else 1 / job.stored, 0
    side = max(1, int(_CHECKED_PIXELS**0.5 / scale))
    for image in records.first_images(job.validation_files, job.card.dtype, _CHECKED_IMAGES):
        image = to_working_form(tf.cast(image[:side, :side], tf.float32), scale, job.card.dtype)
        yield Raster(image.numpy().astype(job.card.dtype))
        if (pixels := pixels + image.shape[0] * image.shape[1]) >= _CHECKED_PIXELS:
            return


def summarise(job: Job, network: keras.Model, validator: Validator) -> TrainingSummary | None:
    """Records what the training images look like. `network` includes the encoder, and has its final weights."""
    assert validator.training
    neighbours, scaling = None, job.card.normalisation
    # A model of good parts flags other content, so that must not also count as a sign of a changed camera.
    has_neighbours = job.task.is_supervised and job.plan.model.architecture in ARCHITECTURES
    if has_neighbours and (features := deepest_features(network)) is not None:
        encoder = keras.Model(network.input, features)

        @tf.function(input_signature=[tf.TensorSpec([None, None, job.card.channels])], autograph=False)
        def encode(image: tf.Tensor) -> tf.Tensor:
            images = [normalise(image, scaling.mean, scaling.deviation)] * (2 if lone_images_are_slow() else 1)
            return encoder(tf.stack(images), training=False)[0]

        sets = validator.training, validator.validation
        embeddings = [np.array(list(_embeddings(samples, validator.features, encode))) for samples in sets]
        if all(embedding.size and np.isfinite(embedding).all() for embedding in embeddings):
            neighbours = Neighbours.of(*embeddings)
    return _summary_of(job.description, neighbours)


def _summary_of(data: Description, neighbours: Neighbours | None) -> TrainingSummary | None:
    if not data.appearance:  # of records that an earlier release wrote
        return None
    sizes = {"smallest_size": data.smallest_size, "largest_size": data.largest_size}
    return TrainingSummary(appearance=data.appearance, neighbours=neighbours, **sizes)


def _embeddings(
    samples: Samples, cache: FeatureCache | None, encode: Callable[[np.ndarray], tf.Tensor]
) -> Iterator[np.ndarray]:
    if isinstance(samples, Views):
        unchanged = samples.dataset().filter(
            as_written(lambda view: tf.strings.regex_full_match(view["planes"], ".*-0"))
        )
        for view in unchanged.shuffle(samples.shuffle_buffer, seed=1).take(_IMAGES):
            yield embedding_of(samples.cache.deepest_features(view["planes"], view["size"]).numpy())
        return
    pixels = 0
    for number, (_, image, mask) in enumerate(itertools.islice(samples.network_inputs(), _IMAGES), start=1):
        features = cache.deepest_features(view_key(image), tf.constant(mask.shape)) if cache else encode(image)
        yield embedding_of(features.numpy())
        pixels += 0 if cache else mask.size
        if pixels >= _PIXELS and number >= _LEAST_IMAGES:
            return


def job_with_earlier_weights(arguments: Any) -> Job | None:
    """Makes a job that reuses a stored model's weights, if any fit. `arguments` are those of TFX's run_fn."""
    settings, description = arguments.custom_config, Description.model_validate(arguments.hyperparameters)
    config = config_of(arguments)
    stamp, wanted = fingerprint(description.digest, config), weights_fingerprint(description.digest, config)
    for model, card in _models_with(wanted, Path(settings["serving"]), Path(settings["training"])):
        if card.fingerprint == stamp:  # which resumes from its own checkpoints
            continue
        with suppress(OSError, ValueError):
            folder = training_folder(settings["training"], card.fingerprint)
            earlier = Job.model_validate_json((folder / JOB_FILE).read_bytes())
            stated = {
                "model.thresholds": config.model.thresholds,
                "model.min_region": config.model.min_region,
                "model.min_score": config.model.min_score,
                "gate": config.gate,
                "data.pixel_size": config.data.pixel_size,
                "runtime.code_folders": config.runtime.code_folders,
            }
            changes = {
                "plan": earlier.plan.with_settings(stated),
                "card": card.model_copy(
                    update={"fingerprint": stamp, "thresholds": {}, "min_region": {}, "min_score": None}
                ),
                "train_files": training_files(arguments)[0],
                "validation_files": list_files(arguments.eval_files),
                "folder": str(training_folder(settings["training"], stamp)),
                "export_folder": arguments.serving_model_dir,
                "reused_model": str(model),
            }
            return earlier.model_copy(update=changes)
    return None


def _models_with(weights: str, serving: Path, training: Path) -> Iterator[tuple[Path, Card]]:
    """Finds models with these weights: among the versions, newest first, and then among those never released."""
    models = [serving / str(version) for version in reversed(versions(serving))]
    for finished in sorted(training.glob(f"*/{FINISHED_FILE}")):
        with suppress(OSError, ValueError, KeyError):
            models.append(Path(json.loads(finished.with_name(JOB_FILE).read_bytes())["export_folder"]))
    for model in models:
        with suppress(InputError):  # it is damaged, or `clean` has removed it
            if (card := read_card(model)).weights_fingerprint == weights and not damage_of(
                model, read_release(model, 0)
            ):
                yield model, card


def export_again(job: Job, listener: Listener) -> None:
    assert job.reused_model
    text = "  Only the operating point has changed, so the weights of an earlier run are used again."
    listener(events.note(text))
    import_functions(job.plan)
    weights, metrics = stored_weights(Path(job.reused_model)), None
    if job.plan.model.prototypes:  # its card has all the evidence that there is
        network, seen = job.task.network(job.plan.model, job.card), Seen()
        set_weights(network, weights)
    else:
        validator = Validator(job, None, Records(job, job.validation_files, training=False))
        metrics = validator(weights)
        network, seen = validator.network, validator.seen_with(validator.weights())
    export_tuned(job, network, job.card, seen, listener)
    write_atomically(
        job.path(LOG_FILE), json.dumps({"kind": "reuse", "step": 0, "model": job.reused_model}).encode() + b"\n"
    )
    _record_outcome(job, State(metrics=metrics))
