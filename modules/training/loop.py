"""The training loop, and its data. Every synchronous worker runs it, and they agree on each decision."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from maskline.modules import events
from maskline.modules.config.train import PlannedTrain
from maskline.modules.config.user_code import import_functions
from maskline.modules.config.values import format_duration
from maskline.modules.errors import RunError
from maskline.modules.events import Listener, ignore, warning
from maskline.modules.models.network import set_weights
from maskline.modules.planning.encoders import MOST_ENCODING_SHARE
from maskline.modules.training.checkpoints import State
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import Team, configure_process, serve, threads_for
from maskline.modules.training.export import export_prototypes, export_trained
from maskline.modules.training.features import Encoding, FeatureCache
from maskline.modules.training.input.batches import Samples
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import Job
from maskline.modules.training.learner import Learner
from maskline.modules.training.optimisers import rate_factor
from maskline.modules.training.teaching import label_images
from maskline.modules.training.tracking import Trackers
from maskline.modules.training.validation.validator import Validator, plain_network
from maskline.modules.wording import counted

RECOVERY_RATE_FACTOR = 0.5
# Freeing a tf.data iterator can block for most of a minute, so they last as long as the worker does.
_ITERATORS: list[object] = []


@dataclass(frozen=True)
class TrainingData:
    """Records are read only when they are first needed."""

    training: Callable[[], Samples]
    validation: Callable[[], Records]
    both: Callable[[], Samples]  # for training, after train.validation_until


def from_records(job: Job, team: Team) -> TrainingData:
    return TrainingData(
        lambda: team.records,
        cache(partial(Records, job, job.validation_files, training=False)),
        cache(partial(Records, job, job.train_files + job.validation_files, training=True)),
    )


def from_views(
    job: Job, team: Team, learner: Learner, trackers: Trackers, listener: Listener, asked_to_stop: Callable[[], bool]
) -> TrainingData:
    """Encodes what the cache lacks, and counts that time in the learner's state."""
    assert learner.encoder
    config, state, features = job.plan.train, learner.state, FeatureCache(job, learner.frozen)
    features.mark_as_used()
    encoding = Encoding(job, learner.encoder, features, team.rank, team.members)
    validation_records = Records(job, job.validation_files, training=False)
    files = [job.train_files, job.validation_files] if config.trains_on_validation else [job.train_files]
    to_train_on = [Records(job, file, training=True) for file in files]
    allowed = MOST_ENCODING_SHARE * ((config.time_budget or np.inf) - state.seconds)
    started = time.monotonic()

    encoding.encode(validation_records, 0)
    views = encoding.encode_views(
        to_train_on, listener, lambda: time.monotonic() - started < allowed and not asked_to_stop()
    )
    counts = [(time.monotonic() - started) * team.is_chief, len(encoding.new_images), encoding.new_views]
    seconds, new_images, new_views, stopping = team.add_up(np.array([*counts, asked_to_stop()])).tolist()
    if stopping:  # the cache keeps what is done
        raise KeyboardInterrupt
    state.seconds += seconds
    state.encoding_seconds += seconds

    training = encoding.finished(views[0])
    trackers.record("encoding", state.step, {"seconds": seconds, "images": int(new_images), "views": int(new_views)})
    listener(events.note(_summary(int(new_images), int(new_views), seconds)))
    if training.count < len(views[0]):
        text = (
            f"The time budget allowed only {training.count:,} of the {len(views[0]):,} views of the training "
            "images. The next run encodes more of them, and so does a longer --time-budget."
        )
        listener(warning(text))
    both = encoding.finished([view for of_set in views for view in of_set]) if views[1:] else training
    return TrainingData(lambda: training, lambda: validation_records, lambda: both)


def _summary(images: int, views: int, seconds: float) -> str:
    if not views:
        return "  The encoder did not need to run: its features of every image were kept from an earlier run."
    return (
        f"  Encoded {counted(images, 'image')}, in {counted(views, 'view')}, in {format_duration(seconds)}. "
        "The features are kept, so the next run encodes only new images."
    )


def train_and_export(
    job: Job, cluster: Cluster, rank: int, report: Listener, asked_to_stop: Callable[[], bool]
) -> None:
    """Does one worker's whole part in a job."""
    configure_process(job.plan.runtime, cluster, rank)
    if cluster.parameter_servers and rank:
        serve()
    team = Team(job, cluster, rank, _ITERATORS)
    listener = report if team.is_chief else ignore
    if team.name != "one_device":
        listener(events.note(f"Training on {team.replicas} devices, with the {team.name} strategy."))
    threads = threads_for(job.plan.runtime, cluster, rank)

    import_functions(job.plan)
    trackers, status = Trackers(job, team.is_chief), "FAILED"
    try:
        trackers.record("start", 0, {"strategy": team.name, "replicas": team.replicas, "threads": threads})
        learner = Learner(job, team) if job.plan.model.is_trained else None
        validator = learner and train(job, team, learner, trackers, listener, asked_to_stop)
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        trackers.close(status)

    def tell_or_stop(event: events.Event) -> None:
        if asked_to_stop():
            raise KeyboardInterrupt
        listener(event)

    if team.is_chief and learner and job.lesson:
        set_weights(network := plain_network(job), learner.frozen | learner.chosen)
        label_images(job, network, learner.state.seconds, tell_or_stop)
    elif team.is_chief and learner and validator:
        export_trained(job, learner, validator(), tell_or_stop)
    elif team.is_chief:
        export_prototypes(job, tell_or_stop)
    team.barrier()  # no worker is done before the model is there


