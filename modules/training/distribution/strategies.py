"""Sets a fresh process's devices and threads up, and makes its tf.distribute strategy."""

import os

import tensorflow as tf

from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.errors import InputError
from maskline.modules.threads import usable_cores
from maskline.modules.training.distribution.accelerators import require_slurms_gpus
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.wording import counted

_Implementation = tf.distribute.experimental.CommunicationImplementation


def threads_for(runtime: RuntimeConfig, cluster: Cluster, rank: int) -> int:
    return runtime.threads or max(1, usable_cores() // cluster.sharers_of(rank))


def configure_process(runtime: RuntimeConfig, cluster: Cluster, rank: int) -> None:
    """Before TensorFlow's first operation. Workers on one machine divide its cores and GPUs."""
    neighbours = cluster.neighbours(rank)
    tf.config.threading.set_intra_op_parallelism_threads(threads_for(runtime, cluster, rank))
    tf.config.threading.set_inter_op_parallelism_threads(runtime.inter_op_threads or 0)

    require_slurms_gpus(os.environ, runtime)
    gpus = tf.config.list_physical_devices("GPU")
    if gpus and len(gpus) >= len(neighbours) and rank in neighbours:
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
    """Under parameter servers, all but the chief only run what the chief sends them."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()
