"""The environment in which TensorFlow is loaded."""

import math
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from maskline.modules.threads import cpu_quota, usable_cores

RUN_VARIABLE = "MASKLINE_RUN_ID"
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"


@cache
def cpu_has(*features: str) -> bool:
    """Any of them, by Linux's names."""
    info = Path("/proc/cpuinfo")
    return info.exists() and not set(features).isdisjoint(info.read_text().split())


def lone_images_are_slow() -> bool:
    """With only AVX2, oneDNN trains up to 1.5 times as fast as TensorFlow's own kernels, but takes ten times as long
    for a batch of one. So there only the workers use it."""
    return os.environ.get(_ONEDNN) == "1" and not cpu_has("avx512f")


def tensorflow_environment() -> dict[str, str]:
    """Variables for any process that loads TensorFlow. The user's own values win."""
    defaults = {"NO_GCE_CHECK": "True"}  # or Google's libraries look for a metadata server
    defaults["MLFLOW_DISABLE_TELEMETRY"] = "true"
    defaults["HF_HUB_DISABLE_TELEMETRY"] = "1"
    defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # or the pipeline's process would leave the workers no memory
    if math.isfinite(cpu_quota()):  # TensorFlow sees only which cores it is pinned to
        defaults["TF_NUM_INTRAOP_THREADS"] = str(usable_cores())
    if cpu_has("avx512f"):
        defaults[_ONEDNN] = "1"  # off by default on the older of these, yet faster there too
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {"KERAS_BACKEND": "tensorflow"}


def child_environment() -> dict[str, str]:
    """Also makes a child process run this very copy of Maskline, installed or not."""
    home = Path(__file__).parents[2]
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    own = [] if home.name in ("site-packages", "dist-packages") else [str(home)]
    return tensorflow_environment() | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*own, *paths]))}


def worker_environment() -> dict[str, str]:
    """Workers use oneDNN on any x86 processor."""
    defaults = {_ONEDNN: "1"} if platform.machine() == "x86_64" else {}
    return child_environment() | {name: os.environ.get(name, value) for name, value in defaults.items()}


@contextmanager
def tensorflow_silenced(to_train: bool = False) -> Iterator[None]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.update(worker_environment() if to_train else tensorflow_environment())
    with native_output_silenced():
        yield


@contextmanager
def native_output_silenced() -> Iterator[None]:
    """Native code writes to the descriptor itself, whatever the log level."""
    sys.stderr.flush()
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as chatter:
        os.dup2(chatter.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(terminal, 2)
            os.close(terminal)