def train(
    job: Job,
    team: Team,
    learner: Learner,
    trackers: Trackers,
    listener: Listener,
    asked_to_stop: Callable[[], bool],
) -> Callable[[], Validator]:
    """Gives the validator that it used. Raises KeyboardInterrupt, after saving, if any worker was asked to stop."""
    config = job.plan.train
    if learner.restore():
        spent = format_duration(learner.state.seconds)
        listener(events.note(f"Resuming from step {learner.state.step}, after {spent} of training."))
        trackers.record("resume", learner.state.step, {"seconds": learner.state.seconds})
    else:
        if note := learner.load_starting_weights():
            listener(events.note(note))
        # The schedule leaves these out.
        learner.state.seconds = learner.state.encoding_seconds = job.reserved_seconds + job.spent_seconds
        learner.save()
    if config.views:
        data = from_views(job, team, learner, trackers, listener, asked_to_stop)
    else:
        data = from_records(job, team)
    validator = cache(lambda: Validator(job, data.training(), data.validation(), team.rank, team.members))

    def batches_from(state: State) -> object:
        samples = data.both() if state.trains_on_validation(config) else data.training()
        return team.batches(samples, state.step, state.recoveries)

    fit(
        learner,
        config,
        batches_from,
        validator,
        trackers,
        listener,
        asked_to_stop,
        "Teacher" if job.lesson else "Trainer",
    )
    if config.trains_on_validation:  # nothing is left to choose a checkpoint by
        learner.chosen = validator().calibrated(learner.weights())
    learner.chosen = learner.chosen or learner.weights()  # a recovery may have used the last of the time
    return validator


def fit(
    learner: Learner,
    config: PlannedTrain,
    batches_from: Callable[[State], object],
    validator: Callable[[], Validator] | None,
    trackers: Trackers,
    listener: Listener,
    asked_to_stop: Callable[[], bool] = lambda: False,
    task: str = "Trainer",
) -> None:
    """Takes training steps from the learner's state on, until `config` says that it is done."""
    job, team, runtime, state = learner.job, learner.team, learner.job.plan.runtime, learner.state
    batches = batches_from(state)
    clock_zero = None  # set at the end of the first step, which is mostly tracing

    while state.share_done(config) < 1:
        trackers.profile(state.step + 1)
        count = min(runtime.steps_per_loop, (config.steps or math.inf) - state.step) if clock_zero else 1
        rates = [learning_rate(config, replace(state, step=state.step + ahead)) for ahead in range(int(count))]
        started = time.monotonic()
        loss, overflowed, waited = learner.run_steps(batches, rates, state.step, state.loss_scale)
        speed = len(rates) * job.batch_size / (time.monotonic() - started)
        state.waiting_seconds += waited if clock_zero else 0
        clock_zero = clock_zero or time.monotonic() - state.seconds

        # The chief's clock is everyone's, and one worker's signal stops them all.
        local_view = [(time.monotonic() - clock_zero) * team.is_chief, asked_to_stop()]
        state.seconds, stopping = team.add_up(np.array(local_view)).tolist()
        state.step += len(rates)
        if runtime.precision == "float16" and not runtime.loss_scale:
            state.adapt_loss_scale(len(rates), overflowed)

        metrics = None
        if validator and not _is_bad(loss, state, config) and state.validation_is_due(config):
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
            if validator and metrics:
                trackers.record("validation", state.step, metrics, validator().sample)
                if state.record_validation(metrics, config):
                    learner.chosen = validator().weights()
                if state.trains_on_validation(config):
                    batches = batches_from(state)
            listener(_progress(task, state, config, loss))

        if stopping or learner.save_is_due() or state.share_done(config) >= 1:
            learner.save()
        if stopping:
            team.barrier()
            listener(events.note(f"Saved step {state.step}. The same command resumes from there."))
            raise KeyboardInterrupt


def learning_rate(config: PlannedTrain, state: State) -> float:
    factor = rate_factor(config, state.step, state.share_done(config), state.plateaus)
    return config.learning_rate * factor * RECOVERY_RATE_FACTOR**state.recoveries


def _is_bad(loss: float, state: State, config: PlannedTrain) -> bool:
    runaway = loss > config.loss_bound and state.step >= config.loss_bound_from
    return config.recovery_tries >= 0 and (runaway or not math.isfinite(loss))


def _recover(
    learner: Learner, loss: float, steps_taken: int, config: PlannedTrain, trackers: Trackers, listener: Listener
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


def _progress(task: str, state: State, config: PlannedTrain, loss: float) -> events.Training:
    done = state.share_done(config)
    note = f"step {state.step}, loss {loss:.3f}"
    if state.metrics and state.metrics.get("f1") is not None:
        note += f", validation F1 {state.metrics['f1']:.3f}"
    elif state.metrics and state.metrics["miou"] is not None:
        note += f", validation mIoU {state.metrics['miou']:.3f}"
    left = (state.seconds - state.encoding_seconds) * (1 - done) / done if state.step > 1 and done else None
    return {"kind": "training", "task": task, "done": done, "left": left, "note": note}
