"""The options of the steps that are Beam jobs, here or on Dataflow, and the package that their workers get."""

import logging
import os
import re
import tarfile
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from maskline.modules.cache import cached_folder
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.passwords import REFERENCE, redacted, reveal
from maskline.modules.errors import InputError
from maskline.modules.files import code_version
from maskline.modules.mounts import MOUNTS_VARIABLE, as_uri, is_remote, mounted

IN_PROCESS = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"  # Beam's default may download a binary

WORKER_MOUNTS = "/var/opt/google"
BRING_CODE = {"--sdk_container_image", "--extra_package", "--setup_file", "--requirements_file"}


def beam_options(stated: Sequence[str] = ()) -> list[Any]:
    """Completes the options. TFX logs them, so one that holds `${NAME}` becomes a placeholder until a step starts."""
    return [_as_placeholder(option) if REFERENCE.search(option) else option for option in _completed(stated)]


def _as_placeholder(option: str) -> Any:
    from tfx.dsl.placeholder import placeholder

    reveal(option)  # for its message, if a variable is not set
    logging.getLogger("apache_beam.options.pipeline_options").addFilter(_without_secrets)
    parts = enumerate(REFERENCE.split(option))  # every second one is a variable's name
    return placeholder.join([placeholder.environment_variable(part) if at % 2 else part for at, part in parts], "")


def _without_secrets(record: logging.LogRecord) -> bool:
    """Hides the values in a log line, since Beam quotes the options that it doesn't know."""
    record.msg, record.args = re.sub(r"(--\w+=).*", r"\1***", redacted(record.getMessage())), ()
    return True


def revealed_options(options: Sequence[Any], stated: Sequence[str]) -> list[str]:
    """Fills the placeholders, for a caller that gives the options to Beam itself."""
    hidden = (reveal(option) for option in stated if REFERENCE.search(option))
    return [option if isinstance(option, str) else next(hidden) for option in options]


def runs_here(stated: Sequence[str]) -> bool:
    runner = dict(option.partition("=")[::2] for option in stated).get("--runner", IN_PROCESS)
    return runner == IN_PROCESS or runner.lower() in ("direct", "directrunner")


def _completed(stated: Sequence[str]) -> list[str]:
    given = dict(option.partition("=")[::2] for option in stated)
    # The type check costs a second in each step, for a graph that never changes.
    options = [*stated, "--no_pipeline_type_check"]
    is_local = runs_here(stated)
    if is_local:
        options = [f"--runner={IN_PROCESS}", *(option for option in options if not option.startswith("--runner="))]
    if BRING_CODE & given.keys():
        return options
    # With neither, each step would build a source package of TFX.
    return [*options, "--sdk_container_image=unused" if is_local else f"--extra_package={source_package()}"]


def source_package() -> Path:
    """Builds a package of this very copy of Maskline, edited or not, which may have no checkout around it."""
    code, package = code_version(), Path(__file__).parents[1]
    version = f"{code['maskline'] or 0}+{str(code['digest'])[:12]}"
    name = f"maskline-{version}"

    def fill(folder: Path) -> None:
        needs = [line for line in metadata.requires("maskline") or () if "extra ==" not in line]
        fields = f"name='maskline', version={version!r}, install_requires={needs!r}, package_data={{'': ['*.*']}}"
        (folder / "setup.py").write_text(
            f"import setuptools\nsetuptools.setup({fields}, packages=setuptools.find_namespace_packages())\n"
        )
        with tarfile.open(folder / f"{name}.tar.gz", "w:gz", dereference=True) as archive:
            archive.add(folder / "setup.py", f"{name}/setup.py")
            archive.add(package, f"{name}/maskline", filter=lambda item: None if "__pycache__" in item.name else item)

    return cached_folder("packages", name, fill) / f"{name}.tar.gz"


def uses_dataflow(options: Sequence[str]) -> bool:
    return any(option.lower() in ("--runner=dataflow", "--runner=dataflowrunner") for option in options)


def dataflow_options(stated: Sequence[str], cloud: CloudConfig, paths: Iterable[str]) -> list[str]:
    """Gives the options that the user left out. `paths` are all that the workers use, the pipeline's root first."""
    uris = [uri for path in paths if (uri := as_uri(mounted(path))).startswith("gs://")]
    buckets = ";".join(dict.fromkeys(f"{uri.split('/')[2]}:rw" for uri in uris))
    # Beam's own image is too old for TFX. But whoever brings code in another way has chosen their own.
    image = None if any(option.partition("=")[0] in BRING_CODE for option in stated) else cloud.image
    usual = {
        "--project": cloud.project,
        "--region": cloud.region,
        "--service_account_email": cloud.service_account,
        "--sdk_container_image": image,
        "--sdk_location": image and "container",
        "--temp_location": uris and f"{uris[0].rstrip('/')}/dataflow",
        "--experiments=gcsfuse_buckets": buckets,
    }
    missing = {
        name: value for name, value in usual.items() if not any(option.startswith(f"{name}=") for option in stated)
    }
    return [f"{name}={value}" for name, value in missing.items() if value]


def see_buckets_as_workers_do() -> None:
    """Links the buckets to where Dataflow's workers have them. In a task's container, Vertex mounts them elsewhere."""
    link = Path(WORKER_MOUNTS, "gcs")
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(mounted("gs://"))
    os.environ[MOUNTS_VARIABLE] = WORKER_MOUNTS


def require_reachable(paths: Iterable[str]) -> None:
    for path in (path for path in paths if not is_remote(path)):  # those are copied to the workdir
        if not Path(os.path.abspath(mounted(path))).is_relative_to(f"{WORKER_MOUNTS}/gcs"):
            raise InputError(
                f"Dataflow's workers can't reach {path}: they see only buckets.\n"
                f"Use `maskline kubeflow --target vertex`. Or mount your "
                f"buckets under {WORKER_MOUNTS}/gcs, set {MOUNTS_VARIABLE}={WORKER_MOUNTS}, and give gs:// paths."
            )
