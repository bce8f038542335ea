"""The training loop. Every synchronous worker runs it, and they agree on each decision."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from maskline.modules.config.train import TrainConfig
from maskline.modules.config.user_code import import_functions
from maskline.modules.config.values import format_duration
from maskline.modules.errors import RunError
from maskline.modules.events import Listener, ignore, warning
from maskline.modules.training.checkpoints import State
from maskline.modules.training.data import from_records, from_views
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import configure_process, serve, threads_for
from maskline.modules.training.distribution.team import Team
from maskline.modules.training.export import export_trained
from maskline.modules.training.job import Job
from maskline.modules.training.learner import Learner
from maskline.modules.training.optimisers import rate_factor
from maskline.modules.training.step import step_runner
from maskline.modules.training.tracking import Trackers
from maskline.modules.training.validation.validator import Validator

RECOVERY_RATE_FACTOR = 0.5
# Freeing a tf.data iterator can block for most of a minute, so they last as long as the worker does.
_ITERATORS: list[object] = []


def train_and_export(
    job: Job, cluster: Cluster, rank: int, report: Listener, asked_to_stop: Callable[[], bool]
) -> None:
    """One worker's whole part in a job."""
    configure_process(job.plan.runtime, cluster, rank)
    if cluster.parameter_servers and rank:
        serve()
    team = Team(job, cluster, rank, _ITERATORS)
    listener = report if team.is_chief else ignore
    if team.name != "one_device":
        listener({"kind": "note", "text": f"Training on {team.replicas} devices, with the {team.name} strategy."})
    threads = threads_for(job.plan.runtime, cluster, rank)

    import_functions(job.plan)
    trackers, status = Trackers(job, team.is_chief), "FAILED"
    try:
        trackers.record("start", 0, {"strategy": team.name, "replicas": team.replicas, "threads": threads})
        learner = Learner(job, team)
        validator = train(job, team, learner, trackers, listener, asked_to_stop)
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        trackers.close(status)
    if team.is_chief:
        export_trained(job, learner, validator(), listener)
    team.meet()  # no worker is done before the model is there


def train(
    job: Job,
    team: Team,
    learner: Learner,
    trackers: Trackers,
    listener: Listener,
    asked_to_stop: Callable[[], bool],
) -> Callable[[], Validator]:
    """Gives the validator that it used. Raises KeyboardInterrupt, after saving, if any worker was asked to stop."""
    config, runtime = job.plan.train, job.plan.runtime
    if learner.restore():
        spent = format_duration(learner.state.seconds)
        listener({"kind": "note", "text": f"Resuming from step {learner.state.step}, after {spent} of training."})
        trackers.record("resume", learner.state.step, {"seconds": learner.state.seconds})
    else:
        if note := learner.load_starting_weights():
            listener({"kind": "note", "text": note})
        learner.save()
    if config.views:
        data = from_views(job, team, learner, trackers, listener, asked_to_stop)
    else:
        data = from_records(job, team)
    validator = cache(lambda: Validator(job, data.training(), data.validation(), team.rank, team.members))

    def batches_from(state: State) -> object:
        samples = data.both() if state.trains_on_validation(config) else data.training()
        return team.batches(samples, state.step, state.recoveries)

    state, run_steps = learner.state, step_runner(job, team, learner)
    batches = batches_from(state)
    clock_zero = None  # set at the end of the first step, which is mostly tracing

    while state.share_done(config) < 1:
        trackers.profile(state.step + 1)
        count = min(runtime.steps_per_loop, (config.steps or math.inf) - state.step) if clock_zero else 1
        rates = [learning_rate(config, replace(state, step=state.step + ahead)) for ahead in range(int(count))]
        started = time.monotonic()
        loss, overflowed, waited = run_steps(batches, rates, state.step, state.loss_scale)
        speed = len(rates) * job.batch_size / (time.monotonic() - started)
        state.waiting_seconds += waited if clock_zero else 0
        clock_zero = clock_zero or time.monotonic() - state.seconds

        # The chief's clock is everyone's, and one worker's signal stops them all.
        own_view = [(time.monotonic() - clock_zero) * team.is_chief, asked_to_stop()]
        state.seconds, stopping = team.add_up(np.array(own_view)).tolist()
        state.step += len(rates)
        if runtime.precision == "float16" and not runtime.loss_scale:
            state.adapt_loss_scale(len(rates), overflowed)

        metrics = None
        if not _is_bad(loss, state, config) and state.validation_is_due(config):
            metrics = validator()(learner.weights(), team.add_up)
            loss = loss if math.isfinite(metrics["loss"]) else math.nan
        if _is_bad(loss, state, config):
            state = _recover(learner, loss, len(rates), config, trackers, listener)
            batches = batches_from(state)
        else:
            if state.step % runtime.log_every < len(rates) or state.share_done(config) >= 1:
                epoch = state.step * job.batch_size / job.epoch_size
                figures = {"rate": rates[-1], "epoch": epoch, "seconds": state.seconds, "images_per_second": speed}
                trackers.record("train", state.step, {"loss": loss, **figures})
            if metrics:
                trackers.record("validation", state.step, metrics, validator().sample)
                if state.record_validation(metrics, config):
                    learner.chosen = validator().weights()
                if state.trains_on_validation(config):
                    batches = batches_from(state)
            listener(_progress(state, config, loss))

        if stopping or learner.save_is_due() or state.share_done(config) >= 1:
            learner.save()
        if stopping:
            team.meet()
            listener({"kind": "note", "text": f"Saved step {state.step}. The same command resumes from there."})
            raise KeyboardInterrupt
    if config.trains_on_validation:  # nothing is left to choose a checkpoint by
        learner.chosen = validator().calibrated(learner.weights())
    learner.chosen = learner.chosen or learner.weights()  # a recovery may have used the last of the time
    return validator


