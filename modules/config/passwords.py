"""Keeps secrets out of the config, which is logged, stored and compiled.

As the config is read, whatever may be a secret moves to an environment variable, and `${NAME}` takes its place. Child
processes inherit the variable, and only the code that connects puts the two together again. A secret can have any
name, so a value stays only if it is known to be harmless.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Collection
from typing import Any

from maskline.modules.errors import InputError

_PORT_AND_END = r"(?::\d*)?(?=[/?#\s]|$)"
_HOST = re.compile(rf"(?:[\w.-]*|\[[\da-f:.]+\]){_PORT_AND_END}", re.IGNORECASE)
_SURE_HOST = re.compile(rf"(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\da-f:.]+\]){_PORT_AND_END}", re.IGNORECASE)
_FILE_WITH_AT = re.compile(r"[^@\s]*@[^@/\s]*\.(?:zip|tar|tgz|gz|bz2|xz)\b[^@/]*", re.IGNORECASE)
_WITH_VARIABLE = re.compile(r"((?:[^/@:]*:)?\$\{\w+\})@")
_WITHOUT_ACCOUNTS = ("gs://", "s3://", "minio://", "file://", "sqlite://")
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
    | AWS_(ENDPOINT_URL(_S3)?|(DEFAULT_)?REGION) | HF_(HOME|ENDPOINT) | MASKLINE_(CACHE|MOUNTS)""",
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
SECRET_PREFIX = "MASKLINE_SECRET_"
REFERENCE = re.compile(r"\$\{(\w+)\}")
_QUERY_PART = re.compile(r"(?P<lead>[?&])(?:(?P<name>[^=&#\s]*)=)?(?P<value>[^&#\s]*)")
_BEAM_OPTION = re.compile(r"--(?P<name>\w+)=(?P<value>(?:(?! --).)+)", re.DOTALL)
# A path keeps only one of the two slashes.
_IN_TEXT = re.compile(r"(?:\b[a-z][\w+.-]{0,30}://|\bhttps?:/)(?:(?![\s,][\"'(]?[\w+.-]{1,30}://).)*", re.IGNORECASE)
_LEAST_SOUGHT = 8  # characters; a shorter value would be found in other words


def split_address(text: str) -> tuple[str, str, str]:
    """Splits an address into its scheme, its user info and the rest. In doubt, more counts as user info."""
    found = re.search(r"://|(?<=http):/|(?<=https):/", text, re.IGNORECASE)
    if not found:
        return "", "", text
    scheme, after = text[: found.end()], text[found.end() :]
    if "@" not in after or _starts_with_host(after) or (scheme.lower() in _WITHOUT_ACCOUNTS and _HOST.match(after)):
        return scheme, "", after
    if marked := _WITH_VARIABLE.match(after):
        return scheme, marked[1], after[marked.end() :]
    ends = [at.start() for at in re.finditer("@", after)]
    end = next((at for at in ends if at and _starts_with_host(after[at + 1 :])), ends[-1])
    return (scheme, after[:end], after[end + 1 :]) if end else (scheme, "", after)


def has_plain_host(text: str) -> bool:
    """Says whether, by the standard, what follows the slashes is a host and a port."""
    return bool(_HOST.match(text))


def _starts_with_host(text: str) -> bool:
    return bool(_SURE_HOST.match(text) or (_HOST.match(text) and _FILE_WITH_AT.fullmatch(text)))


def is_harmless_variable(name: str, value: str) -> bool:
    is_amount = value.isdigit() and _TUNED_LIBRARIES.fullmatch(name)
    return bool(is_amount or _SWITCH.fullmatch(value) or _VARIABLES.fullmatch(name))


def is_harmless_option(name: str, value: str) -> bool:
    return bool(_SWITCH.fullmatch(value) or _BEAM_OPTIONS.fullmatch(name))


class Public(str):
    """A setting from a compiled spec. All who may see it have seen it, and no variable follows it to other machines."""


