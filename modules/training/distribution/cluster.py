"""Who trains: the processes of a run and their roles, from the config or from a launcher's environment."""

import json
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError
from maskline.modules.files import digest
from maskline.modules.planning.plan import Workers

# Variables for the rank and for the number of ranks. Horovod comes first, as it may itself run under MPI.
_LAUNCHERS = {
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # sbatch sets SLURM_NTASKS for its one process too
}
# Variables that tell one launch from another.
_LAUNCH_NAMES = {
    "horovodrun": ("HOROVOD_GLOO_RENDEZVOUS_PORT", "PMIX_NAMESPACE"),
    "mpirun": ("PMIX_NAMESPACE",),
    "mpiexec": ("SLURM_JOB_ID", "PBS_JOBID"),
    "srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
}
_SHARERS = "maskline_sharers"  # a key of ours in TF_CONFIG


class Cluster(Stored):
    """Rank 0 is the chief. With parameter servers it only coordinates, and they are the last ranks."""

    addresses: tuple[str, ...] = ("localhost:0",)
    parameter_servers: int = 0
    sharers: tuple[int, ...] = ()  # for each rank, how many compute on its cores; by default, all on its machine

    def role(self, rank: int) -> tuple[str, int]:
        first_server = len(self.addresses) - self.parameter_servers
        return (
            ("chief", 0) if rank == 0 else ("worker", rank - 1) if rank < first_server else ("ps", rank - first_server)
        )

    def tf_config(self, rank: int) -> str:
        jobs: dict[str, list[str]] = {}
        for other, address in enumerate(self.addresses):
            jobs.setdefault(self.role(other)[0], []).append(address)
        task = dict(zip(("type", "index"), self.role(rank), strict=True))
        return json.dumps({"cluster": jobs, "task": task} | ({_SHARERS: self.sharers} if self.sharers else {}))

    @property
    def hosts(self) -> list[str]:
        return [address.rpartition(":")[0] for address in self.addresses]

    @property
    def computing(self) -> range:
        return range(bool(self.parameter_servers), len(self.addresses) - self.parameter_servers)

    def neighbours(self, rank: int) -> list[int]:
        """Gives the ranks on this rank's machine that compute."""
        hosts = self.hosts
        return [other for other in self.computing if hosts[other] == hosts[rank]]

    def sharers_of(self, rank: int) -> int:
        return max(1, self.sharers[rank] if self.sharers else len(self.neighbours(rank)))

    def as_workers(self) -> Workers:
        """Describes the ranks for the planner, which measures only the chief's cores."""
        hosts = {host for rank, host in enumerate(self.hosts) if rank in self.computing}
        return Workers(len(self.computing), len(hosts), sum(1 / self.sharers_of(rank) for rank in self.computing))


@dataclass(frozen=True)
class Membership:
    """This process is one of several that someone else started."""

    launcher: str
    rank: int
    size: int
    cluster: Cluster | None = None  # only TF_CONFIG gives addresses
    launch: str = ""  # the same for all ranks, and another for any other launch at the same time


def detect_membership(environment: Mapping[str, str]) -> Membership | None:
    if environment.get("TF_CONFIG", "").strip() and (found := _from_tf_config(environment["TF_CONFIG"])):
        return found
    environment = dict(environment)
    if environment.get("SLURM_STEP_ID", "").isdigit():
        environment.setdefault("SLURM_STEP_NUM_TASKS", environment.get("SLURM_NTASKS", "1"))
    for launcher, (rank, size) in _LAUNCHERS.items():
        if environment.get(rank, "").isdigit() and environment.get(size, "").isdigit() and int(environment[size]) > 1:
            launch = digest([environment.get(name) for name in _LAUNCH_NAMES[launcher]])[:12]
            return Membership(launcher, int(environment[rank]), int(environment[size]), launch=launch)
    return None


def _from_tf_config(text: str) -> Membership | None:
    try:
        content = json.loads(text)
        jobs = content.get("cluster") or {}
        tasks = [
            (kind, index) for kind in ("chief", "master", "worker", "ps") for index in range(len(jobs.get(kind, [])))
        ]
        if len(tasks) < 2:
            return None
        this_task = (content["task"]["type"], int(content["task"]["index"]))
        if this_task[0] == "evaluator":
            raise InputError(
                "TF_CONFIG says that this task is the evaluator, which doesn't train.\n"
                "Run `maskline evaluate --watch` in this task instead."
            )
        addresses = tuple(jobs[kind][index] for kind, index in tasks)
        servers, sharers = len(jobs.get("ps", [])), content.get(_SHARERS, ())
        cluster = Cluster(addresses=addresses, parameter_servers=servers, sharers=sharers)
        return Membership("TF_CONFIG", tasks.index(this_task), len(tasks), cluster, digest(addresses)[:12])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The variable TF_CONFIG must describe a cluster and name one of its tasks, but it is: {text}\n"
            'Write it as {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        ) from error


@contextmanager
def reserved_port() -> Iterator[int]:
    """Reserves a port for TensorFlow's server, which takes a number and not a socket, and may start minutes later.

    Linux gives a bound port to nobody who asks for a free one. But while the holder doesn't listen, it lets in a
    server that names the port and also sets SO_REUSEADDR, as gRPC does.
    """
    both_families = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if both_families else socket.AF_INET) as holder:
        if both_families:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.bind(("", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # only now, or two holders might share a port
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # there the holder would keep the server out too
            holder.close()
        yield port
