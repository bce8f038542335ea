"""A short measurement of how fast this machine trains."""

import time
from typing import NamedTuple

from maskline.modules.config.hosts import own_hosts
from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.data.description import Stored
from maskline.modules.environment import cpu_has

_SECONDS = 0.3  # for each precision
_WORTHWHILE = 1.3  # the gain for which 16 bits are used
_TPU_FLOPS = 1e13  # a TPU is on another host, so it is not measured


class Machine(Stored):
    flops: float  # of a convolution and its gradients, over all devices
    precision: str
    reason: str  # for the precision
    replicas: int = 1


class Workers(NamedTuple):
    """The processes that compute."""

    processes: int
    hosts: int
    cores: float  # as a multiple of those that this process may use


def measure_machine(runtime: RuntimeConfig, launched: Workers | None = None) -> Machine:
    """Other hosts are taken to be like this one. `launched` are the workers, if a launcher has started them."""
    import tensorflow as tf

    if runtime.tpu or runtime.strategy == "tpu":
        return Machine(
            flops=_TPU_FLOPS, precision="bfloat16", reason="TPUs are built for this type of 16-bit number", replicas=8
        )
    gpus = tf.config.list_physical_devices("GPU")[: None if runtime.gpus < 0 else runtime.gpus]
    if gpus:
        generation = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0))[0]
        short = "bfloat16" if generation >= 8 else "float16" if generation == 7 else None
    else:
        short = "bfloat16" if cpu_has("avx512_bf16", "amx_bf16") else None  # emulated, it is slow to measure
    precision: str = "float32" if runtime.precision == "auto" else runtime.precision
    flops, reason = _flops(precision, bool(gpus)), "this machine would be no faster with 16-bit numbers"
    if short and runtime.precision == "auto":
        gain = _flops(short, bool(gpus)) / flops
        reason = f"{short} is {gain:.1f} times as fast as float32 on this machine"
        if gain >= _WORTHWHILE:
            precision, flops = short, flops * gain**0.5  # much of a step is not convolution
        else:
            reason += ", which is too little to give up precision for"
    hosts = own_hosts(runtime)
    workers = launched or Workers(len(hosts), len(set(hosts)), len(set(hosts)))
    # A launcher may show each rank only its own GPU.
    all_gpus = max(workers.hosts * len(gpus), workers.processes if launched and gpus else 0)
    replicas = max(workers.processes * runtime.cpu_devices, all_gpus)
    return Machine(flops=flops * (all_gpus or workers.cores), precision=precision, reason=reason, replicas=replicas)


def _flops(precision: str, on_gpu: bool) -> float:
    import tensorflow as tf

    batch, side, filters = (32, 80, 128) if on_gpu else (8, 20, 128)

    @tf.function(autograph=False)
    def step(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        gradients = tf.gradients(tf.square(tf.nn.conv2d(features, kernel, 1, "SAME")), [features, kernel])
        return tf.add_n([gradient[0, 0, 0, 0] for gradient in gradients])

    with tf.device("GPU:0" if on_gpu else "CPU:0"):
        inputs = [tf.ones(shape, precision) for shape in ([batch, side, side, filters], [3, 3, filters, filters])]
        step(*inputs).numpy()
        times: list[float] = []
        while sum(times) < _SECONDS or len(times) < 2:
            started = time.perf_counter()
            step(*inputs).numpy()
            times.append(time.perf_counter() - started)
    return 3 * 2 * batch * side**2 * 9 * filters**2 / min(times)  # the quickest is the least disturbed
