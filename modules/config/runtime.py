"""The `runtime` section: where and how training runs, how it is tracked, and the machines that it names."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from maskline.modules.config.values import Count, Duration, Parallel, Section, as_list
from maskline.modules.errors import InputError
from maskline.modules.text_files import read_text

Strategy = Literal["auto", "one_device", "mirrored", "multi_worker", "parameter_server", "tpu"]
ONE_PROCESS = ("one_device", "mirrored", "tpu")
StepRange = Annotated[
    tuple[Count, Count], BeforeValidator(lambda typed: typed.split(",") if isinstance(typed, str) else typed)
]

STORE_ADDRESS = re.compile(
    r"(?P<kind>postgres(?:ql)?|mysql)://(?P<user>[\w.@%${}-]+?)(?::(?P<password>.*))?"
    r"@(?P<host>[\w.-]+|\[[\da-f:]+\])(?::(?P<port>\d{1,5}))?/(?P<database>\w+)",
    re.IGNORECASE | re.ASCII,
)

# The rest say where a run happens and who watches it. Changing them neither retrains nor loses a checkpoint.
AFFECT_THE_MODEL = {"strategy", "workers", "parameter_servers", "gpus", "cpu_devices", "precision", "loss_scale", "xla"}


class RuntimeConfig(Section):
    strategy: Strategy = Field("auto", description="`auto` goes by the number of processes and devices.")
    workers: Parallel = Field(
        1, description="Training processes: on this machine, or on each host that has no `slots`."
    )
    parameter_servers: int = Field(0, ge=0, le=2**16, description="Processes that hold the weights.")
    hostfile: str | None = Field(None, description="Starts workers over ssh: `host`, `host slots=N` or `host:N`.")
    ssh_command: str = Field("ssh -o BatchMode=yes", description="With any options, such as a port or a key.")
    start_timeout: Duration = Field(30.0, description="How long a worker may be silent, at the start or later.")
    gpus: int = Field(-1, ge=-1, le=2**16, description="GPUs for each process: -1 is all, and 0 turns CUDA off.")
    cpu_devices: Parallel = Field(1, description="Logical CPUs to mirror over where there is no GPU.")
    tpu: str | None = Field(None, description="A TPU's name or address, or `local`.")
    collective: Literal["auto", "ring", "nccl", "hierarchical_copy"] = Field(
        "auto", description="How gradients are summed."
    )
    pack_bytes: int = Field(0, ge=0, description="Sums gradients in packs of this size; 0 is one pack.")
    environment: dict[str, str] = Field({}, description="Variables for the workers, such as NCCL's.")

    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Of training's arithmetic; `auto` is planned. Weights and exports are always float32."
    )
    loss_scale: float | None = Field(None, gt=0, description="Fixes float16's loss scale, which otherwise adapts.")
    xla: bool = Field(False, description="Compiles the training step.")
    eager: bool = Field(False, description="Runs it operation by operation, for debugging.")
    threads: Parallel | None = Field(None, description="Inside one operation; by default the cores, shared by workers.")
    inter_op_threads: Parallel | None = Field(None, description="Operations run at once.")
    data_threads: Parallel | None = Field(None, description="Gives the input a thread pool of its own.")
    steps_per_loop: Count = Field(1, description="Steps between looks at the loss and the clock.")

    checkpoint_interval: Duration = Field(30.0, description="The longest time between checkpoints.")
    checkpoints_kept: Count = Field(2, description="The newest ones; each also holds the best weights so far.")
    log_every: Count = Field(10, description="Steps between entries in the logs.")
    tensorboard: bool = Field(True, description="Writes scalars and sample predictions.")
    profile_steps: StepRange | None = Field(None, description="The first and last step to profile.")
    mlflow: str | None = Field(None, description="A tracking URI or folder. Needs the `mlflow` extra.")
    experiment: str = Field("maskline", description="The experiment's name in MLflow.")
    beam_options: Annotated[tuple[str, ...], BeforeValidator(as_list)] = Field(
        (), description="For the data steps and the Evaluator, such as `--runner=FlinkRunner`."
    )
    metadata_store: str | None = Field(
        None, description="`postgresql://user@host/database` or `mysql://...`, in place of metadata.sqlite."
    )
    code_folders: Annotated[tuple[str, ...], BeforeValidator(as_list)] = Field(
        (), description="Where your own network and losses are looked for, after Python's path and the current folder."
    )
    not_secret: Annotated[tuple[str, ...], BeforeValidator(as_list)] = Field(
        (), description="Names of variables, Beam options and URL parameters whose values may be shown and stored."
    )

    @field_validator("beam_options")
    @classmethod
    def _are_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"--\w+(=.*)?", option, re.DOTALL) and " --" not in option for option in options):
            raise ValueError(
                "should be a list such as [--direct_num_workers=2, --direct_running_mode=multi_processing]"
            )
        return options

    @field_validator("metadata_store")
    @classmethod
    def _is_a_store(cls, address: str | None) -> str | None:
        if address and not STORE_ADDRESS.fullmatch(address):
            raise ValueError("should be postgresql://USER[:PASSWORD]@HOST[:PORT]/DATABASE, or the same with mysql")
        return address

    @model_validator(mode="after")
    def _fit_together(self) -> "RuntimeConfig":
        several = self.workers > 1 or self.hostfile or self.parameter_servers
        if several and self.strategy in ONE_PROCESS:
            raise ValueError(
                f"has the strategy {self.strategy}, which is for one process, but asks for several; leave strategy out"
            )
        if self.parameter_servers and self.strategy == "multi_worker":
            raise ValueError("has parameter_servers, which multi_worker doesn't use; leave one of them out")
        if self.eager and (self.xla or self.parameter_servers or self.strategy in ("parameter_server", "tpu")):
            raise ValueError("has eager, which can't be used with xla, parameter servers or TPUs; leave it out")
        return self


def parameter_server_count(runtime: RuntimeConfig) -> int:
    return runtime.parameter_servers or int(runtime.strategy == "parameter_server")


def launched_hosts(runtime: RuntimeConfig) -> list[str | None]:
    """Lists each rank's ssh host, or None for this machine, for a run that starts its own processes."""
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
