"""One worker's whole part in a job: set up, train, and on the chief, export."""

import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from maskline.modules.events import Listener, ignore
from maskline.modules.serving.export import export_model
from maskline.modules.training.checkpoints import write_whole
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import configure_process, serve
from maskline.modules.training.distribution.team import Team
from maskline.modules.training.job import FINISHED_FILE, Job
from maskline.modules.training.loop import train
from maskline.modules.training.portable import write_onnx
from maskline.modules.training.start import Start, prepare, rehearse
from maskline.modules.training.tuning import describe_tuning, tune
from maskline.modules.training.validation import Validator
from maskline.modules.training.watchers import Watchers

# Freeing a tf.data iterator can block for most of a minute, so they last as long as the worker does.
_ITERATORS: list[object] = []


def start_early(draft: dict[str, Any]) -> Start:
    """Of a lone worker, whose job still lacks its records."""
    job = Job.model_validate(draft)
    configure_process(job.plan.runtime, Cluster(), 0)
    return rehearse(prepare(job, Team(job, Cluster(), 0, _ITERATORS)))


def run_session(
    job: Job, cluster: Cluster, rank: int, report: Listener, asked_to_stop: Callable[[], bool], early: Start | None
) -> None:
    configure_process(job.plan.runtime, cluster, rank)
    if cluster.parameter_servers and rank:
        serve()
    early = early if early and early.fits(job) else None
    team = early.team.for_job(job) if early else Team(job, cluster, rank, _ITERATORS)
    listener = report if team.is_chief else ignore
    if team.name != "one_device":
        listener({"kind": "note", "text": f"Training on {team.replicas} devices, with the {team.name} strategy."})

    validator = cache(lambda: Validator(job, team.records, rank, team.members))  # later, so that training starts sooner
    watchers = Watchers(job, team.is_chief)
    status = "FAILED"
    try:
        watchers.record("start", 0, {"strategy": team.name, "replicas": team.replicas, "early": bool(early)})
        learner = train(job, early or prepare(job, team), validator, watchers, listener, asked_to_stop)
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        watchers.close(status)

    if team.is_chief:
        tuning = tune(validator().seen_with(learner.chosen), job.description, job.plan.model, _area_ratio(job))
        for line in describe_tuning(tuning):
            listener({"kind": "note", "text": line})
        card = job.card.model_copy(update={"thresholds": tuning.thresholds, "min_region": tuning.min_region})
        export_model(validator().network, card, job.export_folder)
        write_onnx(job, validator().network, listener)
        state = learner.state
        outcome = {
            "steps": state.step,
            "seconds": state.seconds,
            "input_wait": state.waiting_seconds / state.seconds if state.seconds else 0.0,
            "recoveries": state.recoveries,
            "metrics": state.metrics,
        }
        write_whole(job.path(FINISHED_FILE), json.dumps(outcome).encode())
    team.meet()  # no worker is done before the model is there


def _area_ratio(job: Job) -> float:
    geometry = job.card.geometry
    if geometry.mode == "tiles":
        return geometry.scale**-2
    return math.prod(job.description.median_size) / math.prod(geometry.size)
