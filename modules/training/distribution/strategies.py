"""Sets up a fresh process's devices and threads, and its tf.distribute strategy, with the workers that share it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.environment import usable_cores
from maskline.modules.errors import InputError
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.input.batches import Samples, Share, training_batches, training_records
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import Job
from maskline.modules.wording import counted

_Implementation = tf.distribute.experimental.CommunicationImplementation


def require_accelerators(kind: str, count: int, asked_by: str, runtime: RuntimeConfig) -> None:
    if "TPU" in kind.upper():  # its strategy says so if none answers
        if not (runtime.tpu or runtime.strategy == "tpu"):
            raise InputError(f"{asked_by} asks for {kind}, but nothing would train on it.\nSet runtime.tpu=local.")
        return
    import tensorflow as tf

    if (seen := len(tf.config.list_physical_devices("GPU"))) < count:
        raise InputError(
            f"{asked_by} asks for {counted(count, 'GPU')}, but TensorFlow sees {seen or 'none'}.\n"
            "Install Maskline with its `gpu` extra; for the image, that is `--build-arg EXTRAS=gpu`. "
            "The folder with the driver's libcuda.so must be on LD_LIBRARY_PATH. Or ask for no GPU."
        )


def are_divided(environment: Mapping[str, str]) -> bool:
    """Says whether Slurm has given each task its own GPUs already, as --gpus-per-task does."""
    return bool(environment.get("SLURM_GPUS_PER_TASK") or "gpu" in environment.get("SLURM_TRES_PER_TASK", ""))


def require_slurms_gpus(environment: Mapping[str, str], runtime: RuntimeConfig) -> None:
    """Requires a GPU if Slurm gave any. One is enough, since the node's GPUs may be divided among its tasks."""
    if runtime.gpus and environment.get("SLURM_GPUS_ON_NODE", "0") != "0":
        require_accelerators("GPU", 1, "This Slurm job", runtime)


