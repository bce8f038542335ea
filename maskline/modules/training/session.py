"""One worker's whole part in a job: set up, train, and on the chief, export."""

import json
from collections.abc import Callable

from maskline.modules.events import Listener, ignore
from maskline.modules.models.network import set_weights
from maskline.modules.serving.export import export_model
from maskline.modules.training.checkpoints import write_whole
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import configure_process, serve
from maskline.modules.training.distribution.team import Team
from maskline.modules.training.job import FINISHED_FILE, Job
from maskline.modules.training.loop import train
from maskline.modules.training.validation import Validator
from maskline.modules.training.watchers import Watchers

# Freeing a tf.data iterator can block for most of a minute, so they last as long as the worker does.
_ITERATORS: list[object] = []


def run_session(job: Job, cluster: Cluster, rank: int, report: Listener, asked_to_stop: Callable[[], bool]) -> None:
    configure_process(job.plan.runtime, cluster, rank)
    if cluster.parameter_servers and rank:
        serve()
    team = Team(job, cluster, rank, _ITERATORS)
    listener = report if team.is_chief else ignore
    if team.name != "one_device":
        listener({"kind": "note", "text": f"Training on {team.replicas} devices, with the {team.name} strategy."})

    validator, watchers = Validator(job, team.records, rank, team.members), Watchers(job, team.is_chief)
    status = "FAILED"
    try:
        watchers.record("start", 0, {"strategy": team.name, "replicas": team.replicas})
        learner = train(job, team, validator, watchers, listener, asked_to_stop)
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        watchers.close(status)

    if team.is_chief:
        set_weights(validator.network, learner.chosen)
        export_model(validator.network, job.card, job.export_folder)
        state = learner.state
        outcome = {
            "steps": state.step,
            "seconds": state.seconds,
            "recoveries": state.recoveries,
            "metrics": state.metrics,
        }
        write_whole(job.path(FINISHED_FILE), json.dumps(outcome).encode())
    team.meet()  # no worker is done before the model is there
