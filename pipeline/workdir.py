"""A workdir: where one task's models, history and logs live."""

import json
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from maskline.modules import events
from maskline.modules.cache import plain_path
from maskline.modules.cloud.remote_models import fetch_model
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.errors import InputError
from maskline.modules.events import Listener
from maskline.modules.exports.export_file import GRAPH_FILE
from maskline.modules.files import digest, require_reachable, require_writable, write_atomically
from maskline.modules.mounts import bucket_driver, is_remote, mounted, why_unfit_for_workdir, why_unmounted
from maskline.modules.releases.integrity import why_withdrawn_is_live
from maskline.modules.releases.serving_folder import live_version, use_claims, uses_claims, versions
from maskline.modules.turns import Turns

if TYPE_CHECKING:
    from filelock import BaseFileLock

    from maskline.modules.inference.model import Model
    from maskline.modules.inference.runtimes import Runtime

DEFAULT_WORKDIR = "maskline-work"
DEMO_WORKDIR = "maskline-demo"
WORKDIR_FORMAT = 1
_CLOUD_FILE, _DEPLOYMENTS = "cloud.json", "deployments"


class Workdir:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        if fault := why_unmounted(os.fspath(root)):
            raise InputError(fault)
        self.root = Path(os.path.abspath(os.path.expanduser(mounted(os.fspath(root)))))
        self.serving = self.root / "serving"
        self.metadata = self.root / "metadata.sqlite"
        self.runs = self.root / "runs"
        self.training = self.root / "training"
        self.artifacts = self.root / "artifacts"
        self.known_facts = self.root / "known-facts"
        self.turns = Turns(self.root / "turns")
        self._format = self.root / "format.json"
        require_reachable(self._format if os.path.isdir(self.root) else self.root)
        if self._format.exists():
            self._check_format()

    @classmethod
    def existing(cls, root: str | os.PathLike[str] | None) -> "Workdir":
        """Opens a workdir that must exist: the one named, the default one, or the demo's if only that is there."""
        if root is None:
            only_demo = os.path.exists(DEMO_WORKDIR) and not os.path.exists(DEFAULT_WORKDIR)
            root = DEMO_WORKDIR if only_demo else DEFAULT_WORKDIR
        workdir = cls(root)
        if not workdir._format.exists():
            raise InputError(
                f"{root} is not a Maskline workdir.\nName one with --workdir, or start with `maskline run`."
            )
        return workdir

    def _check_format(self) -> None:
        try:
            later = json.loads(self._format.read_bytes())["format_version"] > WORKDIR_FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self._format} is damaged, or was not written by Maskline.\n"
                "Restore it from a backup, or choose another --workdir."
            ) from error
        if later:
            raise InputError(f"{self.root} was written by a later release of Maskline.\nUpgrade Maskline to use it.")

    def require_writable(self) -> None:
        for folder in (self.root, self.runs, self.serving, self.training, self.artifacts):
            require_writable(folder, "--workdir")
        if self.metadata.exists() and not os.access(self.metadata, os.W_OK):
            raise InputError(
                f"{self.metadata} is read-only, so nothing can be added to the history.\n"
                "Make it writable for your user, or choose another --workdir."
            )

    def require_fit_mount(self) -> None:
        if fault := why_unfit_for_workdir(self.root):
            raise InputError(fault)

    def create(self) -> "Workdir":
        if not self._format.exists():
            self.require_fit_mount()
        self.require_writable()
        try:
            self.runs.mkdir(parents=True, exist_ok=True)
            if not self._format.exists():
                write_atomically(self._format, json.dumps({"format_version": WORKDIR_FORMAT}) + "\n")
            if bucket_driver(self.root):
                use_claims(self.serving)
        except OSError as error:
            raise InputError(f"{self.root} can't be written: {error.strerror}.\nChoose another --workdir.") from error
        return self

    def create_shared(self, cloud: CloudConfig) -> "Workdir":
        """Creates it for a cluster. Each deployment is remembered, so that any rollback also changes the endpoints."""
        use_claims(self.create().serving)
        if not self.is_on_cluster():
            write_atomically(self.root / _CLOUD_FILE, "{}")
        if cloud.serving.model and cloud not in self.deployments():
            path = self.root / _DEPLOYMENTS / f"{_deployment_name(cloud)}.json"
            write_atomically(path, cloud.model_dump_json(exclude_defaults=True))
        return self

    def is_on_cluster(self) -> bool:
        return (self.root / _CLOUD_FILE).exists()

    def require_local(self) -> None:
        if self.is_on_cluster():
            raise InputError(
                f"A cluster uses {self.root}, and its runs are started with `maskline kubeflow`.\n"
                "For a run on this machine, use another --workdir."
            )

    def deployments(self) -> list[CloudConfig]:
        """Gives the settings for each model in Vertex AI's registry, and each endpoint, that follows this workdir."""
        if not self.is_on_cluster():
            return []
        from maskline.modules.releases.upgrades import first_deployment  # slow to import, and `predict` never needs it

        first = first_deployment(json.loads((self.root / _CLOUD_FILE).read_bytes()))
        later = (json.loads(path.read_bytes()) for path in sorted(self.root.glob(f"{_DEPLOYMENTS}/*.json")))
        found = map(CloudConfig.model_validate, (first, *later))
        return list({_deployment_name(candidate): candidate for candidate in found if candidate.serving.model}.values())

    def plain_root(self) -> Path:
        return plain_path(self.root)

    def own_path(self, uri: str) -> Path:
        """Says where an artifact or a version is now: the workdir may have moved, or been reached through a link."""
        parts = Path(uri).parts
        for folder, depth in ((self.artifacts, 3), (self.serving, 1)):
            if parts[-depth - 1 : -depth] == (folder.name,):
                return folder.joinpath(*parts[-depth:])
        return Path(uri)

    @cached_property
    def _lock(self) -> "BaseFileLock":
        from filelock import FileLock  # slow to import, and `predict` never needs it

        return FileLock(self.root / ".run.lock")

    @contextmanager
    def one_run_at_a_time(self, listener: Listener) -> Iterator[None]:
        self.require_writable()
        if uses_claims(self.serving):  # which other machines share
            with self.turns.taken(f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}", listener):
                yield
            return
        if self.is_busy():
            listener(events.note(f"Waiting for another run in {self.root} to end."))
        with self._lock:
            yield

    def is_busy(self) -> bool:
        if uses_claims(self.serving):
            return bool(self.turns.holders())
        try:
            with self._lock.acquire(timeout=0):
                return False
        except TimeoutError:
            return True
        except OSError:  # a workdir that we may only read
            return False

    def model_path(self, version: int | None = None) -> Path:
        """Gives a version's folder; by default, the live one's."""
        known = versions(self.serving)
        if not known:
            raise InputError(
                f"{self.root} has no live model.\n`maskline run` trains one; `maskline runs` shows past runs."
            )
        if version is not None and version not in known:
            raise InputError(f"{self.serving} has no version {version}.\nChoose from: {', '.join(map(str, known))}.")
        return self.serving / str(version or known[-1])


