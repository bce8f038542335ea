"""Who trains: the processes of a run and their roles, from the config or from a launcher's environment."""

import json
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError

# Variables for the rank and for the number of ranks. Horovod comes first, as it may itself run under MPI.
_LAUNCHERS = {
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # sbatch sets SLURM_NTASKS for its one process too
}


class Cluster(Stored):
    """Rank 0 is the chief. With parameter servers it only coordinates, and they are the last ranks."""

    addresses: tuple[str, ...] = ("localhost:0",)
    parameter_servers: int = 0

    def role(self, rank: int) -> tuple[str, int]:
        first_server = len(self.addresses) - self.parameter_servers
        return (
            ("chief", 0) if rank == 0 else ("worker", rank - 1) if rank < first_server else ("ps", rank - first_server)
        )

    def tf_config(self, rank: int) -> str:
        jobs: dict[str, list[str]] = {}
        for other, address in enumerate(self.addresses):
            jobs.setdefault(self.role(other)[0], []).append(address)
        return json.dumps({"cluster": jobs, "task": dict(zip(("type", "index"), self.role(rank), strict=True))})

    def neighbours(self, rank: int) -> list[int]:
        """The ranks on this rank's machine that compute."""
        hosts = [address.rpartition(":")[0] for address in self.addresses]
        computing = range(bool(self.parameter_servers), len(hosts) - self.parameter_servers)
        return [other for other in computing if hosts[other] == hosts[rank]]


@dataclass(frozen=True)
class Membership:
    """This process is one of several that someone else started."""

    launcher: str
    rank: int
    size: int
    cluster: Cluster | None = None  # only TF_CONFIG gives addresses


def detect_membership(environment: Mapping[str, str]) -> Membership | None:
    if environment.get("TF_CONFIG", "").strip() and (found := _from_tf_config(environment["TF_CONFIG"])):
        return found
    environment = dict(environment)
    if environment.get("SLURM_STEP_ID", "").isdigit():
        environment.setdefault("SLURM_STEP_NUM_TASKS", environment.get("SLURM_NTASKS", "1"))
    for launcher, (rank, size) in _LAUNCHERS.items():
        if environment.get(rank, "").isdigit() and environment.get(size, "").isdigit() and int(environment[size]) > 1:
            return Membership(launcher, int(environment[rank]), int(environment[size]))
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
        own = (content["task"]["type"], int(content["task"]["index"]))
        if own[0] == "evaluator":
            raise InputError(
                "TF_CONFIG says that this task is the evaluator, which doesn't train.\n"
                "Run `maskline evaluate --watch` in this task instead."
            )
        addresses = tuple(jobs[kind][index] for kind, index in tasks)
        cluster = Cluster(addresses=addresses, parameter_servers=len(jobs.get("ps", [])))
        return Membership("TF_CONFIG", tasks.index(own), len(tasks), cluster)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The variable TF_CONFIG must describe a cluster and name one of its tasks, but it is: {text}\n"
            'Write it as {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        ) from error


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port for TensorFlow's server, which takes a number and not a socket, and may start minutes later.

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
