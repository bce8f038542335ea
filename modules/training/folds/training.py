"""Trains a model for each fold within one time budget. None is released, so this needs no pipeline."""

import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from maskline.modules import events
from maskline.modules.cache import plain_path
from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.config.schema import Config
from maskline.modules.data.decoding.images import conform
from maskline.modules.data.description import LEAST_GOOD_PARTS, Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.records import KEPT_FEATURES, Record, RecordMaker
from maskline.modules.data.statistics import looks_inverted
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.environment import in_threads, usable_cores
from maskline.modules.evaluation.operating_points import Aim, aimed_score
from maskline.modules.events import Listener, with_progress
from maskline.modules.exports.card import Card
from maskline.modules.inference.model import with_decisions
from maskline.modules.inference.predictor import at_original_size
from maskline.modules.models.network import set_weights
from maskline.modules.planning.anomalies import MOST_RESERVED, held_back_count
from maskline.modules.planning.plan import Situation, measure_machine
from maskline.modules.planning.planner import make_plan, stored_as
from maskline.modules.preprocessing.pixels import RESIZER_INPUTS, pair_resizer
from maskline.modules.tasks import task_of
from maskline.modules.tasks.decoding import softmax
from maskline.modules.training.checkpoints import State
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import Team
from maskline.modules.training.features import Encoding, FeatureCache
from maskline.modules.training.folds.predictions import FoldRecord, Predictions
from maskline.modules.training.input.batches import Samples, Share, training_batches
from maskline.modules.training.input.parts import parts_in, parts_to_hold_back
from maskline.modules.training.input.records import Records, record_writer, serialise
from maskline.modules.training.job import Job
from maskline.modules.training.learner import Learner
from maskline.modules.training.loop import fit
from maskline.modules.training.setup.job_planner import Places, plan_job
from maskline.modules.training.setup.mask_counts import count_mask, sum_mask_counts, with_shapes
from maskline.modules.training.tracking import Trackers
from maskline.modules.training.validation.calibration import with_evidence
from maskline.modules.training.validation.object_thresholds import tune_objects
from maskline.modules.training.validation.validator import (
    Validator,
    for_the_predictor,
    logits_of_records,
    plain_network,
)
from maskline.modules.wording import counted

# Shares of the budget: by when more views stop being encoded; for scoring at the end; and for training, at least.
_ENCODING, _SCORING, _LEAST_TRAINING = 0.4, 0.07, 0.25
_FIRST_OVERHEAD = 0.3  # of a fold's time, until it is measured

_MEASURED = 200  # pairs, for the shapes and the normalisation
_ENCODING_RUN = 0.6  # of the budget: a frozen encoder runs once for all folds, so it is planned as for this long a run


def predict_folds(
    survey: Survey,
    folds: list[list[int]],
    config: Config,
    stored: Predictions,
    started: float,
    listener: Listener,
    as_parts: bool,
) -> None:
    """Trains and predicts each fold. The budget counts from `started`, and includes what finished folds have spent.

    With `as_parts`, each model gets its prototypes and its least score from the other folds, as that of a run does.
    """
    records = [stored.finished(number) for number in range(len(folds))]
    waiting, budget = [at for at, record in enumerate(records) if not record], config.train.time_budget
    seconds_left = (1 - _SCORING) * (budget or np.inf) - sum(record.seconds for record in records if record)
    deadline, overhead = started + seconds_left, None
    stored.folder.mkdir(parents=True, exist_ok=True)
    job = prepare(survey, folds, config, plain_path(stored.folder.parent) / stored.folder.name, listener, as_parts)
    trainer = FoldTrainer(job, listener, started + _ENCODING * seconds_left)

    def keep(card: Card, item: tuple[int, np.ndarray]) -> None:
        index, logits = item
        facts, builder = survey.samples[index].facts, task_of(card).decoder(card)
        for band in at_original_size([logits], (logits.shape[1], logits.shape[2]), (facts.height, facts.width)):
            builder.add(band)
        stored.write(index, builder.mask(), builder.objects(), softmax(logits[: len(card.classes)]))

    for done, number in enumerate(waiting):
        began, task, seconds, reserved = time.monotonic(), f"Fold {number + 1} of {len(folds)}", None, 0.0
        if budget:
            share = (deadline - began) / (len(waiting) - done)
            reserved = min(job.reserved_seconds, MOST_RESERVED * budget / len(folds)) if as_parts else 0.0
            seconds = share - (overhead or _FIRST_OVERHEAD * share + reserved)
            seconds = max(seconds, _LEAST_TRAINING * budget / len(folds))
        training, held_out = trainer.samples(number)
        state = trainer.train(training, seconds, task)
        if as_parts:
            card, logits = trainer.predict_parts(number, training, held_out, reserved)
        else:
            card, logits = job.card, trainer.predict(training, held_out)
        kept = in_threads(partial(keep, _with_usual_decisions(card, job)), zip(folds[number], logits, strict=True), 2)
        list(with_progress(kept, f"{task}, predicting", len(folds[number]), listener))
        now = time.monotonic()
        stored.finish(number, FoldRecord(state.step, round(now - started, 1)))
        started, overhead = now, now - began - state.seconds
        listener(events.step(task, True, now - began))
    for scratch in (stored.folder / "records", job.folder):
        shutil.rmtree(scratch, ignore_errors=True)


