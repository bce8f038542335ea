"""What a run trains and validates on: the records themselves, or their views behind a frozen encoder."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from maskline.modules.config.values import format_duration
from maskline.modules.events import Listener, warning
from maskline.modules.planning.frozen import MOST_ENCODING_SHARE
from maskline.modules.training.distribution.team import Team
from maskline.modules.training.features.cache import FeatureCache
from maskline.modules.training.features.encoding import Encoding
from maskline.modules.training.features.views import View
from maskline.modules.training.input.batches import Samples
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import Job
from maskline.modules.training.learner import Learner
from maskline.modules.training.tracking import Trackers
from maskline.modules.wording import counted


@dataclass(frozen=True)
class TrainingData:
    """Records are read only when they are first needed."""

    training: Callable[[], Samples]
    validation: Callable[[], Samples]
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
    to_train_on = [Records(job, own, training=True) for own in files]
    allowed = MOST_ENCODING_SHARE * ((config.time_budget or np.inf) - state.seconds)
    started = time.monotonic()

    def goes_on() -> bool:
        note = counted(encoding.new_views, "view")
        listener({"kind": "progress", "task": "Encoding", "done": 0, "total": 0, "note": note})
        return time.monotonic() - started < allowed and not asked_to_stop()

    validation = encoding.encode(validation_records, 0)
    views: list[list[View]] = [[] for _ in to_train_on]
    for number in range(config.views or 0):
        for own, records in zip(views, to_train_on, strict=True):
            own += encoding.encode(records, number, goes_on)
    counts = [(time.monotonic() - started) * team.is_chief, len(encoding.new_images), encoding.new_views]
    seconds, new_images, new_views, stopping = team.add_up(np.array([*counts, asked_to_stop()])).tolist()
    if stopping:  # the cache keeps what is done
        raise KeyboardInterrupt
    state.seconds += seconds
    state.encoding_seconds += seconds

    training = encoding.finished(views[0])
    trackers.record("encoding", state.step, {"seconds": seconds, "images": int(new_images), "views": int(new_views)})
    listener({"kind": "note", "text": _summary(int(new_images), int(new_views), seconds)})
    if training.count < len(views[0]):
        text = (
            f"The time budget allowed only {training.count:,} of the {len(views[0]):,} views of the training "
            "images. The next run encodes more of them, and so does a longer --time-budget."
        )
        listener(warning(text))
    both = encoding.finished([view for own in views for view in own]) if views[1:] else training
    return TrainingData(lambda: training, cache(partial(encoding.finished, validation)), lambda: both)


def _summary(images: int, views: int, seconds: float) -> str:
    if not views:
        return "  The encoder did not need to run: its features of every image were kept from an earlier run."
    return (
        f"  Encoded {counted(images, 'image')}, in {counted(views, 'view')}, in {format_duration(seconds)}. "
        "The features are kept, so the next run encodes only new images."
    )
