"""A run that mpirun, srun, horovodrun or TF_CONFIG started as several processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Event, Listener, warning
from maskline.modules.threads import usable_cores
from maskline.modules.training.distribution.cluster import Cluster, Membership
from maskline.modules.training.distribution.roster import Roster
from maskline.pipeline.workdir import Workdir

RANKS_FOLDER = "ranks"
_MORE_CORES = {"srun": "Give sbatch or srun --cpus-per-task=N.", "mpirun": "Give mpirun --bind-to none."}


def _roster(membership: Membership, runtime: RuntimeConfig, workdir: Workdir) -> Roster:
    if runtime.hostfile or runtime.workers not in (1, membership.size):
        raise InputError(
            f"{membership.launcher} has already started {membership.size} processes to train, but runtime.workers or "
            "runtime.hostfile asks Maskline to start its own.\nLeave out both settings."
        )
    return Roster(workdir.create().root / RANKS_FOLDER / membership.launch, membership, runtime)


def follow_chief(membership: Membership, runtime: RuntimeConfig, workdir: Workdir, listener: Listener) -> None:
    roster = _roster(membership, runtime, workdir)
    with roster.attending():
        roster.follow(listener)


def _idle_cores(membership: Membership, cluster: Cluster) -> str | None:
    """Both launchers give a rank one core unless they are told otherwise."""
    cores, fix = os.cpu_count() or 1, _MORE_CORES.get(membership.launcher)
    if not fix or usable_cores() > 1 or cores < 2 * len(cluster.neighbours(0)):
        return None
    return f"{membership.launcher} gave this worker 1 of the machine's {cores} cores, so training will be slow. {fix}"


@contextmanager
def leading(
    membership: Membership | None, runtime: RuntimeConfig, workdir: Workdir, listener: Listener
) -> Iterator[tuple[Listener, str]]:
    """Gives a listener that also watches the other ranks, and the TF_CONFIG for the pipeline's process."""
    if membership is None:
        yield listener, ""
        return
    roster = _roster(membership, runtime, workdir)

    def watching(event: Event) -> None:
        roster.lead(event)
        listener(event)

    with roster.attending():
        cluster = roster.gather()
        if advice := _idle_cores(membership, cluster):
            listener(warning(advice))
        tf_config = cluster.tf_config(0)
        try:
            yield watching, tf_config
        except RunError:
            roster.blame()
            raise
