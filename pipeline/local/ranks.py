"""A run that mpirun, srun, horovodrun or TF_CONFIG started as several processes."""

from collections.abc import Iterator
from contextlib import contextmanager

from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Event, Listener
from maskline.modules.training.distribution.cluster import Membership
from maskline.modules.training.distribution.roster import Roster
from maskline.pipeline.workdir import Workdir


def _roster(membership: Membership, runtime: RuntimeConfig, workdir: Workdir) -> Roster:
    if runtime.hostfile or runtime.workers not in (1, membership.size):
        raise InputError(
            f"{membership.launcher} has already started {membership.size} processes to train, but runtime.workers or "
            "runtime.hostfile asks Maskline to start its own.\nLeave out both settings."
        )
    return Roster(workdir.create().root / "ranks", membership, runtime)


def follow_chief(membership: Membership, runtime: RuntimeConfig, workdir: Workdir, listener: Listener) -> None:
    roster = _roster(membership, runtime, workdir)
    with roster.attending():
        roster.follow(listener)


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
        tf_config = roster.gather().tf_config(0)
        try:
            yield watching, tf_config
        except RunError:
            roster.blame()
            raise