def threads_for(runtime: RuntimeConfig, cluster: Cluster, rank: int) -> int:
    return runtime.threads or max(1, usable_cores() // cluster.sharers_of(rank))


def configure_process(runtime: RuntimeConfig, cluster: Cluster, rank: int) -> None:
    """Sets up threads and devices, before TensorFlow's first operation. Workers on one machine share them out."""
    neighbours = cluster.neighbours(rank)
    tf.config.threading.set_intra_op_parallelism_threads(threads_for(runtime, cluster, rank))
    tf.config.threading.set_inter_op_parallelism_threads(runtime.inter_op_threads or 0)

    require_slurms_gpus(os.environ, runtime)
    gpus = tf.config.list_physical_devices("GPU")
    if gpus and len(gpus) >= len(neighbours) and rank in neighbours and not are_divided(os.environ):
        each = len(gpus) // len(neighbours)
        gpus = gpus[neighbours.index(rank) * each :][:each]
    if runtime.gpus > len(gpus):
        raise InputError(
            f"runtime.gpus is {runtime.gpus}, but this worker sees {counted(len(gpus), 'GPU')}.\n"
            "Lower it, or set it to -1 to use all that there are."
        )
    gpus = gpus if runtime.gpus < 0 else gpus[: runtime.gpus]
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    if runtime.collective in ("nccl", "hierarchical_copy") and not gpus:
        raise InputError(
            f"runtime.collective is {runtime.collective}, which needs GPUs, and this worker sees none.\n"
            "Set it to `auto` or `ring`."
        )
    if runtime.cpu_devices > 1:
        logical = [tf.config.LogicalDeviceConfiguration()] * runtime.cpu_devices
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    tf.config.run_functions_eagerly(runtime.eager)


def strategy_name(runtime: RuntimeConfig, cluster: Cluster) -> str:
    if len(cluster.addresses) > 1:
        return "parameter_server" if cluster.parameter_servers else "multi_worker"
    if runtime.strategy != "auto":
        return "mirrored" if runtime.strategy == "multi_worker" else runtime.strategy  # of one worker
    return "tpu" if runtime.tpu else "mirrored" if len(_devices()) > 1 else "one_device"


def _devices() -> list[str]:
    return [device.name for device in tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")]


def _mirrored(runtime: RuntimeConfig) -> tf.distribute.Strategy:
    exchanges = {
        "nccl": tf.distribute.NcclAllReduce,
        "hierarchical_copy": tf.distribute.HierarchicalCopyAllReduce,
        "ring": tf.distribute.ReductionToOneDevice,  # inside one process there is no ring
    }
    return tf.distribute.MirroredStrategy(_devices(), exchanges.get(runtime.collective, lambda: None)())


def _multi_worker(runtime: RuntimeConfig) -> tf.distribute.Strategy:
    implementation = {"ring": _Implementation.RING, "nccl": _Implementation.NCCL}.get(
        runtime.collective, _Implementation.AUTO
    )
    options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
    return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


def _tpu(runtime: RuntimeConfig) -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(runtime.tpu or "local")
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise InputError(
            f"No TPU answers at {runtime.tpu or 'local'}.\nCheck runtime.tpu, and install TensorFlow for TPUs."
        ) from error
    return tf.distribute.TPUStrategy(resolver)


STRATEGIES = {
    "one_device": lambda _: tf.distribute.OneDeviceStrategy(_devices()[0]),
    "mirrored": _mirrored,
    "multi_worker": _multi_worker,
    "parameter_server": lambda _: tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.TFConfigClusterResolver()
    ),
    "tpu": _tpu,
}


def serve() -> None:
    """Runs what the chief sends. Under parameter servers, that is all that the other ranks do."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()


class Team:
    def __init__(self, job: Job, cluster: Cluster, rank: int, iterators: list[Any] | None = None) -> None:
        """`iterators`, if given, collects the input iterators, and so keeps them alive."""
        self._iterators = iterators
        self._job, runtime = job, job.plan.runtime
        self.name = strategy_name(runtime, cluster)
        self.strategy = STRATEGIES[self.name](runtime)
        self.rank, self.is_chief = rank, rank == 0
        self.members = len(cluster.addresses) if self.name == "multi_worker" else 1  # those that run the loop
        self.accelerated = self.name == "tpu" or bool(tf.config.list_logical_devices("GPU"))
        self.clock = tf.timestamp
        repeats = job.plan.train.input.deterministic and not job.plan.train.time_budget
        if self.accelerated and repeats and not runtime.xla:  # XLA has no such kernel for max pooling's gradient
            tf.config.experimental.enable_op_determinism()  # the CPU's kernels repeat without it
            self.clock = lambda: tf.constant(0, tf.float64)  # which forbids reading the time

        self.coordinator = None
        workers = self.members
        if self.name == "parameter_server":
            self.coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)
            workers = len(cluster.addresses) - cluster.parameter_servers - 1
        self.share = Share(rank, workers, self.strategy.num_replicas_in_sync // self.members)
        self.replicas = workers * self.share.devices
        if job.batch_size < self.replicas or (self.name == "tpu" and job.batch_size % self.replicas):
            raise InputError(
                f"train.batch_size is {job.batch_size}, which can't be shared among {self.replicas} devices.\n"
                f"Make it a multiple of {self.replicas}."
            )
        self._sum = tf.function(self._sum_over_members, autograph=False)

    @cached_property
    def records(self) -> Records:
        return training_records(self._job, replace(self.share, workers=self.members))

    def batches(self, records: Samples, step: int, attempt: int) -> Any:
        def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            share = self.share
            if self.coordinator:
                share = replace(share, worker=tf.distribute.coordinator.experimental_get_current_worker_index())
            elif self.name == "tpu":  # a pod has a pipeline for each host
                hosts = context.num_input_pipelines
                share = Share(context.input_pipeline_id, hosts, self.replicas // hosts)
            return training_batches(self._job, records, share, step, attempt)

        if self.coordinator:
            distribute = tf.function(lambda: self.strategy.distribute_datasets_from_function(dataset), autograph=False)
            return iter(self.coordinator.create_per_worker_dataset(distribute))
        iterator = iter(self.strategy.distribute_datasets_from_function(dataset))
        if self._iterators is not None:
            self._iterators.append(iterator)
        return iterator

    def add_up(self, values: np.ndarray) -> np.ndarray:
        """Gives the sum over the members, which must all call this."""
        values = values.astype(np.float64)
        return values if self.members == 1 else self._sum(tf.constant(values)).numpy() / self.share.devices

    def barrier(self) -> None:
        self.add_up(np.zeros(1))

    def _sum_over_members(self, values: tf.Tensor) -> tf.Tensor:
        return self.strategy.reduce("sum", self.strategy.run(tf.identity, (values,)), axis=None)