def learning_rate(config: TrainConfig, state: State) -> float:
    factor = rate_factor(config, state.step, state.share_done(config), state.plateaus)
    return (config.learning_rate or 0) * factor * RECOVERY_RATE_FACTOR**state.recoveries


def _is_bad(loss: float, state: State, config: TrainConfig) -> bool:
    runaway = loss > config.loss_bound and state.step >= config.loss_bound_from
    return config.recovery_tries >= 0 and (runaway or not math.isfinite(loss))


def _recover(
    learner: Learner, loss: float, steps_taken: int, config: TrainConfig, trackers: Trackers, listener: Listener
) -> State:
    """Goes back to the last checkpoint. The count of recoveries lowers the rate and reseeds the batches."""
    failed = learner.state
    finding = f"Training became unstable: the loss was {loss:g} at step {failed.step}"
    if 0 < failed.recoveries < config.recovery_tries and failed.step - failed.recovered_step <= steps_taken:
        learner.discard_newest_checkpoint()  # it failed at once on other batches, so the damage is in it
    if failed.recoveries >= config.recovery_tries or not learner.restore():
        raise RunError(
            f"{finding}, after {failed.recoveries} recoveries from a checkpoint. No model was made.\n"
            f"Set train.learning_rate below {config.learning_rate:g}, or set train.clip_norm=1.\n"
            "To allow more recoveries, raise train.recovery_tries. To allow a larger loss, raise train.loss_bound."
        )
    state = learner.state
    state.seconds, state.encoding_seconds = failed.seconds, failed.encoding_seconds
    state.recoveries = failed.recoveries + 1
    state.recovered_step = state.step
    learner.save()
    trackers.record("recovery", failed.step, {"restored_step": state.step, "recoveries": state.recoveries})
    remedy = f"Going back to step {state.step}, to try again with half the learning rate and other batches."
    listener(warning(f"{finding}. {remedy}"))
    return state


def _progress(state: State, config: TrainConfig, loss: float) -> dict:
    done = state.share_done(config)
    note = f"step {state.step}, loss {loss:.3f}"
    if state.metrics and state.metrics["miou"] is not None:
        note += f", validation mIoU {state.metrics['miou']:.3f}"
    left = (state.seconds - state.encoding_seconds) * (1 - done) / done if state.step > 1 and done else None
    return {"kind": "training", "done": done, "left": left, "note": note}
