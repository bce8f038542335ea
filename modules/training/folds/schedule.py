"""Shares the time budget among the folds that are still to do."""

import shutil
import time

import numpy as np

from maskline.modules.cache import plain_path
from maskline.modules.config.schema import Config
from maskline.modules.data.survey.samples import Survey
from maskline.modules.events import Listener, with_progress
from maskline.modules.inference.decision import MaskBuilder, softmax
from maskline.modules.inference.resampling import at_own_size
from maskline.modules.inference.stored_model import with_decisions
from maskline.modules.threads import in_threads
from maskline.modules.training.folds.fold_trainer import FoldTrainer
from maskline.modules.training.folds.predictions import FoldRecord, Predictions
from maskline.modules.training.folds.preparation import prepare

# Shares of the budget: by when more views stop being encoded; for scoring at the end; and for training, at least.
_ENCODING, _SCORING, _LEAST_TRAINING = 0.4, 0.07, 0.25
_FIRST_OVERHEAD = 0.3  # of a fold's time, until it is measured


def predict_folds(
    survey: Survey, folds: list[list[int]], config: Config, stored: Predictions, started: float, listener: Listener
) -> None:
    """The budget counts from the moment `started`, and includes what finished folds have spent."""
    records = [stored.finished(number) for number in range(len(folds))]
    waiting, budget = [at for at, record in enumerate(records) if not record], config.train.time_budget
    seconds_left = (1 - _SCORING) * (budget or np.inf) - sum(record.seconds for record in records if record)
    deadline, overhead = started + seconds_left, None
    stored.folder.mkdir(parents=True, exist_ok=True)
    job = prepare(survey, folds, config, plain_path(stored.folder.parent) / stored.folder.name, listener)
    trainer = FoldTrainer(job, listener, started + _ENCODING * seconds_left)
    card = with_decisions(job.card, config.model.thresholds, config.model.min_region)

    def keep(item: tuple[int, np.ndarray]) -> None:
        index, logits = item[0], np.array(item[1].transpose(2, 0, 1), np.float32, order="C")
        facts, builder = survey.samples[index].facts, MaskBuilder(card)
        for band in at_own_size([logits], (logits.shape[1], logits.shape[2]), (facts.height, facts.width)):
            builder.add(band)
        stored.write(index, np.concatenate(list(builder.bands())), softmax(logits))

    for done, number in enumerate(waiting):
        began, task, seconds = time.monotonic(), f"Fold {number + 1} of {len(folds)}", None
        if budget:
            share = (deadline - began) / (len(waiting) - done)
            seconds = max(share - (overhead or _FIRST_OVERHEAD * share), _LEAST_TRAINING * budget / len(folds))
        training, held_out = trainer.samples(number)
        state = trainer.train(training, seconds, task)
        kept = in_threads(keep, zip(folds[number], trainer.predict(training, held_out), strict=True), 2)
        list(with_progress(kept, f"{task}, predicting", len(folds[number]), listener))
        now = time.monotonic()
        stored.finish(number, FoldRecord(state.step, round(now - started, 1)))
        started, overhead = now, now - began - state.seconds
        listener({"kind": "step", "name": task, "finished": True, "seconds": now - began})
    for scratch in (stored.folder / "records", job.folder):
        shutil.rmtree(scratch, ignore_errors=True)
