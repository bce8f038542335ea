"""How ranks that mpirun, srun or TF_CONFIG started find each other: through small files in the shared workdir.

Rank 0 runs the pipeline. The others wait for its job, each runs a worker, and they stay until it is done.
A file counts only once it is seen to change, so those of an earlier launch mislead nobody.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from maskline.modules.config.runtime import RuntimeConfig, parameter_server_count
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Event, Listener
from maskline.modules.files import write_atomically
from maskline.modules.training.distribution.cluster import Cluster, Membership, reserved_port
from maskline.modules.training.distribution.launcher import failure_of, launch, worker_log
from maskline.modules.training.job import Job

_BEAT = 0.25
_SILENCE_AFTER_FAILURE = 3.0


class _RunOver(Exception):
    """The chief has finished."""


class Roster:
    def __init__(self, folder: Path, membership: Membership, runtime: RuntimeConfig) -> None:
        self._folder, self._membership, self._runtime = folder, membership, runtime
        self._entry: dict[str, Any] = {"token": secrets.token_hex(8), "machine": socket.gethostname()}
        self._entry["cores"] = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
        self._others = range(1, membership.size) if membership.rank == 0 else range(1)
        self._first_seen: dict[int, Any] = {}
        self._entries: dict[int, dict[str, Any]] = {}
        self._heard = dict.fromkeys(self._others, time.monotonic())
        self._lock = threading.Lock()
        self._job: Job | None = None
        self._looked = 0.0

    @contextmanager
    def attending(self) -> Iterator[None]:
        """Keeps this rank's file changing, and leaves in it how the rank ended."""
        self._folder.mkdir(parents=True, exist_ok=True)
        over = threading.Event()

        def beat() -> None:
            while not over.wait(_BEAT):
                self._announce()

        try:
            with reserved_port() as port:  # for this rank's worker
                self._announce(port=port)
                threading.Thread(target=beat, daemon=True).start()
                yield
            self._announce(ended="done")
        except (KeyboardInterrupt, SystemExit):
            self._announce(ended="stopped")
            raise
        except Exception as error:
            self._announce(ended="failed", message=str(error), bad_input=isinstance(error, InputError))
            raise
        finally:
            over.set()

    def _announce(self, **news: Any) -> None:
        with self._lock:
            self._entry |= {**news, "beat": self._entry.get("beat", 0) + 1}
            write_atomically(self._folder / f"{self._membership.rank}.json", json.dumps(self._entry))

    def _look(self) -> None:
        for rank in self._others:
            entry = None
            with suppress(OSError, ValueError):
                entry = json.loads((self._folder / f"{rank}.json").read_bytes())
            if self._first_seen.setdefault(rank, entry) != entry and entry and entry != self._entries.get(rank):
                self._entries[rank], self._heard[rank] = entry, time.monotonic()

    def check(self, timeout: float | None = None) -> None:
        """Raises if another rank has failed, has fallen silent, or never came."""
        if time.monotonic() - self._looked < _BEAT and timeout is None:
            return
        self._looked, timeout = time.monotonic(), timeout or self._runtime.start_timeout
        self._look()
        for rank in self._others:
            entry = self._entries.get(rank, {})
            if entry.get("ended") == "failed":
                raise (InputError if entry["bad_input"] else RunError)(entry["message"])
            if entry.get("ended") == "stopped" and not self._job:
                raise KeyboardInterrupt
            if "ended" not in entry and time.monotonic() - self._heard[rank] > timeout:
                unseen = (
                    f"did not start within {timeout:g} s (runtime.start_timeout). "
                    f"Every rank of {self._membership.launcher} must run the same command, on one shared --workdir"
                )
                raise failure_of(
                    rank,
                    "has died" if entry else unseen,
                    worker_log(self._job, rank) if self._job else None,
                )

    def blame(self) -> None:
        """Raises about a rank that has died, if there is one. Its death makes the other workers fail too."""
        deadline = time.monotonic() + _SILENCE_AFTER_FAILURE + 1
        while time.monotonic() < deadline:
            self.check(_SILENCE_AFTER_FAILURE)
            time.sleep(_BEAT)

    def gather(self) -> Cluster:
        """Waits, on rank 0, for all the others."""
        while len(self._entries) < len(self._others):
            self.check()
            time.sleep(_BEAT)
        entries = [self._entry, *(self._entries[rank] for rank in self._others)]
        one_machine = len({entry["machine"] for entry in entries}) == 1
        addresses = tuple(f"{'localhost' if one_machine else entry['machine']}:{entry['port']}" for entry in entries)
        cluster = self._membership.cluster or Cluster(
            addresses=addresses, parameter_servers=parameter_server_count(self._runtime)
        )
        places = [(entry["machine"], tuple(entry["cores"])) for entry in entries]
        sharing = Counter(places[rank] for rank in cluster.computing)
        cluster = cluster.model_copy(update={"sharers": tuple(sharing[place] for place in places)})
        if cluster.parameter_servers and len(addresses) < cluster.parameter_servers + 2:
            raise InputError(
                f"{len(addresses)} processes were started, which is too few: besides the parameter servers, one must "
                f"coordinate and one must train.\nStart at least {cluster.parameter_servers + 2}."
            )
        self._announce(cluster=cluster.model_dump(), tokens=[entry["token"] for entry in entries])
        return cluster

    def lead(self, event: Event) -> None:
        """Passes the job on, and watches the other ranks. Rank 0 calls it with each of the pipeline's events."""
        if event["kind"] == "job":
            self._job = Job.model_validate_json(Path(event["path"]).read_bytes())
            self._announce(job=event["path"])
        self.check()

    def follow(self, listener: Listener) -> None:
        """Waits for the job, runs a worker, and stays until rank 0 is done. Every other rank does this."""

        def attend(event: Event) -> None:
            self.check()
            if ended := self._entries.get(0, {}).get("ended"):
                raise KeyboardInterrupt if ended == "stopped" else _RunOver
            listener(event)

        with suppress(_RunOver):
            while not ("job" in (chief := self._entries.get(0, {})) and self._entry["token"] in chief["tokens"]):
                attend({"kind": "tick"})
                time.sleep(_BEAT)
            self._job = Job.model_validate_json(Path(chief["job"]).read_bytes())
            launch(self._job, attend, (Cluster.model_validate(chief["cluster"]), self._membership.rank))
            while True:
                attend({"kind": "tick"})
                time.sleep(_BEAT)
