"""The values that are known to be no secret, and so may stand in logs, metadata and compiled specs."""

import re

_SWITCH = re.compile(r"-?\d|true|false|on|off|yes|no", re.IGNORECASE)
_TUNED_LIBRARIES = re.compile(r"(NCCL|TF|CUDA|CUDNN|XLA|TPU|OMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|UCX|FI|MALLOC)_\w+")
_VARIABLES = re.compile(
    r"""NCCL_(DEBUG(_SUBSYS|_FILE)?|SOCKET_(IFNAME|FAMILY)|IB_HCA|ALGO|PROTO|NET(_PLUGIN|_GDR_LEVEL)?|P2P_LEVEL)
    | NCCL_TOPO_FILE | NCCL_IB_ADDR_FAMILY
    | CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|HOME|CACHE_PATH|MODULE_LOADING) | CUBLAS_WORKSPACE_CONFIG
    | TF_(XLA_FLAGS|GPU_ALLOCATOR|GPU_THREAD_MODE|CPP_VMODULE) | XLA_FLAGS | TPU_NAME
    | OMP_(PROC_BIND|PLACES|SCHEDULE|WAIT_POLICY) | KMP_AFFINITY | (ONEDNN|DNNL)_(MAX_CPU_ISA|DEFAULT_FPMATH_MODE)
    | UCX_(TLS|NET_DEVICES) | FI_PROVIDER | GRPC_(VERBOSITY|TRACE)
    | PATH | PYTHONPATH | LD_LIBRARY_PATH | LD_PRELOAD | TMPDIR | LANG | LC_ALL | TZ
    | HF_HOME | MASKLINE_(CACHE|MOUNTS)""",
    re.VERBOSE,
)
_BEAM_OPTIONS = re.compile(
    r"""runner | direct_(num_workers|running_mode|runner_bundle_repeat) | job_name | experiments? | labels?
    | (job|artifact|expansion)_(endpoint|port) | job_server_timeout | environment_(type|cache_millis)
    | (max_)?parallelism | sdk_worker_parallelism | number_of_worker_harness_threads | max_cache_memory_usage_mb
    | flink_(master|version|job_server_jar) | spark_(master_url|rest_url|version|job_server_jar)
    | sdk_(container_image|location) | extra_packages? | setup_file | requirements_(file|cache) | pickle_library
    | project | (worker_)?(region|zone) | (temp|staging)_location | (sub)?network | service_account_email
    | (max_)?num_workers | (worker_)?machine_type | (worker_)?disk_type | disk_size_gb | autoscaling_algorithm
    | dataflow_service_options? | flexrs_goal | s3_(endpoint_url|region_name) | default_sdk_harness_log_level""",
    re.VERBOSE,
)
# In the query of a pipeline root, where Kubeflow reads them.
BUCKET_OPTIONS = ("region", "endpoint", "disableSSL", "disable_https", "s3ForcePathStyle", "use_path_style", "awssdk")


def is_harmless_variable(name: str, value: str) -> bool:
    is_amount = value.isdigit() and _TUNED_LIBRARIES.fullmatch(name)
    return bool(is_amount or _SWITCH.fullmatch(value) or _VARIABLES.fullmatch(name))


def is_harmless_option(name: str, value: str) -> bool:
    return bool(_SWITCH.fullmatch(value) or _BEAM_OPTIONS.fullmatch(name))
