"""Trains one network again and again from the same start, so that it is built and traced only once."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from maskline.modules.errors import RunError
from maskline.modules.events import Listener
from maskline.modules.training.checkpoints import State
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.team import Team
from maskline.modules.training.features.cache import FeatureCache
from maskline.modules.training.features.encoding import Encoding
from maskline.modules.training.features.views import View
from maskline.modules.training.input.batches import Samples, Share, training_batches
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import Job
from maskline.modules.training.learner import Learner
from maskline.modules.training.loop import learning_rate
from maskline.modules.training.step import step_runner
from maskline.modules.training.validation.validator import Validator
from maskline.modules.wording import counted


class FoldTrainer:
    def __init__(self, job: Job, listener: Listener, more_views_until: float) -> None:
        """The job's `validation_files` are the folds. A frozen encoder runs now, once for all of them."""
        self._job, self._listener = job, listener
        team = Team(job, Cluster(), 0)
        self._learner = learner = Learner(job, team)
        learner.load_starting_weights()
        self._start = {name: own.numpy() for name, own in learner.optimiser.variables.items()}
        self._first_state = learner.state
        self._run_steps = step_runner(job, team, learner)
        self._encoding: Encoding | None = None
        if learner.encoder:
            self._encoding = Encoding(job, learner.encoder, FeatureCache(job, learner.frozen))
            self._whole, self._views = self._encode(self._encoding, more_views_until)

    def _encode(self, encoding: Encoding, deadline: float) -> tuple[list[list[View]], list[list[View]]]:
        """By fold: the views to predict, and those to train on."""
        job = self._job

        def until(moment: float) -> Callable[[], bool]:
            def goes_on() -> bool:
                note = counted(encoding.new_views, "view")
                self._listener({"kind": "progress", "task": "Encoding", "done": 0, "total": 0, "note": note})
                return time.monotonic() < moment

            return goes_on

        whole = [
            encoding.encode(Records(job, [file], training=False), 0, until(math.inf)) for file in job.validation_files
        ]
        folds = [Records(job, [file], training=True) for file in job.validation_files]
        views: list[list[View]] = [[] for _ in folds]
        for number in range(job.plan.train.views or 0):
            for own, records in zip(views, folds, strict=True):
                own += encoding.encode(records, number, until(deadline))
        return whole, views

    def samples(self, fold: int) -> tuple[Samples, Samples]:
        """Those of the other folds, and its own."""
        files = self._job.validation_files
        if self._encoding:
            others = [view for at, own in enumerate(self._views) if at != fold for view in own]
            return self._encoding.finished(others), self._encoding.finished(self._whole[fold])
        rest = files[:fold] + files[fold + 1 :]
        return Records(self._job, rest, training=True), Records(self._job, [files[fold]], training=False)

    def train(self, samples: Samples, seconds: float | None, task: str) -> State:
        config = self._job.plan.train.model_copy(update={"time_budget": seconds})
        state = self._learner.state = replace(self._first_state)
        for name, variable in self._learner.optimiser.variables.items():
            variable.assign(self._start[name])
        # Not through the strategy, whose iterator can take most of a minute to free.
        batches, started = iter(training_batches(self._job, samples, Share(), step=0, attempt=0)), None
        while (done := state.share_done(config)) < 1:
            loss, overflowed, _ = self._run_steps(batches, [learning_rate(config, state)], state.step, state.loss_scale)
            if not math.isfinite(loss):
                raise RunError(
                    f"Training became unstable: the loss was {loss:g} at step {state.step + 1}.\n"
                    f"Set train.learning_rate below {config.learning_rate:g}, or set train.clip_norm=1."
                )
            if self._job.plan.runtime.precision == "float16":
                state.adapt_loss_scale(1, overflowed)
            started = started or time.monotonic()  # the first step is mostly tracing
            state.step, state.seconds = state.step + 1, time.monotonic() - started
            note = f"step {state.step}, loss {loss:.3f}"
            self._listener({"kind": "progress", "task": task, "done": done, "total": 1, "note": note})
        return state

    def predict(self, training: Samples, held_out: Samples) -> Iterator[np.ndarray]:
        """Each image's logits at the working size, [height, width, classes], in the records' order."""
        return Validator(self._job, training, held_out).logits_of_each_image(self._learner.weights())