def _with_usual_decisions(card: Card, job: Job) -> Card:
    """Applies the stated thresholds and the least score. The held-out pairs may choose nothing."""
    stated, min_score = job.plan.model, job.plan.model.min_score
    if card.evidence and min_score is None and not stated.decides_by_pixels:
        min_score = aimed_score(card.evidence, Aim.of(job.plan.gate))[0]
    if card.objects:
        objects, thresholds, _ = tune_objects([], job.description, stated, job.area_ratio)
        card = card.model_copy(update={"objects": objects, "thresholds": thresholds})
    return with_decisions(card, stated.thresholds, stated.min_region, min_score)


class FoldTrainer:
    """Trains one network again and again from the same start, so that it is built and traced only once."""

    def __init__(self, job: Job, listener: Listener, more_views_until: float) -> None:
        """The job's `validation_files` are the folds. A frozen encoder runs now, once for all of them."""
        self._job, self._listener = job, listener
        self._learner = learner = Learner(job, Team(job, Cluster(), 0), with_checkpoints=False)
        learner.load_starting_weights()
        self._start = {name: variable.numpy() for name, variable in learner.optimiser.variables.items()}
        self._first_state = learner.state
        self._encoding: Encoding | None = None
        if learner.encoder:
            self._encoding = encoding = Encoding(job, learner.encoder, FeatureCache(job, learner.frozen))
            for file in with_progress(job.validation_files, "Encoding", len(job.validation_files), listener):
                encoding.encode(Records(job, [file], training=False), 0)
            folds = [Records(job, [file], training=True) for file in job.validation_files]
            self._views = encoding.encode_views(folds, listener, lambda: time.monotonic() < more_views_until)

    def samples(self, fold: int) -> tuple[Samples, Records]:
        """Gives the other folds' samples, to train on, and this fold's images."""
        files = self._job.validation_files
        held_out = Records(self._job, [files[fold]], training=False)
        if self._encoding:
            others = [view for at, of_fold in enumerate(self._views) if at != fold for view in of_fold]
            return self._encoding.finished(others), held_out
        return Records(self._job, files[:fold] + files[fold + 1 :], training=True), held_out

    def train(self, samples: Samples, seconds: float | None, task: str) -> State:
        config = self._job.plan.train.model_copy(update={"time_budget": seconds})
        learner, trackers = self._learner, Trackers(self._job, active=False)
        learner.state = replace(self._first_state)
        for name, variable in learner.optimiser.variables.items():
            variable.assign(self._start[name])
        # Not through the strategy, whose iterator can take most of a minute to free.
        batches = iter(training_batches(self._job, samples, Share(), step=0, attempt=0))
        fit(learner, config, lambda _: batches, None, trackers, self._listener, task=task)
        return learner.state

    def predict(self, training: Samples, held_out: Records) -> Iterator[np.ndarray]:
        """Gives each image's logits at the working size, [classes, height, width], in the records' order."""
        return Validator(self._job, training, held_out).logits_of_each_image(self._learner.weights())

    def predict_parts(
        self, fold: int, training: Samples, held_out: Records, seconds: float
    ) -> tuple[Card, Iterator[np.ndarray]]:
        """Does the same with the whole model, whose card has the evidence. The prototypes may take `seconds`."""
        files, learner = self._job.validation_files, self._learner
        changes = {"train_files": files[:fold] + files[fold + 1 :], "validation_files": (), "reserved_seconds": seconds}
        job, unet = self._job.model_copy(update=changes), plain_network(self._job)
        set_weights(unet, learner.frozen | Validator(self._job, training, held_out).calibrated(learner.weights()))
        network, card = with_evidence(job, unet, job.card, events.ignore)
        return card, logits_of_records(for_the_predictor(network, card, None), held_out, card.geometry)


