"""Predictions of every pair by a model that never saw it, which `audit` and `cross-validate` share."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from maskline.modules.config.schema import Config
from maskline.modules.config.values import format_duration
from maskline.modules.data.survey.samples import Survey
from maskline.modules.digests import digest
from maskline.modules.errors import InputError
from maskline.modules.evaluation.labelled_data import survey_for
from maskline.modules.events import Listener, Warnings, warning
from maskline.modules.labelling.findings import FEW_STEPS
from maskline.modules.models.pretrained import require_one_of
from maskline.modules.planning.data_fit import require_fit
from maskline.modules.planning.encoders import possible_weights
from maskline.modules.planning.fingerprint import fingerprint
from maskline.modules.planning.situation import Situation
from maskline.modules.training.folds.assignment import assign_folds
from maskline.modules.training.folds.predictions import FOLDS_FOLDER, FoldRecord, Predictions
from maskline.pipeline.local.runner import with_full_paths
from maskline.pipeline.workdir import Workdir

MOST_FOLDS = 100
_USUAL_BUDGET = 300.0


@dataclass(frozen=True)
class OutOfFold:
    survey: Survey
    folds: list[list[int]]  # positions in the survey's samples
    predictions: Predictions
    records: list[FoldRecord]
    warnings: list[str]
    budget: float | None

    def more_training(self, steps: int) -> str:
        """Says how to give a fold that had so few steps a good many, and at least twice as many."""
        factor = max(2, 3 * FEW_STEPS / max(steps, 1))
        if not self.budget:
            return f"Run it again with --set train.steps={round(factor * steps)}."
        seconds = max(self.budget, sum(record.seconds for record in self.records))
        return f"Run it again with --time-budget {math.ceil(min(factor, 20) * seconds / 60)}m."


@contextmanager
def out_of_fold(config: Config, count: int, workdir: Workdir, listener: Listener) -> Iterator[OutOfFold]:
    """Holds the workdir, so that `clean` removes nothing meanwhile."""
    started, config = time.monotonic(), with_full_paths(config)
    if not config.data.sources:
        raise InputError("No data is named.\nGive --data a folder of images and masks.")
    if not 2 <= count <= MOST_FOLDS:
        raise InputError(f"The number of folds is {count}.\nChoose from 2 to {MOST_FOLDS}.")
    if not (config.train.time_budget or config.train.steps or config.train.epochs):
        config = config.model_copy(update={"train": config.train.model_copy(update={"time_budget": _USUAL_BUDGET})})
    listener = Warnings(listener)
    survey, _ = survey_for(None, config.data.model_copy(update={"leave_out": ()}), listener)
    survey.samples += survey.set_aside  # the folds keep copies together, so none has to be left out
    data = survey.require_sound()
    if sum(map(bool, data.pixels)) < 2:
        raise InputError(f"The masks in {config.data.sources[0].path} hold only one class.\nLabel more images.")
    require_fit(config, data)
    listener({"kind": "survey", "survey": survey, "with_splits": False})
    folds, reading = assign_folds(survey, count), time.monotonic() - started
    order = [(sample.facts.image_digest + sample.facts.mask_digest).hex() for sample in survey.samples]
    stamp = digest([fingerprint(data.digest, config), folds, order])[:16]

    with workdir.create().one_run_at_a_time(listener):
        stored = Predictions(workdir.root / FOLDS_FOLDER / stamp)
        if done := sum(bool(stored.finished(number)) for number in range(count)):
            listener({"kind": "note", "text": f"{done} of the {count} folds are kept from an earlier command."})
        if done < count:
            require_one_of(possible_weights(config, Situation(data, len(order))), listener)
            started = time.monotonic() - reading  # waiting for another run or a download is not part of the budget
            from maskline.modules.training.folds.schedule import predict_folds  # TensorFlow

            predict_folds(survey, folds, config, stored, started, listener)
        records = [record for number in range(count) if (record := stored.finished(number))]
        budget, seconds = config.train.time_budget, sum(record.seconds for record in records)
        if budget and seconds > 1.1 * budget:
            took = format_duration(seconds)
            listener(warning(f"This took {took}, as the budget is too short to read and predict every pair."))
        yield OutOfFold(survey, folds, stored, records, listener.texts, budget)
