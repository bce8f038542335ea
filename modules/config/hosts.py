"""The machines that the `runtime` settings name."""

import re
from collections import Counter
from pathlib import Path

from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_text


def parameter_server_count(runtime: RuntimeConfig) -> int:
    return runtime.parameter_servers or int(runtime.strategy == "parameter_server")


def own_hosts(runtime: RuntimeConfig) -> list[str | None]:
    """For each rank of a run that starts its own processes, the ssh host, or None for this machine."""
    workers: list[str | None] = [None] * runtime.workers
    if runtime.hostfile:
        workers = list(read_hostfile(Path(runtime.hostfile), runtime.workers))
    servers = parameter_server_count(runtime)
    machines = list(Counter(workers))
    return workers[: bool(servers)] + workers + [machines[index % len(machines)] for index in range(servers)]


def read_hostfile(path: Path, default_slots: int = 1) -> list[str]:
    hosts = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if entry := line.partition("#")[0].strip():
            found = re.fullmatch(
                r"(\w[\w.@-]*)(?:(?:\s*:\s*|\s+slots\s*=\s*)([1-9]\d{0,2}))?(?:\s+max[-_]slots\s*=\s*\d+)?", entry, re.I
            )
            if not found:
                raise InputError(
                    f"{path}, line {number}, is not a host: {entry}\nWrite `host`, `host slots=2` or `host:2`."
                )
            hosts += [found[1]] * int(found[2] or default_slots)
    if not hosts:
        raise InputError(f"{path} lists no hosts.\nWrite one host name on each line.")
    return hosts
