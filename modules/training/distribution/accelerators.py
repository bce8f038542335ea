"""Stops a run that has paid for an accelerator which TensorFlow can't see, and would use the CPU without a word."""

from collections.abc import Mapping

from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.errors import InputError
from maskline.modules.wording import counted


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


def require_slurms_gpus(environment: Mapping[str, str], runtime: RuntimeConfig) -> None:
    """One is enough, since the node's GPUs may be divided among its tasks."""
    if runtime.gpus and environment.get("SLURM_GPUS_ON_NODE", "0") != "0":
        require_accelerators("GPU", 1, "This Slurm job", runtime)