def redacted(text: str) -> str:
    """Hides the secrets in a message or a log."""
    text = _IN_TEXT.sub(lambda found: _replaced(found[0], lambda *_: "***"), text)
    known = (value for name, value in os.environ.items() if name.startswith(SECRET_PREFIX))
    for secret in sorted((value for value in known if len(value) >= _LEAST_SOUGHT), key=len, reverse=True):
        text = re.sub(rf"(?<![\w/.-]){re.escape(secret)}(?![\w/-])", "***", text)
    return text


def conceal(value: Any, public: Collection[str] = (), key: str = "") -> Any:
    """Takes the secrets out. `public` names the variables, options and query parameters that the user calls
    harmless."""
    if isinstance(value, dict) and key == "environment":
        return {
            name: _concealed_unless(name in public or is_harmless_variable(str(name), str(item)), item, name, public)
            for name, item in value.items()
        }
    if isinstance(value, dict):
        return {name: conceal(item, public, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [conceal(item, public, key) for item in value]
    if not isinstance(value, str) or isinstance(value, Public):
        return value
    if key == "beam_options" and (option := _BEAM_OPTION.fullmatch(value)):
        harmless = option["name"] in public or is_harmless_option(option["name"], option["value"])
        return f"--{option['name']}={_concealed_unless(harmless, option['value'], option['name'], public)}"
    if "://" not in value:
        return value
    place = _replaced(value, lambda *_: "***")
    return _replaced(value, lambda secret, part: _moved(secret, part + place), public)


def _concealed_unless(harmless: bool, value: Any, name: str, public: Collection[str]) -> Any:
    """Hides a value, unless it names a variable: whoever writes `Bearer ${TOKEN}` has taken the secret out already."""
    if harmless or value in ("", None) or isinstance(value, Public) or REFERENCE.search(str(value)):
        return conceal(value, public)
    return _moved(str(value), name)


def _replaced(text: str, hide: Callable[[str, str], str], public: Collection[str] = ()) -> str:
    """Replaces the address's user info and query values. `hide` gets each, and the name of its part."""
    scheme, account, rest = split_address(text)
    user, colon, password = account.partition(":")
    if account and not REFERENCE.fullmatch(password):  # or the secret has been taken out already
        parts = ((user, "user"), (password, "password"))
        user, password = (
            hide(label, part) if label and not REFERENCE.fullmatch(label) else label for label, part in parts
        )
    if scheme.lower() in ("s3://", "minio://", "gs://"):
        public = [*public, *BUCKET_OPTIONS]

    def query_part(found: re.Match[str]) -> str:
        if not found["value"] or found["name"] in public or REFERENCE.search(found["value"]):
            return found[0]
        start = found[0].removesuffix(found["value"])
        return start + hide(found["value"], start)

    start = re.match(r"[^?\s]*(?=\?)" if not account or "?" not in account else "", rest)
    if start:  # the query ends at a space
        query, *after = re.split(r"(\s)", rest[start.end() :], maxsplit=1)
        rest = start[0] + _QUERY_PART.sub(query_part, query) + "".join(after)
    return f"{scheme}{user}{colon}{password}{'@' if account else ''}{rest}"


def _moved(secret: str, place: str) -> str:
    """Moves a secret to a variable. That is named for its place, so a new password changes no cache key.

    Two addresses may differ in their secrets alone. Then the second takes the next name.
    """
    first = SECRET_PREFIX + hashlib.sha256(ascii(place).encode()).hexdigest()[:8].upper()
    names = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
    return "${" + next(name for name in names if os.environ.setdefault(name, secret) == secret) + "}"


def reveal(text: str) -> str:
    def value_of(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise InputError(
                f"The config has {redacted(text)}, but the environment variable {found[1]} is not set. "
                "Saved configs have such variables in place of anything that may be a secret.\n"
                f"Set {found[1]}, or give the setting again in full."
            )
        return os.environ[found[1]]

    return REFERENCE.sub(value_of, text)


def variables_in(text: str) -> dict[str, str]:
    """Gives the variables that a process on another machine needs to reveal the text."""
    return {name: reveal(f"${{{name}}}") for name in REFERENCE.findall(text)}