def _deployment_name(cloud: CloudConfig) -> str:
    target = cloud.serving
    return f"{target.endpoint or target.model}-{digest([cloud.project, cloud.region, target.model])[:8]}"


def workdir_of(model: Path, named: str | os.PathLike[str] | None) -> Workdir:
    """Gives the workdir that holds this model, or else the one named."""
    holder = next((folder for folder in model.absolute().parents if (folder / "format.json").exists()), None)
    return Workdir(holder or named or DEFAULT_WORKDIR)


def find_model(model: str | os.PathLike[str] | None, workdir: str | os.PathLike[str] | None = None) -> Path:
    """Finds the model to use, as `locate_model` does. A withdrawn one is used only if it is asked for by name."""
    path = locate_model(model, workdir)
    if not names_one_model(model, path):
        fault = None
        with suppress(InputError):  # a damaged record decides no mask
            fault = why_withdrawn_is_live(path.parent)
        if fault:
            raise InputError(fault)
    return path


def names_one_model(model: str | os.PathLike[str] | None, found: Path) -> bool:
    """Says whether `model` is one version or file, and not a workdir or a serving folder, whose live model changes."""
    if model is None:
        return False
    if is_remote(given := os.fspath(model)):
        return given.rstrip("/").removesuffix(f"/{GRAPH_FILE}").endswith(f"/{found.name}")
    path = Path(mounted(given)).expanduser().resolve()
    return given.isdigit() or path in (found.resolve(), (found / GRAPH_FILE).resolve())


def locate_model(model: str | os.PathLike[str] | None, workdir: str | os.PathLike[str] | None = None) -> Path:
    """Finds a model by its version, or by the path of a model, an export, a serving folder or a workdir."""
    if model is None or re.fullmatch(r"\d{1,18}", os.fspath(model), re.ASCII):
        version = None if model is None else int(os.fspath(model))
        if workdir and is_remote(os.fspath(workdir)):
            return fetch_model(os.fspath(workdir), version)
        return Workdir.existing(workdir).model_path(version)
    if is_remote(os.fspath(model)):
        return fetch_model(os.fspath(model))
    path = Path(mounted(os.fspath(model))).expanduser()
    require_reachable(path)
    if path.name == GRAPH_FILE:
        return path.parent
    if (path / "format.json").exists():
        return Workdir(path).model_path()
    version = live_version(path)
    return path / str(version) if version else path


def load_model(source: str | os.PathLike[str] | None = None, runtime: "Runtime | None" = None) -> "Model":
    """Loads a workdir's live model, a model's folder or an exported file.

    >>> model = load_model("maskline-work")
    >>> prediction = model("photo.jpg")  # or a Pillow image, or an array
    >>> prediction.mask, prediction.probabilities, prediction.class_names
    """
    from maskline.modules.inference.model import Model

    return Model.load(find_model(source), runtime)