def prepare(
    survey: Survey, folds: list[list[int]], config: Config, folder: Path, listener: Listener, as_parts: bool
) -> Job:
    """Writes the folds' records, and plans a job whose `validation_files` are the folds, one each."""
    inverted = _inverted(survey)
    if inverted:
        text = f"  No fold trains on {counted(len(inverted), 'mask')} that may be inverted."
        listener(events.note(text))
    data, statistics = _measured(
        survey, [sample for at, sample in enumerate(survey.samples) if at not in inverted], len(folds)
    )
    config = _for_a_fold(config if as_parts else config.with_settings({"model.prototypes": 0}), data, len(folds))
    maker, form = RecordMaker.of(survey), stored_as(config, data)

    def transformed(index: int) -> bytes:
        """Does to one pair what Ingest and Transform do in a run."""
        sample = survey.samples[index]
        raster, mask = maker.read_labels(sample)
        mask = np.full_like(mask, IGNORE) if index in inverted else mask
        record = maker.record_of(sample, raster, mask)
        resized = pair_resizer(form, data.channels, data.dtype, data.mask_planes)(
            *(record[name] for name in RESIZER_INPUTS)
        )
        fields: Record = {
            name: tensor.numpy().tolist() for name, tensor in zip(("image", "mask"), resized, strict=True)
        }
        fields |= {name: record[name] for name in KEPT_FEATURES}
        fields |= {"foreground_share": [1.0]} if index in inverted else {}  # it is no good part, either
        return serialise(fields | statistics | {"name": [b"%09d" % index]})  # records are read in their names' order

    (folder / "records").mkdir(parents=True, exist_ok=True)
    files = tuple(str(folder / "records" / f"{number}.gz") for number in range(len(folds)))
    for file, fold in with_progress(zip(files, folds, strict=True), "Preparing the folds", len(folds), listener):
        with record_writer(file) as writer:
            for content in in_threads(transformed, fold, min(usable_cores(), 4)):
                writer.write(content)
    places = Places(files, files, serving=None, training=str(folder.parent), export="")
    job = plan_job(config, data, places, is_chief=True, listener=listener)
    # Each fold holds back its share, so that every model finds some in the other folds.
    share = math.ceil(max(held_back_count(job.plan, data), LEAST_GOOD_PARTS) / len(folds))
    held_back = (part.key for file in files if as_parts for part in parts_to_hold_back(parts_in([file]), share))
    return job.model_copy(update={"train_files": (), "held_back": frozenset(held_back)})


def _inverted(survey: Survey) -> set[int]:
    """Finds masks whose classes seem swapped. Where foreground is rare, a few of those would ruin every fold."""
    pixels, background = np.array(list(map(survey.class_pixels, survey.samples))), survey.class_list.background
    shares = (pixels.sum(1) - pixels[:, background]) / np.maximum(pixels.sum(1), 1)
    return set(np.flatnonzero(looks_inverted(shares)).tolist())


def _measured(survey: Survey, samples: list[Sample], folds: int) -> tuple[Description, Record]:
    """Describes the data as if one fold were the validation split. Also gives the pixels' mean and deviation."""
    encoder, data, count = RecordMaker.of(survey), survey.require_sound(), len(survey.samples)
    by_pair, shares = (
        np.array(list(map(survey.class_pixels, samples))),
        {"train": 1 - 1 / folds, "validation": 1 / folds},
    )
    changes = {
        "splits": {"train": count - count // folds, "validation": count // folds, "test": 0},
        "class_pixels": {split: tuple(map(math.ceil, by_pair.sum(0) * share)) for split, share in shares.items()},
        "class_images": {"train": tuple((by_pair > 0).sum(0).tolist())},
        "clean_images": {"train": sum(map(survey.is_clean, samples))},
    }
    data, counts, pixels = data.model_copy(update=changes), [], []
    # Pairs with foreground come first, as it may be rare.
    ranked = sorted(samples, key=lambda sample: (len(survey.classes_in(sample)) < 2, sample.facts.image_digest))
    for sample in ranked[:_MEASURED]:
        raster, mask = encoder.read_labels(sample)
        counts.append(count_mask(mask, data))
        values = conform(raster, data.channels, data.dtype).reshape(-1, data.channels)
        pixels.append(values[:: 1 + len(values) // 1000].astype(np.float64))
    mean, deviation = np.concatenate(pixels).mean(0), np.concatenate(pixels).std(0)
    statistics: Record = {"mean": mean.tolist(), "deviation": np.where(deviation > 0, deviation, 1).tolist()}
    return with_shapes(data, sum_mask_counts(counts)), statistics


def _for_a_fold(config: Config, data: Description, folds: int) -> Config:
    """Adapts the config: the held-out pairs choose nothing, and all folds train in this process."""

    def lasting(seconds: float | None) -> Config:
        runtime = RuntimeConfig(**config.runtime.model_dump(include={"precision", "xla", "code_folders"}))
        settings = {
            "train.time_budget": seconds,
            "train.validation_until": 1.0,
            "train.validations": 1,
            "train.initial_weights": None,  # or a model could start from weights that have seen its fold
            "train.input": config.train.input.with_settings({"parallelism": 2, "prefetch": 2, "service": None}),
            "runtime": runtime.with_settings({"strategy": "one_device", "gpus": min(1, config.runtime.gpus)}),
        }
        return config.with_settings(settings)

    if not (budget := config.train.time_budget):
        return lasting(None)
    shared = lasting(_ENCODING_RUN * budget)
    situation = Situation(data, data.splits["train"], measure_machine(shared.runtime))
    return shared if make_plan(shared, situation).config.train.views else lasting(budget / folds)
